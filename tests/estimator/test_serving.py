import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.estimator import hand_wired, toy
from tests.runtime.made_up_gpus import two_gpus  # noqa: F401

pytestmark = pytest.mark.conformance

SIZES = (0, 1, 8, 19)

# A None in sys.modules makes the import fail.
SERVER = """
import json, sys
sys.modules.update(dict.fromkeys(["meshipu", "mesh_tensorflow", "tensorflow_estimator"]))
import tensorflow as tf
folders, requests = json.load(sys.stdin)
answers = []
for folder in folders:
    loaded = tf.saved_model.load(folder)
    serve = loaded.signatures["serving_default"]
    batches = [tf.reshape(tf.constant(x, tf.float32), [-1, 5]) for x in requests]
    answers.append([serve(features=x)["logits"].numpy().tolist() for x in batches])
print(json.dumps(answers))
"""


def receive():
    x = tf.placeholder(tf.float32, [None, toy.INPUTS])
    return tf.estimator.export.TensorServingInputReceiver(x, {"features": x})


def serve(folder, **features):
    loaded = tf.compat.v2.saved_model.load(os.fsdecode(folder))
    answer = loaded.signatures["serving_default"](
        **{k: tf.constant(x) for k, x in features.items()}
    )
    return {name: x.numpy() for name, x in answer.items()}


def test_exports_from_2x2_serve_with_tensorflow_alone(trained, tmp_path):
    default = tf.estimator.Estimator(meshipu.model_fn(toy.model, toy.MESH, toy.RULES), str(trained))
    tpu = tf.estimator.tpu.TPUEstimator(
        meshipu.model_fn(toy.model, toy.MESH, toy.RULES),
        str(trained),
        tf.estimator.tpu.RunConfig(),
        use_tpu=False,
        export_to_tpu=False,
    )
    folders = [
        toy.estimator(trained).export_saved_model(tmp_path / "ours"),
        default.export_saved_model(str(tmp_path / "default"), receive),
        tpu.export_saved_model(str(tmp_path / "tpu"), receive),
    ]
    request = [[os.fsdecode(f) for f in folders], [toy.X[:size].tolist() for size in SIZES]]
    python = os.environ.get("MESHIPU_SERVING_PYTHON", sys.executable)
    served = subprocess.run(
        [python, "-c", SERVER], input=json.dumps(request), capture_output=True, text=True
    )
    assert served.returncode == 0, served.stderr
    expected = toy.logits_of(toy.trained(8))
    answers = json.loads(served.stdout)
    assert len(answers) == 3
    for export in answers:
        for size, logits in zip(SIZES, export, strict=True):
            np.testing.assert_allclose(np.reshape(logits, [-1, 3]), expected[:size], atol=1e-4)


def test_an_export_of_a_model_that_mixes_examples_pads_nothing(trained, tmp_path):
    folder = toy.estimator(trained, params={"mix": True}).export_saved_model(tmp_path / "out")
    groups = np.split(toy.logits_of(toy.trained(8))[:18], [8, 16, 17])
    expected = np.concatenate([group - group.mean(0) for group in groups])
    np.testing.assert_allclose(serve(folder, features=toy.X[:18])["logits"], expected, atol=1e-4)


def test_dict_features_default_layer_names_and_stored_bfloat16(tmp_path):
    def model(mesh, features, labels):
        batch, inputs = mtf.Dimension("batch", features["x"].shape[0]), mtf.Dimension("inputs", 5)
        x = mtf.import_tf_tensor(mesh, features["x"], [batch, inputs])
        dtype = mtf.VariableDType(tf.bfloat16, tf.float32, tf.float32)
        for dim in (mtf.Dimension("hidden", 6), mtf.Dimension("classes", 3)):
            x = mtf.layers.dense(x, dim, x.shape.dims[1:], use_bias=False, variable_dtype=dtype)
        x *= mtf.import_tf_tensor(mesh, features["scale"], [batch])
        loss = None if labels is None else toy.cross_entropy(x, labels)
        return meshipu.ModelOutput(loss, {"logits": x})

    def input_fn():
        return toy.train_input().map(lambda x, y: ({"x": x, "scale": x[:, 0]}, y))

    estimator = toy.estimator(tmp_path, model=model).train(input_fn, steps=2)
    w1, w2 = (
        estimator.get_variable_value(f"{n}/kernel").astype(float) for n in ("dense", "dense_2")
    )
    request = {"x": toy.X[:11], "scale": toy.X[:11, 1]}
    expected = request["x"] @ w1 @ w2 * request["scale"][:, None]
    folder = estimator.export_saved_model(tmp_path / "export")
    np.testing.assert_allclose(serve(folder, **request)["logits"], expected, atol=1e-4)
    with estimator.predictor() as predict:
        np.testing.assert_allclose(predict(request)["logits"], expected, atol=1e-4)
        with pytest.raises(meshipu.UserError, match="'scale' is missing"):
            predict({"x": toy.X})
        with pytest.raises(meshipu.UserError, match="one row for each example"):
            predict({"x": toy.X, "scale": [1.0]})


@pytest.mark.parametrize(
    ("kind", "wiring"), [(tf.estimator.Estimator, ""), (meshipu.SafeEstimator, "restore")]
)
def test_a_hand_wired_export_serves_the_trained_weights(kind, wiring, trained, tmp_path):
    def receive_eight():
        x = tf.placeholder(tf.float32, [8, toy.INPUTS])
        return tf.estimator.export.TensorServingInputReceiver(x, {"features": x})

    estimator = kind(hand_wired.model_fn(wiring), str(trained))
    folder = estimator.export_saved_model(str(tmp_path / "export"), receive_eight)
    assert b"PyFunc" not in Path(os.fsdecode(folder), "saved_model.pb").read_bytes()
    expected = toy.logits_of(toy.trained(8))[:8]
    np.testing.assert_allclose(serve(folder, features=toy.X[:8])["logits"], expected, atol=1e-4)


@pytest.mark.usefixtures("two_gpus")
def test_an_export_from_a_host_with_gpus_names_none(trained, tmp_path):
    def receive_eight():
        x = tf.placeholder(tf.float32, [8, toy.INPUTS])
        return tf.estimator.export.TensorServingInputReceiver(x, {"features": x})

    ours, wired = tmp_path / "ours", tmp_path / "wired"
    toy.estimator(trained).export_saved_model(ours)
    estimator = tf.estimator.Estimator(hand_wired.model_fn(""), str(trained))
    estimator.export_saved_model(str(wired), receive_eight)
    for folder in (*ours.iterdir(), *wired.iterdir()):
        assert b"GPU:" not in (folder / "saved_model.pb").read_bytes()
    (folder,) = ours.iterdir()
    stored = {x.name: x.numpy() for x in tf.compat.v2.saved_model.load(str(folder)).variables}
    np.testing.assert_allclose(stored["w1:0"], toy.trained(8)["w1"], atol=1e-4)


def test_two_loaded_exports_keep_their_own_weights_and_samples(trained, tmp_path):
    def model(mesh, features):
        logits = toy.forward(mesh, features, {})
        noise = mtf.random_uniform(mesh, logits.shape)
        return meshipu.ModelOutput(predictions={"logits": logits, "noise": noise})

    estimator, x = toy.estimator(trained, model=model), tf.constant(toy.X[:16])
    old, new = (
        estimator.export_saved_model(tmp_path / name, checkpoint_path=trained / name)
        for name in ("model.ckpt-4", "model.ckpt-8")
    )
    loads = [tf.compat.v2.saved_model.load(folder) for folder in (old, new, new)]
    first, second = ([m.signatures["serving_default"](x) for m in loads] for _ in range(2))
    for answer, step in zip(first, (4, 8, 8)):
        expected = toy.logits_of(toy.trained(step))[:16]
        np.testing.assert_allclose(answer["logits"], expected, atol=1e-4)
    np.testing.assert_array_equal(first[1]["noise"], first[2]["noise"])
    samples = np.concatenate([first[1]["noise"], second[1]["noise"]])
    assert len(np.unique(samples)) == samples.size


def test_a_predictor_builds_and_loads_once(trained):
    built = []

    def model(mesh, features):
        built.append(features.shape)
        return toy.model(mesh, features, None, {})

    expected = toy.logits_of(toy.trained(8))
    with toy.estimator(trained, model=model).predictor() as predict:
        np.testing.assert_allclose(predict(toy.X[:1].tolist())["logits"], expected[:1], atol=1e-4)
        for file in trained.glob("model.ckpt*"):
            file.unlink()
        for size in SIZES:
            np.testing.assert_allclose(predict(toy.X[:size])["logits"], expected[:size], atol=1e-4)
        assert built == [[8, 5]]
        with pytest.raises(meshipu.UserError, match=r"shape \[43, 4\].*shape \[5\]"):
            predict(toy.X[:, :4])
        np.testing.assert_allclose(predict(toy.X)["logits"], expected, atol=1e-4)
    with pytest.raises(meshipu.UserError, match="closed"):
        predict(toy.X)


def test_a_checkpoint_from_another_folder_brings_its_seed(trained, tmp_path):
    estimator = toy.estimator(trained, params={"dropout": True})
    with estimator.predictor() as predict:
        expected = predict(toy.X)["logits"]
    elsewhere = toy.estimator(tmp_path / "empty", None, None, params={"dropout": True})
    rows = elsewhere.predict(toy.every_example, checkpoint_path=trained)
    np.testing.assert_allclose([row["logits"] for row in rows], expected, atol=1e-5)
    assert not np.allclose(expected, toy.logits_of(toy.trained(8)), atol=0.1)


def test_nothing_is_exported_or_predicted_from_an_empty_folder(tmp_path):
    estimator = toy.estimator(tmp_path)
    for use in (estimator.predictor, lambda: estimator.export_saved_model(tmp_path / "out")):
        with pytest.raises(meshipu.CheckpointError, match="no checkpoint"):
            use()
