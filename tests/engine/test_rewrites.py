"""Each rewrite gives the numbers of plain TensorFlow, and really changes what runs."""

import collections
import contextlib
import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.cores import has_lanes
from meshipu.passes.running import observing
from tests.engine.network import traced
from tests.engine.rewriting import rewriting
from tests.named.running import Model, dim, lower, normal, started


def shapes_made(session, fetches, feed=None):
    """How often each op made a tensor of each shape."""
    return collections.Counter(
        (kind, tuple(x.size for x in output.tensor_description.shape.dim))
        for _, kind, node in traced(session, fetches, feed)
        for output in node.output
    )


def largest(made):
    return max(math.prod(shape) for _, shape in made)


def attention(model, batch, rate=0.0):
    arrays = [normal(batch, 3, length, 2, seed=i) for i, length in enumerate((20, 28, 28))]
    names = ["batch heads length key", *["batch heads memory key"] * 2]
    q, k, v = inputs = [model.tensor(*pair) for pair in zip(arrays, names)]
    length, memory = dim(q, "length"), dim(k, "memory")
    future = mtf.less(
        mtf.range(model.mesh, length, tf.int32), mtf.range(model.mesh, memory, tf.int32)
    )
    scores = mtf.einsum([q, k], [*q.shape.dims[:3], memory]) + mtf.to_float(future) * -1e9
    weights = mtf.dropout(mtf.softmax(scores, memory), True, rate=rate)
    loss = mtf.reduce_sum(mtf.square(mtf.einsum([weights, v], q.shape)))
    return arrays, weights, [loss, *mtf.gradients([loss], inputs)]


def plain_attention(arrays):
    q, k, v = inputs = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        mask = np.triu(np.full((20, 28), -1e9, np.float32), 1)
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + mask)
        loss = tf.reduce_sum(tf.square(weights @ v))
    return [x.numpy() for x in (loss, *tape.gradient(loss, inputs), weights)]


@pytest.mark.parametrize(
    "batch, count, tile, fuse, layout",
    [
        (2, 1, 560, True, ""),
        (1, 1, 140, False, ""),
        (5, 2, 560, False, ""),
        (4, 1, 140, False, "heads:all"),
    ],
)
def test_attention_runs_in_tiles_forward_and_backward(batch, count, tile, fuse, layout):
    with Model() as model, rewriting(count, tile, fuse):
        arrays, weights, results = attention(model, batch)
        lowering, config = lower(model.mesh, "all:2" if layout else "all:1", layout)
        exported = lowering.export_to_tf_tensor(results)
        late = lowering.export_to_tf_tensor(weights)
        with started(config) as session:
            found, made = session.run([*exported, late]), shapes_made(session, exported)
    for ours, expected in zip(found, plain_attention(arrays), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)
    assert largest(made) == max(tile, arrays[1].size)


def test_the_backward_pass_repeats_the_dropout_of_the_forward_pass():
    found = []
    for context in (contextlib.nullcontext(), rewriting(2, 280)):
        with Model() as model, context:
            *_, results = attention(model, 2, rate=0.5)
            lowering, config = lower(model.mesh)
            exported = lowering.export_to_tf_tensor(results)
            with started(config) as session:
                found.append((session.run(exported), largest(shapes_made(session, exported))))
    (whole, before), (tiles, after) = found
    assert (before, after) == (2 * 3 * 20 * 28, 2 * 3 * 28 * 2)
    for x, y in zip(whole, tiles):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


def classifier(model, batch):
    x, u, v = normal(batch, 300), normal(300, 400) / 17, normal(400, 500) / 20
    labels = tf.placeholder(tf.int32, [batch])
    first = model.variable("u", u, "pixels hidden")
    second = model.variable("v", v, "hidden classes")
    hidden = mtf.tanh(
        mtf.einsum([model.tensor(x, "batch pixels"), first], reduced_dims=first.shape.dims[:1])
    )
    logits = mtf.einsum([hidden, second], reduced_dims=second.shape.dims[:1])
    targets = mtf.import_tf_tensor(model.mesh, labels, logits.shape.dims[:1])
    each = mtf.layers.softmax_cross_entropy_with_logits(logits, targets, dim(logits, "classes"))
    loss = mtf.reduce_mean(each)
    return (x, u, v), labels, logits, loss, model.minimize(loss, mtf.optimize.SgdOptimizer(0.5))


def product_rows(made):
    """The rows of the forward pass's last product, each time that it ran."""
    products = (x for x in made.elements() if "MatMul" in x[0] or x[0] == "PartitionedCall")
    return sorted(s[0] for _, s in products if len(s) == 2 and s[1] == 500 and s[0] != 400)


@pytest.mark.parametrize("cores, rows", [(1, [601]), (2, [300, 301]), (3, [200, 200, 201])])
def test_each_core_takes_a_part_of_the_batch(cores, rows, monkeypatch):
    monkeypatch.setattr(Rewrites, "for_cpus", lambda *_: Rewrites(False, True, cores))
    classes = np.random.default_rng(0).integers(500, size=601)
    with Model() as model:
        (x, *weights), labels, logits, loss, updates = classifier(model, 601)
        lowering, config = lower(model.mesh)
        step = [lowering.export_to_tf_tensor(loss), *map(lowering.lowered_operation, updates)]
        exported = lowering.export_to_tf_tensor(logits)
        with started(config) as session:
            before = session.run(exported)  # It needs no labels.
            made = shapes_made(session, step, {labels: classes})
            after = session.run(tf.trainable_variables())
    weights = list(map(tf.constant, weights))
    with tf.GradientTape() as tape:
        tape.watch(weights)
        scores = tf.tanh(x @ weights[0]) @ weights[1]
        mean = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(logits=scores, labels=classes)
        )
    np.testing.assert_allclose(before, scores, atol=1e-5)
    for ours, old, gradient in zip(after, weights, tape.gradient(mean, weights), strict=True):
        np.testing.assert_allclose(ours, old - 0.5 * gradient, atol=1e-6)
    assert product_rows(made) == rows
    assert not any(kind.endswith("ConcatV2") and len(shape) > 1 for kind, shape in made)


def test_a_later_fetch_of_a_gradient_repeats_no_product():
    with Model() as model, rewriting(count=3, fuse=True):
        x, w = normal(9, 4), normal(4, 5)
        weight = model.variable("w", w, "in out")
        loss = mtf.reduce_sum(mtf.square(mtf.matmul(model.tensor(x, "batch in"), weight)))
        (gradient,) = mtf.gradients([loss], [weight])
        update, total = mtf.assign_sub(weight, gradient * 0.5), mtf.reduce_sum(gradient)
        lowering, config = lower(model.mesh)
        planned = []
        with observing(lambda _, program: planned.extend(x.op.name for x in program.instructions)):
            step = lowering.train_step([update], sometimes=(tf.constant(True), [total]))
        with started(config) as session:
            np.testing.assert_allclose(session.run(step)[1], [(2 * x.T @ x @ w).sum()], rtol=1e-5)
    assert "reduce" in planned
    assert "contract" not in planned


def test_the_switch_leaves_plain_kernels_with_their_own_threads(monkeypatch):
    monkeypatch.setenv("MESHIPU_REWRITES", "0")
    with Model() as model:
        _, labels, _, _, updates = classifier(model, 601)
        lowering, config = lower(model.mesh)
        step = list(map(lowering.lowered_operation, updates))
        with started(config) as session:
            made = shapes_made(session, step, {labels: np.zeros(601)})
    assert product_rows(made) == [601]
    assert not {"PartitionedCall", "_MklBatchMatMulV2"} & {kind for kind, _ in made}
    assert not config.intra_op_parallelism_threads


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("MESHIPU_REWRITES", "off")
    with pytest.raises(meshipu.UserError, match=r"MESHIPU_REWRITES is 'off'\. Set it to 0"):
        meshipu.session_config("")


@pytest.mark.parametrize(
    "devices, at_once, cores, lanes",
    [(1, 1, 2, 2), (2, 2, 2, 1), (2, 1, 2, 2), (3, 3, 4, 2), (1, 1, 16, 1)],
)
def test_lanes_fill_a_few_cores(devices, at_once, cores, lanes):
    assert Rewrites.for_cpus(devices, at_once, cores).lanes == lanes
    assert has_lanes(cores) == (cores < 16)


@pytest.mark.parametrize(
    "mesh_shape, layout, by_rows",
    [
        ("all:1", "", True),
        ("all:3", "rows:all", True),
        ("all:2", "width:all", True),
        ("all:2", "batch:all", False),
    ],
)
def test_gradient_descent_writes_only_the_rows_that_it_looked_up(mesh_shape, layout, by_rows):
    table, target = normal(41, 6), normal(7, 6)
    indices = np.array([40, 3, 3, 0, -1, -1, 14])
    with Model() as model, rewriting():
        weights = model.variable("table", table, "rows width")
        rows = mtf.gather(weights, model.tensor(indices, "batch"), dim(weights, "rows"))
        loss = mtf.reduce_sum(mtf.square(rows - model.tensor(target, "batch width")))
        updates = model.minimize(loss, mtf.optimize.SgdOptimizer(tf.constant(0.1)))
        lowering, config = lower(model.mesh, mesh_shape, layout)
        step, _ = lowering.train_step(updates, steps=2)
        with started(config) as session:
            earlier = session.run(tf.trainable_variables()[0])
            kinds = {kind for kind, _ in shapes_made(session, step)}
            found = session.run(tf.trainable_variables()[0])
    np.testing.assert_array_equal(earlier, table)
    valid = indices >= 0
    for _ in range(2):
        np.subtract.at(table, indices[valid], 0.2 * (table[indices[valid]] - target[valid]))
    np.testing.assert_allclose(found, table, atol=1e-6)
    assert ("UnsortedSegmentSum" not in kinds) == by_rows
