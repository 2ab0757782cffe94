"""Estimators whose folders are on another file system of `tf.io.gfile`."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint
from tests.buckets import download, gfile, names, new_bucket
from tests.estimator import toy
from tests.estimator.plain import fed, numbers, steps_saved


@pytest.fixture(scope="module")
def run():
    folder = f"{new_bucket()}/run"
    for steps in (3, 7):
        toy.estimator(folder).train(toy.train_input, max_steps=steps)
    return folder


def test_a_stock_estimator_resumes_its_input_and_keeps_what_its_hook_asks():
    folder = f"{new_bucket()}/run"

    def wire():
        saver = tf.train.Saver(max_to_keep=2)
        return {"training_hooks": [tf.train.CheckpointSaverHook(f"{folder}/", None, 1, saver)]}

    assert fed(folder, lambda: numbers(9), wire=wire, steps=2) == [0, 1]
    gfile.remove(f"{folder}/checkpoint")
    assert fed(folder, lambda: numbers(9), wire=wire, steps=3) == [2, 3, 4]
    assert steps_saved(folder) == [1, 4, 5]


def test_a_mesh_resumes_exactly_and_every_summary_arrives(run):
    toy.assert_trained(run, 7)
    events = [x for path in gfile.glob(f"{run}/events.*") for x in tf.train.summary_iterator(path)]
    for tag in ("loss", "gradient_norm"):
        assert [x.step for x in events for value in x.summary.value if value.tag == tag] == [3, 7]
    assert not names(run, "*.lock*") + names(run, "*.reader.*") + names(run, "*_temp*")


def test_evaluating_needs_no_right_to_write(run, monkeypatch, caplog):
    def refuse(file, contents):
        raise tf.errors.PermissionDeniedError(None, None, "Read only.")

    estimator = toy.estimator(run)
    assert estimator.eval_dir() == f"{run}/eval"
    monkeypatch.setattr(gfile.GFile, "write", refuse)
    loss = estimator.evaluate(toy.every_example, checkpoint_path=f"{run}/model.ckpt-3")["loss"]
    assert loss == pytest.approx(toy.loss_of(toy.trained(3)), abs=1e-5)
    assert "read-only" in caplog.text
    np.testing.assert_allclose(estimator.get_variable_value("w1"), toy.trained(7)["w1"], atol=2e-5)


def test_an_export_gets_its_graph_last_and_can_be_warm_started_from(run, tmp_path, monkeypatch):
    moved, rename = [], gfile.rename
    monkeypatch.setattr(gfile, "rename", lambda a, b, **how: (moved.append(b), rename(a, b, **how)))
    export = toy.estimator(run).export_saved_model(f"{run}/export").decode()
    assert moved[-1] == f"{export}/saved_model.pb"
    assert names(f"{run}/export") == [export.rpartition("/")[2]]
    served = tf.compat.v2.saved_model.load(str(download(export, tmp_path / "export")))
    logits = served.signatures["serving_default"](tf.constant(toy.X))["logits"]
    np.testing.assert_allclose(logits, toy.logits_of(toy.trained(7)), atol=1e-4)

    for source, steps in ((export, 7), (f"{run}/model.ckpt-3", 3)):
        folder = new_bucket()
        toy.estimator(folder, None, None, warm_start_from=source).train(toy.train_input, steps=1)
        first = toy.weights(checkpoint.find(f"{folder}/model.ckpt-0"))
        np.testing.assert_allclose(first["w2"], toy.trained(steps)["w2"], atol=2e-5)


def test_a_file_system_that_tensorflow_lacks_is_refused_before_any_work():
    with pytest.raises(meshipu.CheckpointError, match="no file system for 'nosuch://a/b'"):
        toy.estimator("nosuch://a/b")
