"""Replicas that share memory take turns at the optimizer's step."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.backends.tensorflow.passes import steps
from tests.engine.network import traced
from tests.named.running import Model, dim, lower, normal, started

X, WEIGHTS = normal(7, 5), [normal(5, 6, seed=i) for i in range(4)]


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "transport", "roots"),  # The devices that take roots, and how many.
    [
        ("all:2", "batch:all", "auto", (2, 4)),
        ("a:2,b:2", "batch:a,out:b", "auto", (4, 8)),
        ("all:2", "out:all", "auto", (2, 8)),
        ("all:2", "batch:all", "ring", (2, 8)),
    ],
)
def test_each_slice_is_updated_once(mesh_shape, layout, transport, roots, monkeypatch):
    monkeypatch.setattr(steps, "FUNCTION_BYTES", 600)
    with Model() as model:
        x = model.tensor(X, "batch in")
        weights = [model.variable(f"w{i}", w, "in out") for i, w in enumerate(WEIGHTS)]
        products = (mtf.einsum([x, w], reduced_dims=[dim(x, "in")]) for w in weights)
        loss = mtf.add_n([mtf.reduce_sum(mtf.square(y)) for y in products])
        optimizer = mtf.optimize.AdamWeightDecayOptimizer(0.1, 0.0, 0.9, 0.99, 1e-3)
        updates = model.minimize(loss, optimizer)
        lowering, config = lower(model.mesh, mesh_shape, layout, transport=transport)
        step, _ = lowering.train_step(updates)
        copies = [list(lowering.tensors[w].tensor_list) for w in weights]
        with started(config) as session:
            session.run(step)
            ran = traced(session, step)
            found, slices = session.run([tf.trainable_variables(), copies])
    for w, ours, own in zip(WEIGHTS, found, slices, strict=True):
        m = v = 0
        for _ in range(2):
            slope = 2 * X.T @ X @ w
            m, v = 0.9 * m + 0.1 * slope, 0.99 * v + 0.01 * slope**2
            w = w - 0.1 * m / (np.sqrt(v) + 1e-3)
        np.testing.assert_allclose(ours, w, atol=1e-5)
        np.testing.assert_array_equal(np.hstack(own), np.tile(ours, np.hstack(own).shape[1] // 6))
    counts = collections.Counter(device for device, kind, _ in ran if kind == "Sqrt")
    assert (len(counts), counts.total()) == roots
