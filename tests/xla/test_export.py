"""StableHLO: a model that runs without TensorFlow, and a step for devices that are not here."""

import json
import re
import subprocess
import sys
from pathlib import Path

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
