import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint
from tests.estimator import hand_wired, toy

pytestmark = pytest.mark.conformance


def from_step(step):
    return lambda params: toy.train_input().skip(step)


def full_batches(params):
    return toy.one_pass()


def default_estimator(model_fn, folder, **params):
    return tf.estimator.Estimator(model_fn, str(folder), params=params)


@pytest.mark.parametrize(
    "wiring",
    ["restore saver", "saver restore", "restore saver restore saver", "restore bare", "saver", ""],
)
def test_hooks_are_right_in_any_order_twice_over_or_absent(wiring, tmp_path):
    estimator = default_estimator(hand_wired.model_fn(wiring), tmp_path)
    estimator.train(from_step(0), steps=3).train(from_step(3), steps=2)
    toy.assert_trained(tmp_path, 5)
    expected = toy.loss_of(toy.trained(5), toy.X[:40], toy.Y[:40])
    assert estimator.evaluate(full_batches)["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_tpu_estimator_pattern(tmp_path):
    estimator = tf.estimator.tpu.TPUEstimator(
        hand_wired.model_fn(tpu=True),
        str(tmp_path),
        tf.estimator.tpu.RunConfig(),
        use_tpu=False,
        train_batch_size=toy.BATCH,
    )
    estimator.train(from_step(0), steps=3).train(from_step(3), steps=2)
    toy.assert_trained(tmp_path, 5)
    assert estimator.evaluate(full_batches)["global_step"] == 5
    logits = [row["logits"] for row in estimator.predict(full_batches)]
    np.testing.assert_allclose(logits, toy.logits_of(toy.trained(5))[:40], atol=1e-4)


def test_the_step_that_finds_no_input_is_not_counted(tmp_path):
    default_estimator(hand_wired.model_fn(), tmp_path).train(full_batches)
    toy.assert_trained(tmp_path, 5)


@pytest.mark.parametrize("kind", [tf.estimator.Estimator, meshipu.SafeEstimator])
def test_a_saver_hook_for_another_folder_leaves_checkpoints_in_both(kind, tmp_path):
    model_fn = hand_wired.model_fn(save_to=str(tmp_path / "other"))
    kind(model_fn, str(tmp_path / "run"), params={}).train(full_batches, steps=3)
    toy.assert_trained(tmp_path / "run", 3)
    toy.assert_trained(tmp_path / "other", 3)


def test_the_listener_keeps_diverged_weights_out(tmp_path):
    def poisoned(params):
        return (
            toy.one_pass()
            .enumerate()
            .map(lambda i, xy: (xy[0] / tf.to_float(tf.not_equal(i, 3)), xy[1]))
        )

    with pytest.raises(meshipu.NonFiniteError, match="step 4"):
        default_estimator(hand_wired.model_fn(), tmp_path).train(poisoned)
    toy.assert_trained(tmp_path, 2)


def test_a_restore_hook_that_knows_the_folder_repairs_it(trained):
    (trained / "checkpoint").write_text("")
    (trained / "model.ckpt-8.index").unlink()
    model_fn = hand_wired.model_fn("saver restore restore", lock=True)
    default_estimator(model_fn, trained).train(from_step(4), steps=1)
    toy.assert_trained(trained, 5)


@pytest.mark.parametrize("wiring", ["saver restore", ""])
def test_safe_estimator_resumes_a_hand_wired_model_exactly(wiring, tmp_path):
    def train(folder, steps, seed=None):
        model_fn, params = hand_wired.model_fn(wiring), {"dropout": True}
        estimator = meshipu.SafeEstimator(model_fn, tmp_path / folder, params=params, seed=seed)
        return estimator.train(toy.train_input, max_steps=steps)

    train("a", 3)
    train("b", 6, train("a", 6).seed)
    toy.assert_same(tmp_path / "a", tmp_path / "b")
    steps = [verdict.step for verdict in checkpoint.verify(tmp_path / "b")]
    assert steps == ([0, 2, 4, 6] if wiring else [0, 6])


def test_init_from_checkpoint_renames_and_casts(trained, tmp_path, caplog):
    def load():
        tf.train.init_from_checkpoint(str(trained), {"w1": "new_w1", "w2": "new_w2"})

    model_fn = hand_wired.model_fn(before_lowering=load)
    estimator = default_estimator(model_fn, tmp_path, prefix="new_", dtype=tf.bfloat16, rate=0.0)
    estimator.train(full_batches, steps=1)
    for name in ("w1", "w2"):
        expected = toy.weights(trained)[name].astype(tf.bfloat16.as_numpy_dtype)
        np.testing.assert_array_equal(toy.weights(tmp_path)[f"new_{name}"], expected)
    assert "from float32 to bfloat16" in caplog.text
