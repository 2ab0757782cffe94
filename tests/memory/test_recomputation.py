"""Recomputing activations changes no number, and it and late gathers lower the measured peak."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.named.running import Model, dim, lower, normal, started

SGD = mtf.optimize.SgdOptimizer(0.1)


def residual(model, layers, rows, width, hidden, x=None, name="layer"):
    """The loss of residual layers with dropout."""
    x = model.tensor(normal(rows, width), "batch width") if x is None else x
    for i in range(layers):
        inner = mtf.layers.dense(x, [mtf.Dimension("hidden", hidden)], name=f"{name}_{i}/in")
        inner = mtf.dropout(mtf.tanh(inner), True, rate=0.25)
        x += mtf.layers.dense(inner, [dim(x, "width")], name=f"{name}_{i}/out") * 0.5
    return mtf.reduce_mean(mtf.square(x))


def trained(*layout, **options):
    with Model() as model:
        tf.train.get_or_create_global_step()
        loss = residual(model, 6, 7, 5, 18)
        return model.train(model.minimize(loss, SGD), 3, [loss], *layout, **options)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ((), {}),
        pytest.param(("r:2,m:2", "batch:r,hidden:m"), {"micro_batches": 2}, marks=pytest.mark.full),
        pytest.param(("stage:2", ""), {}, marks=pytest.mark.full),
        pytest.param(("stage:3", ""), {"micro_batches": 3}, marks=pytest.mark.full),
    ],
)
def test_training_with_dropout_is_unchanged_to_the_bit(layout, options):
    plain, recomputed = (trained(*layout, **options, recompute=on) for on in (False, True))
    np.testing.assert_equal(recomputed, plain)


def peak_bytes(shape, *layout, **options):
    """The allocator's peak during a step, beyond what it holds between steps."""
    with Model() as model:
        tf.train.get_or_create_global_step()
        updates = model.minimize(residual(model, *shape), SGD)
        lowering, config = lower(model.mesh, *layout, **options)
        step = lowering.train_step(updates)
        with started(config) as session:
            session.run(step)
            resting = tf.config.experimental.get_memory_info("CPU:0")["current"]
            tf.config.experimental.reset_memory_stats("CPU:0")
            session.run(step)
            return tf.config.experimental.get_memory_info("CPU:0")["peak"] - resting


@pytest.mark.parametrize("micro_batches", [1, pytest.param(2, marks=pytest.mark.full)])
def test_one_stage_needs_far_less_memory(micro_batches):
    layers, rows, _, hidden = shape = 12, 2048, 16, 128
    plain, recomputed = (
        peak_bytes(shape, micro_batches=micro_batches, recompute=on) for on in (False, True)
    )
    assert plain > layers * rows * hidden * 4 / micro_batches
    assert recomputed < 0.4 * plain


def test_sharded_weights_are_never_all_whole_at_once():
    """Four replicas fold into one process here, and the step's updates are as large as the weights.

    Beyond those, each replica would hold a whole gradient, if nothing were scattered early.
    """
    layers, _, width, hidden = shape = 16, 4, 256, 1024
    weights = layers * 2 * width * hidden * 4
    options = {"shard_state": "weights", "transport": "ring"}
    peak = peak_bytes(shape, "r:4", "batch:r", **options)
    assert peak < (1 + 4 * 0.25) * weights


def test_one_loss_of_two_needs_only_its_own_input():
    with Model() as model:
        tf.train.get_or_create_global_step()
        trunk = model.tensor(normal(64, 4), "batch width")
        for i in range(8):
            trunk = mtf.tanh(
                mtf.layers.dense(
                    trunk, [dim(trunk, "width")], [dim(trunk, "width")], name=f"trunk_{i}"
                )
            )
        fed = [tf.placeholder(tf.float32, [64, 4]) for _ in range(2)]
        targets = [mtf.import_tf_tensor(model.mesh, x, trunk.shape) for x in fed]
        updates = [model.minimize(mtf.reduce_mean(mtf.square(trunk - y)), SGD) for y in targets]
        options = {"recompute": True, "shard_state": "weights"}
        lowering, config = lower(model.mesh, "r:2", "batch:r", **options)
        steps = [lowering.train_step(own)[0] for own in updates]
        with started(config) as session:
            for step, x in zip(steps, fed):
                before = session.run(tf.trainable_variables()[0])
                session.run(step, {x: normal(64, 4, seed=1)})
                assert (session.run(tf.trainable_variables()[0]) != before).all()


def test_a_model_with_nothing_to_drop_is_pointed_out():
    with Model() as model, pytest.warns(meshipu.LayoutWarning, match="recompute has no effect"):
        x = model.tensor(normal(4, 3), "batch a") * model.variable("w", normal(3), "a")
        model.minimize(mtf.reduce_sum(x), SGD)
        meshipu.Lowering(model.graph, {model.mesh: meshipu.MeshImpl("", "")}, recompute=True)
