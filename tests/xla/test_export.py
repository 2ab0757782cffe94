"""StableHLO: a model that runs without TensorFlow, and a step for devices that are not here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.models import gpt
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice

TABLE = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
FIXTURE = Path(__file__).with_name("version_1")
SERVING = Path(__file__).parents[2] / "docs/serving.md"


def model(mesh, features, labels):
    batch, rows, width = map(mtf.Dimension, ["batch", "rows", "width"], [4, 7, 3])
    table = mtf.get_variable(
        mesh, "a/table", [rows, width], initializer=tf.constant_initializer(TABLE)
    )
    scale = tf.get_variable("scale", initializer=3.0, trainable=False)
    ids = mtf.import_tf_tensor(mesh, tf.cast(features, tf.int32) - 1, [batch])
    y = mtf.gather(table, ids, rows) * mtf.import_tf_tensor(mesh, scale, [])
    y = mtf.slicewise(tf.sort, [mtf.transpose(y, [batch, width])], grad_function=lambda _, dy: [dy])
    return meshipu.ModelOutput(y, {"y": y}, optimizer=mtf.optimize.SgdOptimizer(0.0))


def served(folder, batch):
    """Runs the manual's own lines, where TensorFlow cannot be imported."""
    (lines,) = re.findall(r"```python\n(import jax.*?)```", SERVING.read_text(), re.S)
    before = f"import sys, numpy; sys.modules['tensorflow'] = None; folder = {str(folder)!r}"
    code = f"{before}\nbatch = numpy.uint8({batch})\n{lines}print(rows['y'].tolist())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    return np.array(json.loads(done.stdout.replace("nan", "NaN")))


def export(folder):
    estimator = meshipu.Estimator(model, "x:2", "rows:x", folder / "run")
    estimator.train(lambda: tf.data.Dataset.from_tensors((np.uint8([1, 2, 3, 4]), 0)), steps=1)
    return Path(estimator.export_stablehlo(folder / "export"))


def test_an_export_predicts_without_tensorflow(tmp_path):
    folder = export(tmp_path)
    np.testing.assert_allclose(served(folder, [7, 1, 3, 3]), np.sort(3 * TABLE[[6, 0, 2, 2]]), 1e-6)
    assert np.isnan(served(folder, [8, 1, 3, 3])).all()
    assert (folder / "signature.json").read_text() == (FIXTURE / "signature.json").read_text()


def test_only_the_weights_that_a_model_was_trained_with_are_exported(tmp_path):
    def scaled(mesh, features, labels, params):
        x = mtf.import_tf_tensor(mesh, features, [("batch", 2)])
        w = mtf.get_variable(mesh, params["name"], [mtf.Dimension("n", params["size"])])
        scale = tf.get_variable("scale", initializer=tf.constant(3, tf.bfloat16), trainable=False)
        y = x * mtf.import_tf_tensor(mesh, tf.cast(scale, tf.float32), [])
        predictions = {"y": y, "z": y * mtf.reduce_sum(w)}
        return meshipu.ModelOutput(y * w, predictions, optimizer=mtf.optimize.SgdOptimizer(0.0))

    def estimator(name="w", size=1):
        return meshipu.Estimator(scaled, "x:1", "", tmp_path, params={"name": name, "size": size})

    estimator().train(lambda: tf.data.Dataset.from_tensors(([1.0, 2.0], 0)), steps=1)
    with pytest.raises(meshipu.UserError, match=r"'w' of shape \[5\], but .* has shape \[1\]"):
        estimator(size=5).export_stablehlo(tmp_path / "export")
    with pytest.raises(meshipu.UserError, match=r"'v' of shape \[1\], but .* no such variable"):
        estimator("v").export_stablehlo(tmp_path / "export")
    folder = Path(estimator().export_stablehlo(tmp_path / "export"))
    exported = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
    found = exported.call(dict(np.load(folder / "weights.npz")), {"features": np.float32([1, 2])})
    np.testing.assert_array_equal(found["y"], [3, 6])


def test_version_1_still_runs():
    np.testing.assert_allclose(
        served(FIXTURE, [2, 4, 6, 1]), np.sort(3 * TABLE[[1, 3, 5, 0]]), 1e-6
    )


@pytest.mark.parametrize(
    "sizes",
    [
        {"layers": 1, "width": 64, "heads": 8, "d_ff": 256, "length": 16},
        pytest.param(
            {
                "layers": 32,
                "width": 4096,
                "heads": 32,
                "d_ff": 16384,
                "length": 2048,
                "vocab": 50304,
            },
            marks=pytest.mark.full,
        ),
    ],
    ids=["small", "7B"],
)
def test_a_step_for_512_devices_is_about_the_size_of_that_for_8(sizes):
    tokens = np.zeros((512, sizes["length"]), np.int32)
    step = Explainer(gpt.model, (tokens, tokens), sizes | {"precision": "bfloat16", "dropout": 0.0})
    rules = "batch:data,heads:model,d_ff:model,vocab:model"
    for platform in ("cuda", "tpu"):
        (few,), (many,) = (
            step.lowered(Choice(mesh, rules, shard_state="weights"), platform)
            for mesh in ("data:2,model:4", "data:64,model:8")
        )
        assert (few.nr_devices, many.nr_devices, many.platforms) == (8, 512, (platform,))
        assert len(many.mlir_module_serialized) < 1.3 * len(few.mlir_module_serialized)


def test_an_accelerator_gets_16_bit_products_where_they_are_rounded_at_once():
    tokens, sizes = np.zeros((2, 16), np.int32), {"layers": 1, "width": 8, "heads": 2, "d_ff": 24}
    step = Explainer(gpt.model, (tokens, tokens), sizes | {"length": 16, "precision": "bfloat16"})
    (function,) = step.lowered(Choice("", ""), "cuda")
    results = re.findall(r"stablehlo.dot_general.*-> tensor<(\w+)>", function.mlir_module())
    assert "2x16x24xbf16" in results
    assert "2x16x24xf32" not in results
