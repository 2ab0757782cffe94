"""The one call, under Estimators that know nothing of meshipu."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint
from tests.estimator import toy


def default_estimator(folder, mesh=toy.MESH, rules=toy.RULES, **arguments):
    model_fn = meshipu.model_fn(toy.model, mesh, rules)
    return tf.estimator.Estimator(model_fn, str(folder), **arguments)


def estimator_with_devices(folder):
    return default_estimator(folder, config=meshipu.run_config(toy.MESH))


def tpu_estimator(folder):
    return tf.estimator.tpu.TPUEstimator(
        meshipu.model_fn(toy.model, toy.MESH, toy.RULES),
        str(folder),
        tf.estimator.tpu.RunConfig(),
        use_tpu=False,
        train_batch_size=toy.BATCH,
        eval_batch_size=toy.BATCH,
        predict_batch_size=toy.BATCH,
    )


@pytest.mark.parametrize(
    "make", [default_estimator, estimator_with_devices, tpu_estimator, toy.estimator]
)
def test_trains_resumes_evaluates_and_predicts_on_2x2(make, tmp_path):
    make(tmp_path).train(toy.train_input, steps=3)
    estimator = make(tmp_path).train(toy.train_input, max_steps=7)
    toy.assert_trained(tmp_path, 7)
    expected = toy.trained(7)

    scores = estimator.evaluate(toy.every_example)
    assert (scores["global_step"], scores["examples"]) == (7, 43)
    assert scores["loss"] == pytest.approx(toy.loss_of(expected), rel=1e-5)
    assert scores["mean_logit"] == pytest.approx(toy.logits_of(expected).mean(), abs=1e-5)

    rows = estimator.predict(lambda params: toy.every_example().map(lambda x, y: x))
    np.testing.assert_allclose([row["logits"] for row in rows], toy.logits_of(expected), atol=1e-4)
    toy.assert_trained(tmp_path, 7)


def test_folding_is_said_and_run_config_avoids_it(tmp_path, caplog):
    estimator_with_devices(tmp_path).train(toy.train_input, steps=1)
    assert "run_config" not in caplog.text
    default_estimator(tmp_path).train(toy.train_input, steps=1)
    assert "meshipu.run_config" in caplog.text


def test_the_picked_seed_is_reused_so_resuming_is_exact(tmp_path):
    params = {"dropout": True, "optimizer": "default"}
    for steps in (2, 4):
        default_estimator(tmp_path / "a", params=params).train(toy.train_input, max_steps=steps)
    config = tf.estimator.RunConfig(tf_random_seed=checkpoint.read_record(tmp_path / "a").seed)
    default_estimator(tmp_path / "b", params=params, config=config).train(toy.train_input, steps=4)
    toy.assert_same(tmp_path / "a", tmp_path / "b")


def test_untrained_weights_are_not_evaluated_or_used_to_predict(tmp_path):
    estimator = default_estimator(tmp_path, None, None)
    with pytest.raises(meshipu.CheckpointError, match="no checkpoint"):
        estimator.evaluate(toy.every_example)
    with pytest.raises(meshipu.CheckpointError, match="no checkpoint"):
        next(estimator.predict(toy.every_example))


def test_a_lost_state_file_restarts_nothing(trained):
    (trained / "checkpoint").unlink()
    estimator = default_estimator(trained, None, None)
    assert estimator.evaluate(toy.every_example)["global_step"] == 8
    estimator.train(toy.train_input, steps=1)
    toy.assert_trained(trained, 9)


def test_damage_is_named_in_evaluation_and_set_aside_in_training(trained):
    (trained / "model.ckpt-8.index").write_bytes(b"")
    estimator = default_estimator(trained, None, None)
    assert estimator.evaluate(toy.every_example)["global_step"] == 4
    with pytest.raises(meshipu.CheckpointError, match=r"ckpt-8\.index.*intact one is .*ckpt-4"):
        estimator.evaluate(toy.every_example, checkpoint_path=str(trained / "model.ckpt-8"))
    estimator.train(toy.train_input, max_steps=6)
    toy.assert_trained(trained, 6)
    assert (trained / "damaged/model.ckpt-8/model.ckpt-8.index").exists()


def test_a_run_that_fails_to_start_or_to_finish_lets_the_folder_go(trained):
    with pytest.raises(meshipu.CheckpointError, match="does not fit"):
        default_estimator(trained, None, None, params={"hidden": 4}).train(toy.train_input, steps=1)

    class Fail(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            raise KeyError("the user's own fault")

    with pytest.raises(KeyError):
        default_estimator(trained, None, None).train(toy.train_input, [Fail()], steps=1)
    default_estimator(trained, None, None).train(toy.train_input, steps=1)
    toy.assert_trained(trained, 9)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_stock_saver_hook_beside_ours_does_no_harm(tmp_path, elsewhere):
    hook = tf.train.CheckpointSaverHook(str(tmp_path / ("b" if elsewhere else "a")), save_steps=1)
    default_estimator(tmp_path / "a", None, None).train(toy.train_input, [hook], steps=3)
    toy.assert_trained(tmp_path / "a", 3)
    assert checkpoint.read_record(tmp_path / "a").data_position == 3


def test_warm_start_casts_under_a_default_estimator(trained, tmp_path, caplog):
    estimator = default_estimator(
        tmp_path / "new", params={"dtype": tf.float64}, warm_start_from=str(trained)
    )
    loss = estimator.evaluate(toy.every_example)["loss"]
    assert loss == pytest.approx(toy.loss_of(toy.trained(8)), rel=1e-5)
    assert "from float32 to float64" in caplog.text


def test_a_real_tpu_is_refused():
    model_fn = meshipu.model_fn(toy.model)
    with tf.Graph().as_default(), pytest.raises(meshipu.UserError, match="use_tpu=False"):
        model_fn(None, None, "train", {"use_tpu": True}, None)
