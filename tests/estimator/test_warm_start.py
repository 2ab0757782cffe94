import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.estimator import toy

pytestmark = pytest.mark.conformance

BFLOAT16 = tf.bfloat16.as_numpy_dtype


def start(folder, source, **arguments):
    toy.estimator(folder, warm_start_from=source, **arguments).train(toy.train_input, steps=1)
    return toy.weights(folder / "model.ckpt-0")


def test_another_optimizer_is_refused_on_resume_and_works_by_warm_start(trained, tmp_path):
    with pytest.raises(meshipu.CheckpointError, match="warm-start") as caught:
        toy.estimator(trained, params={"optimizer": "adam"}).train(toy.train_input, steps=1)
    for slot in ("w1/adam_m", "w1/adam_v", "w2/adam_m", "w2/adam_v"):
        assert f"missing: {slot}" in str(caught.value)

    found = start(tmp_path / "new", trained, params={"optimizer": "adam"})
    np.testing.assert_array_equal(found["w1"], toy.weights(trained)["w1"])
    assert found["global_step"] == 0
    assert not found["w1/adam_v"].any()


def test_renames_and_a_cast(trained, tmp_path):
    renames = {"new_w1": "w1", "new_w2": "w2"}
    settings = tf.estimator.WarmStartSettings(str(trained), var_name_to_prev_var_name=renames)
    found = start(tmp_path / "new", settings, params={"prefix": "new_", "dtype": tf.bfloat16})
    for new, old in renames.items():
        np.testing.assert_array_equal(found[new], toy.weights(trained)[old].astype(BFLOAT16))


def test_a_subset(trained, tmp_path):
    found = start(tmp_path / "new", tf.estimator.WarmStartSettings(str(trained), "w1"))
    np.testing.assert_array_equal(found["w1"], toy.weights(trained)["w1"])
    np.testing.assert_array_equal(found["w2"], toy.INITIAL["w2"])


def test_the_source_is_not_needed_once_the_folder_has_a_checkpoint(trained, tmp_path):
    toy.estimator(trained, warm_start_from=tmp_path / "gone").train(toy.train_input, steps=1)
    toy.assert_trained(trained, 9)


def test_statistics_come_along_and_optimizer_slots_do_not(tmp_path):
    def model(mesh, features, labels):
        output = toy.model(mesh, features, labels, {"optimizer": "adam"})
        zeros = tf.zeros_initializer()
        seen = mtf.get_variable(mesh, "w1_seen", [], initializer=zeros, trainable=False)
        updates = [mtf.assign(seen, seen + 1.0)]
        return meshipu.ModelOutput(output.loss, None, {"seen": seen}, output.optimizer, updates)

    toy.estimator(tmp_path / "old", model=model).train(toy.train_input, steps=3)
    untrained = toy.estimator(tmp_path / "new", model=model, warm_start_from=tmp_path / "old")
    assert untrained.evaluate(toy.one_pass)["seen"] == 3
    found = start(tmp_path / "new", tmp_path / "old", model=model)
    assert found["w1_seen"] == 3
    assert not found["w1/adam_m"].any()


@pytest.mark.parametrize(
    ("params", "lines"),
    [
        ({"hidden": 4}, ["misshapen: w1 is [5, 4], and [5, 6]", "misshapen: w2 is [4, 3]"]),
        (
            {"prefix": "a/"},
            ["missing: a/w1", "mean 'w1'", "missing: a/w2", "extra: w1", "extra: w2"],
        ),
    ],
)
def test_a_mismatch_lists_everything(params, lines, trained, tmp_path):
    with pytest.raises(meshipu.CheckpointError) as caught:
        start(tmp_path / "new", trained, params=params)
    assert [line for line in lines if line not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vars_to_warm_start": "kernel"}, "matches no variable"),
        ({"var_name_to_prev_var_name": {"W1": "w1"}}, "Did you mean 'w1'"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message, trained, tmp_path):
    with pytest.raises(meshipu.CheckpointError, match=message):
        start(tmp_path / "new", tf.estimator.WarmStartSettings(str(trained), **settings))


def test_resuming_casts_to_bfloat16_and_back(trained, caplog):
    rounded = toy.weights(trained)["w1"].astype(BFLOAT16)
    for dtype in (tf.bfloat16, tf.float32):
        toy.estimator(trained, params={"dtype": dtype, "rate": 0.0}).train(toy.train_input, steps=1)
        found = toy.weights(trained)["w1"]
        assert found.dtype == dtype.as_numpy_dtype
        np.testing.assert_array_equal(found.astype(np.float32), rounded.astype(np.float32))
    assert toy.weights(trained)["global_step"] == 10
    assert "from float32 to bfloat16" in caplog.text
    assert "from bfloat16 to float32" in caplog.text
