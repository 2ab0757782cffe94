"""A program that imports TensorFlow first, and sets nothing, still gets the fast kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshipu.compat.internals.kernels import has_onednn

SCRIPT = """
import numpy as np
import tensorflow.compat.v1 as tf
from tests.engine.network import traced
from tests.named.running import Model, lower, mtf, normal, started

images = normal(2, 5, 6, 3)
with Model() as m:
    x = m.tensor(images, "batch rows columns colours")
    y = mtf.layers.conv2d(x, mtf.Dimension("filters", 4))
    updates = m.minimize(mtf.reduce_sum(mtf.square(y)), mtf.optimize.SgdOptimizer(0.1))
    lowering, config = lower(m.mesh)
    step, (response,) = lowering.train_step(updates, [y])
    plain = tf.nn.conv2d(images, tf.trainable_variables()[0], 1, "SAME")
    with started(config) as session:
        np.testing.assert_allclose(*session.run([response, plain]), atol=1e-5)
        print(*(kind for _, kind, _ in traced(session, plain) if "Conv" in kind))
        for _, kind, node in traced(session, step):
            if "Conv" in kind:
                print(kind, node.output[0].tensor_description.allocation_description.allocator_name)
"""


@pytest.mark.skipif(not has_onednn(), reason="This build of TensorFlow lacks oneDNN.")
def test_training_has_onednns_convolutions_and_pooled_memory():
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[2]
    run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    plain, *ours = run.stdout.splitlines()
    allocator = "bfc_cpu_allocator_for_gpu" if plain == "Conv2D" else "mklcpu"
    assert ours == [f"_MklNativeConv2D{kind} {allocator}" for kind in ("", "BackpropFilter")]
