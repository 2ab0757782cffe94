"""The rewrites where they meet other things: comparisons, several writes and late requests."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.layout import Layout
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, DType, Symbol
from tests.engine.rewriting import rewriting
from tests.named.running import Model, dim, lower, normal, started


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("count, fuse", [(1, False), (1, True), (2, True)])
def test_the_gradient_of_a_maximum_finds_every_winner(count, fuse, late):
    points, weights, scale = normal(210, 17), normal(17, 330), normal(330)
    with Model() as model, rewriting(count, 600, fuse):
        x, w = model.tensor(points, "points width"), model.tensor(weights, "width features")
        features = mtf.einsum([x, w], reduced_dims=[dim(x, "width")])
        bias = model.tensor(scale, "features")
        pooled = mtf.reduce_max(features * 0.3 + bias, reduced_dim=dim(x, "points"))
        results = [pooled, *mtf.gradients([mtf.reduce_sum(pooled)], [w])]
        lowering, config = lower(model.mesh)
        export = lowering.export_to_tf_tensor
        exported = list(map(export, results)) if late else export(results)
        with started(config) as session:
            _, found = session.run(exported)
    np.testing.assert_allclose(found, 0.3 * points[(points @ weights).argmax(0)].T, atol=1e-5)


def test_a_row_total_may_visit_another_place_and_come_back():
    builder, rows, columns = Builder(), Dim("rows", 20), Dim("columns", 30)
    a, b = (
        builder.source(ops.Input(Symbol(x.name, number)), (x, Dim("key", 2)), DType.FLOAT32)
        for number, x in enumerate([rows, columns])
    )
    scores = builder.emit(ops.Contract(), [a, b], (rows, columns))
    total = builder.emit(ops.Reduce(ops.Reduction.SUM), [scores], (rows,))
    factor = builder.map(Fn.RECIPROCAL, total)
    scaled = builder.map(Fn.MUL, scores, factor)
    result = builder.emit(ops.Reduce(ops.Reduction.MAX), [scaled], (rows,))
    placed = tuple(x.moved(1, 0) if x.output is factor else x for x in builder.instructions)
    program = Program(placed, (result,), mesh=Layout.parse("stage:2", "").mesh)
    with rewriting(tile=10):
        steps = Schedule(program, Rewrites(tiles=True)).steps(program)
    assert [x.place for x in steps if isinstance(x.op, ops.Function)] == [0, 1, 0]


def test_writes_to_one_table_keep_their_order_and_spare_a_reader():
    table, indices = normal(41, 6), np.array([40, 3, 3])
    with Model() as model, rewriting():
        weights = model.variable("table", table, "rows width")
        rows = mtf.gather(weights, model.tensor(indices, "batch"), dim(weights, "rows"))
        (counts,) = mtf.gradients([mtf.reduce_sum(rows)], [weights])
        updates = [
            mtf.assign_add(weights, counts * 7.0),
            mtf.assign(weights, weights * 2.0),
            mtf.assign_sub(weights, counts),
            mtf.assign_add(weights, counts * 3.0),
        ]
        history, variables = model.train(updates, 3, [weights])
    for (seen,) in history:
        np.testing.assert_allclose(seen, table, atol=1e-5)
        table = 2 * table + 2 * np.bincount(indices)[:, None]
    np.testing.assert_allclose(variables["table"], table, atol=1e-5)


@pytest.mark.parametrize("width", [mtf.Dimension("width", 5), ("width", 5)])
def test_layer_norm_has_second_derivatives(width):
    values, weights = normal(3, 5), normal(3, 5, seed=1)
    with Model() as model:
        x = model.tensor(values, "batch width")
        y = mtf.layers.layer_norm(x, width)
        (first,) = mtf.gradients(
            [mtf.reduce_sum(y * y * model.tensor(weights, "batch width"))], [x]
        )
        found = model.run([y, first, *mtf.gradients([mtf.reduce_sum(first * first)], [x])])
    x = tf.constant(values, tf.float64)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            mean = tf.reduce_mean(x, 1, keepdims=True)
            variance = tf.reduce_mean(tf.square(x - mean), 1, keepdims=True)
            y = (x - mean) * tf.rsqrt(variance + 1e-6)
            loss = tf.reduce_sum(y * y * weights)
        first = inner.gradient(loss, x)
        penalty = tf.reduce_sum(first * first)
    for ours, expected in zip(found, [y, first, outer.gradient(penalty, x)], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


def test_layer_norm_refuses_a_dimension_that_its_input_lacks():
    with Model() as model, pytest.raises(ValueError, match="depth"):
        mtf.layers.layer_norm(model.tensor(normal(3, 5), "batch width"), mtf.Dimension("depth", 5))
