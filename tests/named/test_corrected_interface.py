"""Inputs that stock Mesh TensorFlow refuses without need, or accepts by mistake."""

import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

from meshipu import UserError, mtf
from tests.named.running import Model, corrects, dim, normal, started


def on_a_stock_mesh(m, fetches, layout):
    impl = mtf.placement_mesh_impl.PlacementMeshImpl("x:2", layout, ["", ""])
    lowering = mtf.Lowering(m.graph, {m.mesh: impl}, autostack=False)
    with started(None) as session:
        return session.run([lowering.export_to_tf_tensor(x) for x in fetches])


@corrects("ops.MeshImpl.broadcast_impl", "ops.constant")
def test_corrected_functions_still_lower_on_a_stock_mesh():
    values = normal(3, 4)
    with Model() as m:
        x = mtf.constant(m.mesh, values, [("a", 3), ("b", 4)])
        b, labels = dim(x, "b"), m.tensor([1, -1, 3], "a")
        loss = mtf.layers.softmax_cross_entropy_with_logits(x, labels, b)
        picked = mtf.where(mtf.greater(labels, 0), x, 0)
        fetches = [mtf.softmax(x, b), mtf.gradients([loss], [x])[0], picked, mtf.cumsum(x, b)]
        found = on_a_stock_mesh(m, fetches, "b:x")
    p, kept = tf.nn.softmax(values).numpy(), np.array([[1], [0], [1]])
    expected = [p, (p - np.eye(4)[[1, 0, 3]]) * kept, values * kept, values.cumsum(1)]
    assert_allclose(found, expected, atol=1e-6)


@corrects("ops.PoolOperation.gradient")
def test_a_stock_mesh_pools_an_image_that_the_window_does_not_divide():
    with Model() as m:
        x = m.tensor(normal(2, 3, 2, 1), "a h w c")
        (dx,) = on_a_stock_mesh(m, mtf.gradients([mtf.layers.avg_pool2d(x)], [x]), "a:x")
    assert_array_equal(dx[..., 0], [[[0.25, 0.25], [0.25, 0.25], [0, 0]]] * 2)


def test_dividing_by_integers_is_explained():
    with Model() as m, pytest.raises(UserError, match="Use //"):
        m.tensor([4, 6], "a") / m.tensor([2, 3], "a")


def test_a_constant_needs_one_value_or_all():
    with Model() as m, pytest.raises(UserError, match="needs 4 values, not 3"):
        mtf.constant(m.mesh, [1, 2, 3], [("a", 4)])


@corrects("ops.convert_to_dimension", "ops.Shape.__init__")
def test_a_numpy_integer_or_a_tensorflow_dimension_is_a_size():
    shape = mtf.Shape([mtf.Dimension("a", np.int64(3)), ("b", tf.Dimension(2))])
    assert [(type(d.size), d.size) for d in shape] == [(int, 3), (int, 2)]


@corrects("ops._infer_binary_broadcast_shape", "ops.einsum")
def test_one_name_with_two_sizes_is_refused():
    with Model() as m:
        x, y = m.tensor(normal(12), "a"), m.tensor(normal(6), "a")
        for combine in (
            mtf.multiply,
            mtf.add,
            mtf.less,
            mtf.matmul,
            lambda *xs: mtf.einsum(xs, []),
        ):
            with pytest.raises(UserError, match="'a' has two sizes, 6 and 12"):
                combine(x, y)


def test_a_dense_layer_may_resize_a_dimension_under_its_name():
    values, kernel = normal(2, 12), normal(12, 6)
    with Model() as m:
        x, initializer = m.tensor(values, "n a"), tf.constant_initializer(kernel)
        y = mtf.layers.dense(
            x, mtf.Dimension("a", 6), [dim(x, "a")], kernel_initializer=initializer
        )
        updates = m.minimize(mtf.reduce_sum(y), mtf.optimize.SgdOptimizer(1.0))
        [(y,)], stored = m.train(updates, 1, [y], "x:2", "n:x")
    assert_allclose(y, values @ kernel, atol=1e-5)
    assert_allclose(stored["dense/kernel"], kernel - values.sum(0)[:, None], atol=1e-5)


@corrects("ops.get_variable")
def test_a_name_is_reused_only_with_its_shape():
    with Model() as m, tf.variable_scope("layer"):
        first = m.variable("w", normal(12), "a")
        assert m.variable("w", normal(12), "a") is first
        with pytest.raises(UserError, match=r"'layer/w' exists with Shape\[a=12\].*Shape\[a=6\]"):
            m.variable("w", normal(6), "a")


@corrects("layers.layer_norm")
def test_unnamed_layer_norms_share_weights_only_on_request():
    with Model() as m:
        x = m.tensor(normal(4), "a")
        mtf.layers.layer_norm(x, dim(x, "a"))
        with pytest.raises(UserError, match="would share its weights"):
            mtf.layers.layer_norm(x, dim(x, "a"))
        mtf.layers.layer_norm(x, dim(x, "a"), name="layer_prepostprocess")
        with tf.variable_scope("", reuse=True):
            mtf.layers.layer_norm(x, dim(x, "a"))
        prefix = "layer_prepostprocess/layer_norm/layer_norm_"
        assert [v.name for v in m.graph.all_variables] == [prefix + "scale", prefix + "bias"]
        for _ in range(2):
            with tf.variable_scope("called_twice"):
                mtf.layers.layer_norm(x, dim(x, "a"))
        assert len(m.graph.all_variables) == 4


@corrects("ops.dropout")
def test_dropout_checks_its_range():
    with Model() as m:
        x = m.tensor(normal(4), "a")
        for options in ({"rate": 10}, {"rate": 1}, {"rate": -0.1}, {"keep_prob": 0.0}):
            with pytest.raises(UserError, match="must be"):
                mtf.dropout(x, True, **options)


def test_dropout_takes_both_signatures_and_a_tensor_rate():
    with Model() as m, warnings.catch_warnings(action="error", category=UserWarning):
        x = m.tensor(np.ones(4000), "a")
        assert mtf.dropout(x, False, 0.75) is x
        assert mtf.dropout(x, 1.0) is x
        dropped = [
            mtf.dropout(x, True, 0.75),
            mtf.dropout(x, is_training=True, rate=0.25),
            mtf.dropout(x, 0.75),
            mtf.dropout(x, 0.75, noise_shape=x.shape),
            mtf.dropout(x, keep_prob=0.75),
            mtf.dropout(x, rate=tf.constant(0.25)),
        ]
        for found in m.run(dropped):
            assert_allclose(np.unique(found), [0, 4 / 3], rtol=1e-6)
            assert abs((found > 0).mean() - 0.75) < 0.03


def test_a_small_share_to_keep_needs_its_keyword():
    with Model() as m:
        x = m.tensor(np.ones(4000), "a")
        for arguments in [(True, 0.1), (0.1,)]:
            with pytest.raises(UserError, match=r"rate=0\.1"):
                mtf.dropout(x, *arguments)
        y = mtf.dropout(x, True, keep_prob=0.1)
        mtf.layers.dense_relu_dense(x, mtf.Dimension("b", 2), True, dropout=0.9)
        assert abs((m.run(y) > 0).mean() - 0.1) < 0.03


def repeat(x, step):
    start = [mtf.constant(x.mesh, 0, dtype=tf.int32), x]
    return mtf.while_loop(lambda i, _: mtf.less(i, 2), lambda i, y: [i + 1, step(y)], start)[1]


@corrects("ops.Operation.gradient", "ops.BinaryOpWithBroadcasting.gradient")
def test_a_missing_gradient_names_the_operation():
    with Model() as m:
        x = m.tensor(normal(4), "a")
        with pytest.raises(NotImplementedError, match=r"'while_loop'.*no gradient"):
            mtf.gradients([repeat(x, mtf.tanh)], [x])
        with pytest.raises(NotImplementedError, match=r"'binary_op_1'.*no gradient"):
            mtf.gradients([x % 2.0], [x])


@corrects("ops.gradients")
def test_the_gradient_of_what_a_loop_reads_is_refused_not_dropped():
    with Model() as m:
        x, w = m.tensor(normal(4), "a"), m.tensor(normal(4), "a")
        y = repeat(x, lambda y: y * w)
        with pytest.raises(NotImplementedError, match="'while_loop'"):
            mtf.gradients([y + w], [w])
        assert_array_equal(m.run(mtf.gradients([mtf.stop_gradient(y) + w], [w])[0]), [1] * 4)


def serialized(m, parts):
    def model(features):
        errors = mtf.square(features["x"] * m.variable("w", 0.5, ""))
        return {"loss": mtf.reduce_mean(errors), "errors": errors}

    x = m.tensor(normal(12), "batch")
    return mtf.serialize_training_step({"x": x}, model, dim(x, "batch"), parts)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_serialized_step_sums_its_parts_on_any_mesh(devices):
    with Model() as m:
        (dw,), outputs = m.run(serialized(m, 2), f"x:{devices}", "batch:x")
    squares = normal(12) ** 2
    assert_allclose(outputs["errors"], squares / 4, rtol=1e-6)
    assert_allclose([outputs["loss"], dw], [2 * squares.mean() / 4, 2 * squares.mean()], rtol=1e-5)


@corrects("ops.serialize_training_step")
def test_parts_that_do_not_divide_the_batch_are_explained():
    with Model() as m, pytest.raises(UserError, match=r"'batch' \(size 12\) into 5.*4, 6, 12"):
        serialized(m, 5)


def test_convolutions_that_cannot_work_are_explained():
    with Model() as m:
        x, out = m.tensor(normal(2, 3, 4, 1), "blocks h w c"), mtf.Dimension("out", 1)
        with pytest.raises(UserError, match="size 5 does not fit in dimension 'h'"):
            mtf.layers.conv2d(x, out, (5, 1), padding="VALID")
        with pytest.raises(UserError, match="stride of 2 does not divide the blocks along 'h'"):
            mtf.layers.conv2d_with_blocks(x, out, strides=(2, 2), h_blocks_dim=dim(x, "blocks"))


@corrects("ops.tensor_dim_to_mesh_dim_size")
def test_the_parts_of_a_dimension_are_counted_over_all_its_axes():
    batch = mtf.Dimension("batch", 24)
    for rules, size in [("batch:a+b,heads:c", 4), ("batch:b", 8), ("batch:absent", 24), ("", 24)]:
        assert mtf.tensor_dim_to_size_per_split(rules, "a:2,b:3,c:5", batch) == size
