"""Each rewrite gives the numbers of plain TensorFlow, and really changes what runs."""

import collections
import contextlib
import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.backends.tensorflow import executor, products
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.compat.internals.kernels import has_onednn
from meshipu.cores import lanes_fill
from meshipu.ir import ops
from meshipu.ir.program import every_instruction, needed
from meshipu.passes import fusible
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


def plain_step(x, weights, classes):
    """The classifier's logits, loss and next weights."""
    weights = list(map(tf.constant, weights))
    with tf.GradientTape() as tape:
        tape.watch(weights)
        scores = tf.tanh(x @ weights[0]) @ weights[1]
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(logits=scores, labels=classes)
        mean = tf.reduce_mean(each)
    return (
        scores,
        mean,
        [w - 0.5 * slope for w, slope in zip(weights, tape.gradient(mean, weights))],
    )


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
    scores, _, expected = plain_step(x, weights, classes)
    np.testing.assert_allclose(before, scores, atol=1e-5)
    for ours, new in zip(after, expected, strict=True):
        np.testing.assert_allclose(ours, new, atol=1e-6)
    assert product_rows(made) == rows
    assert not any(kind.endswith("ConcatV2") and len(shape) > 1 for kind, shape in made)


@pytest.mark.parametrize(
    "count, mesh_shape, layout, rows",
    [
        (1, "all:1", "", [390] * 4),
        (2, "all:1", "", [390] * 4),
        (1, "all:3", "batch:all", [260] * 6),
    ],
)
def test_logits_are_computed_once_and_in_tiles(count, mesh_shape, layout, rows):
    classes = np.random.default_rng(0).integers(500, size=1560)
    with Model() as model, rewriting(count, tile=2000):
        (x, *weights), labels, logits, loss, updates = classifier(model, 1560)
        lowering, config = lower(model.mesh, mesh_shape, layout)
        step = [lowering.export_to_tf_tensor(loss), *map(lowering.lowered_operation, updates)]
        exported = lowering.export_to_tf_tensor(logits)
        with started(config) as session:
            before = session.run(exported), session.run(step[0], {labels: classes})
            made = shapes_made(session, step, {labels: classes})
            after = session.run(tf.trainable_variables())
    scores, mean, expected = plain_step(x, weights, classes)
    for ours, plain in zip([*before, *after], [scores, mean, *expected], strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)
    assert product_rows(made) == rows
    assert max(shape[0] for _, shape in made if len(shape) == 2 and shape[1] == 500) == 400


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
    [(1, 1, 2, 2), (2, 2, 2, 1), (2, 1, 2, 2), (3, 3, 4, 2), (1, 1, 5, 4), (8, 8, 16, 2)],
)
def test_lanes_take_up_to_four_cores_for_each_device(devices, at_once, cores, lanes):
    assert Rewrites.for_cpus(devices, at_once, cores).lanes == lanes
    assert lanes_fill(cores) == (cores <= 4)


@pytest.mark.parametrize("devices, size, fused", [(4, 1, True), (5, 1, False), (5, 2, True)])
def test_more_devices_on_few_cores_compile_only_larger_work(devices, size, fused, monkeypatch):
    monkeypatch.setattr(executor, "usable_cores", lambda: 2)
    x = normal(size * fusible.LARGE)
    with Model() as model:
        y = mtf.reduce_sum(mtf.exp(mtf.sin(model.tensor(x, "entries"))))
        passes = []
        with observing(lambda _, program: passes.extend(x.op.name for x in program.instructions)):
            found = model.run(y, f"all:{devices}")
    assert found == pytest.approx(np.exp(np.sin(x)).sum(), rel=1e-5)
    assert ("fused" in passes) == fused


@pytest.mark.skipif(not has_onednn(), reason="This build of TensorFlow lacks oneDNN.")
@pytest.mark.parametrize("avx512", [False, True])
def test_the_instruction_set_picks_the_kernel_of_a_plain_product(avx512, monkeypatch):
    monkeypatch.setattr(products, "has_avx512", lambda: avx512)
    a, b = normal(256, 257), normal(257, 258)
    with tf.Graph().as_default(), tf.Session() as session:
        chooser = products.Products(Rewrites(fuse=True), onednn=True)
        product = chooser.multiply(tf.constant(a), tf.constant(b), False, False)
        np.testing.assert_allclose(session.run(product).squeeze(), a @ b, atol=1e-3)
    assert product.op.type == ("_MklBatchMatMulV2" if avx512 else "PartitionedCall")


@pytest.mark.conformance
@pytest.mark.parametrize(
    "mesh_shape, layout, options",
    [
        ("all:1", "", {}),
        ("all:3", "rows:all", {}),
        ("all:2", "width:all", {}),
        ("all:2", "batch:all", {}),
        ("a:3,b:2", "batch:a,rows:b", {"micro_batches": 2}),
        ("stage:2,all:2", "batch:all", {"micro_batches": 3, "recompute": True}),
    ],
)
def test_gradient_descent_writes_only_the_rows_that_it_looked_up(mesh_shape, layout, options):
    table, target, scale = normal(41, 6), normal(7, 6), normal(6)
    indices, programs = np.array([40, 3, 3, 0, -1, -1, 14]), []
    with Model() as model, rewriting(), observing(lambda _, program: programs.append(program)):
        weights = model.variable("table", table, "rows width")
        rows = mtf.gather(weights, model.tensor(indices, "batch"), dim(weights, "rows"))
        rows = meshipu.stage_boundary(rows) * model.variable("scale", scale, "width")
        loss = mtf.reduce_sum(mtf.square(rows - model.tensor(target, "batch width")))
        updates = model.minimize(loss, mtf.optimize.SgdOptimizer(tf.constant(0.1)))
        lowering, config = lower(model.mesh, mesh_shape, layout, **options)
        step, _ = lowering.train_step(updates, steps=2)
        with started(config) as session:
            earlier = session.run(tf.trainable_variables()[0])
            session.run(step)
            found = session.run(tf.trainable_variables()[0])
    np.testing.assert_array_equal(earlier, table)
    valid = indices >= 0
    for _ in range(2):
        rows = table[indices[valid]]
        errors = 2 * (rows * scale - target[valid])
        np.subtract.at(table, indices[valid], 0.1 * errors * scale)
        scale -= 0.1 * (errors * rows).sum(0)
    np.testing.assert_allclose(found, table, rtol=1e-5, atol=1e-6)
    local = [x for x in programs if not x.parameters and x.written][-1]
    work = every_instruction(needed(local.instructions, local.written))
    assert not any(isinstance(x.op, ops.Scatter) for x in work)
