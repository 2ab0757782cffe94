import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu.sparse import layers, optimizers, sparse
from tests.ipu.running import started
from tests.ipu.sparse.building import block_sums, random_layer


@pytest.mark.parametrize(
    ("block", "dtype", "density", "tolerance"),
    [
        (1, tf.float32, 0.3, 1e-5),
        (1, tf.float64, 1.0, 1e-12),
        (1, tf.float16, 0.01, 2e-3),
        (3, tf.float32, 0.4, 1e-5),
        (4, tf.bfloat16, 0.2, 2e-2),
        (8, tf.float64, 0.7, 1e-12),
        (16, tf.float32, 0.5, 1e-5),
        (16, tf.float16, 0.01, 2e-3),
    ],
)
def test_outputs_and_gradients_match_a_masked_dense_layer(block, dtype, density, tolerance):
    rng = np.random.default_rng(1)
    shape = (7 * block, 5 * block)
    layer = random_layer(*shape, density, block, dtype=dtype, use_bias=True, relu=True)
    x, dy = (tf.placeholder(dtype, [None, size]) for size in shape)
    y = layer(x, True)
    values, bias = tf.trainable_variables()
    loss = tf.reduce_sum(y * dy)
    fetches = [y, *tf.gradients(loss, [x, bias]), layer.get_dense_grad_w(loss)]
    (values_gradient,) = tf.gradients(loss, values)
    session = started()
    w, mask = layer.extract_dense().astype(float), layer.extract_mask().astype(float)
    assert mask.sum() == math.ceil(density * 35) * block**2 == values.shape[0]
    b = rng.normal(size=shape[1]).astype(dtype.as_numpy_dtype)
    session.run(bias.assign(b))

    for batch in (0, 1, 3, 70):  # The last takes several chunks.
        feed = {t: rng.normal(size=(batch, t.shape[1])).astype(b.dtype) for t in (x, dy)}
        found, flat = session.run([fetches, values_gradient], feed)
        layer.sync_internal_representation({"gradient": flat}, {})
        inputs = feed[x].astype(float)
        outputs = np.maximum(inputs @ w + b.astype(float), 0)
        dz = feed[dy].astype(float) * (outputs > 0)
        expected = [outputs, dz @ w.T, dz.sum(0), inputs.T @ dz, inputs.T @ dz * mask]
        for ours, theirs in zip([*found, layer.extract_dense()], expected, strict=True):
            assert (ours.dtype, ours.shape) == (b.dtype, theirs.shape)
            scale = np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours.astype(float), theirs, atol=tolerance * scale)


@pytest.mark.parametrize("pooling", ["SUM", "AVG", "MAX"])
def test_the_dense_gradient_is_pooled_by_magnitude(pooling):
    x, dy = (np.random.default_rng(n).normal(size=(5, n)).astype(np.float32) for n in (12, 8))
    layer = random_layer(block=4, pooling_type=pooling)
    gradient = layer.get_dense_grad_w(tf.reduce_sum(layer(x, True) * dy))
    whole = np.abs(x.T @ dy)
    expected = {
        "SUM": block_sums(whole, 4),
        "AVG": block_sums(whole, 4) / 16,
        "MAX": whole.reshape(3, 4, 2, 4).max((1, 3)),
    }
    np.testing.assert_allclose(started().run(gradient), expected[pooling], rtol=1e-5)


@pytest.mark.parametrize("block", [1, 4, 16])
def test_nothing_of_the_dense_size_exists_unless_the_flag_is_true(block):
    # At this batch size, gathering what all the non-zeros read would exceed the dense size.
    layer = random_layer(768, 512, 0.05 if block < 16 else 0.2, block)
    x, flag = tf.placeholder(tf.float32, [100, 768]), tf.placeholder(tf.bool, [])
    loss = tf.reduce_sum(tf.square(layer(x, flag)))
    optimizer = optimizers.SparseOptimizer(tf.train.AdamOptimizer)(sparse_layers=[layer])
    step = [optimizer.minimize(loss), optimizer.dense_gradient(layer), tf.gradients(loss, x)]
    session = started()

    def largest_tensor(value):
        record, options = tf.RunMetadata(), tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        session.run(step, {x: np.ones(x.shape), flag: value}, options, record)
        nodes = [node for device in record.step_stats.dev_stats for node in device.node_stats]
        assert any("GatherV2" in node.node_name for node in nodes), "The trace misses the kernels."
        shapes = [out.tensor_description.shape for node in nodes for out in node.output]
        return max(math.prod(dim.size for dim in shape.dim) for shape in shapes)

    assert largest_tensor(False) <= 768 * 512 // 2
    assert largest_tensor(True) == 768 * 512
    # The weights and Adam's two slots, two indices for each block, and a few numbers more.
    count = layer.get_max_non_zeros()
    held = sum(value.size for value in session.run(tf.global_variables()))
    assert 0 <= held - count * (3 * block**2 + 2) < 10


@pytest.mark.parametrize("control_flow_v2", [False, True])
def test_gradients_pass_through_a_recurrent_loop(control_flow_v2):
    layer = random_layer(8, 8, 0.5, 2)
    x = tf.constant(np.random.default_rng(0).normal(size=(3, 8)), tf.float32)
    w = tf.constant(layer.extract_dense())
    layer.build()

    def repeated(multiply):
        loop = lambda: tf.while_loop(  # noqa: E731
            lambda i, h: i < 3, lambda i, h: (i + 1, tf.tanh(multiply(h))), (0, x)
        )[1]
        return tf.function(loop, autograph=False)() if control_flow_v2 else loop()

    ours = tf.gradients(repeated(layer), [x, layer.get_values_var()])
    theirs = tf.gradients(repeated(lambda h: h @ w), [x, w])
    (dx, flat), expected = started().run([ours, theirs])
    layer.sync_internal_representation({"gradient": flat}, {})
    np.testing.assert_allclose(dx, expected[0], atol=1e-5)
    np.testing.assert_allclose(layer.extract_dense(), expected[1] * layer.extract_mask(), atol=1e-5)


def test_variables_are_made_once_for_each_graph():
    layer = random_layer(use_bias=True)
    with pytest.raises(AttributeError, match="has not yet been built"):
        layer.get_values_var()
    x = np.random.default_rng(0).normal(size=(2, 3, 12)).astype(np.float32)
    for _ in range(2):
        with tf.Graph().as_default(), tf.Session() as session:
            layer(x[0])
            y = layer(x)
            names = ["nz_values", "metainfo", "dummy_dense_weights", "bias"]
            assert [v.op.name for v in tf.global_variables()] == [f"fc/{name}" for name in names]
            assert [v.op.name for v in tf.trainable_variables()] == ["fc/nz_values", "fc/bias"]
            session.run(tf.global_variables_initializer())
            assert y.shape == (2, 3, 8)
            np.testing.assert_allclose(session.run(y), x @ layer.extract_dense(), atol=1e-5)


def test_a_dense_layer_can_take_a_sparse_one_s_place():
    layer = layers.DenseFcLayer(3, "out", use_bias=True, relu=True)
    x = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    y = layer(x, tf.constant(True))
    layer.create_placeholders()
    assert (layer.is_sparse(), layer.feed_dict()) == (False, {})
    found = started().run({"y": y, **{v.op.name: v for v in tf.trainable_variables()}})
    expected = np.maximum(x @ found["out/weight"] + found["out/bias"], 0)
    np.testing.assert_allclose(found["y"], expected, atol=1e-6)


@pytest.mark.parametrize("block", [1, 2])
def test_triplets_round_trip_in_any_order(block):
    matrix = random_layer(block=block).extract_dense()
    triplets = sparse.triplets_from_dense(matrix, block)
    np.testing.assert_array_equal(triplets[:2], np.nonzero(block_sums(matrix, block)))
    layer = layers.SparseFcLayer.from_triplets(8, [5, 12], *(x[::-1] for x in triplets), {}, "fc")
    assert layer.get_shape() == (12, 8)
    np.testing.assert_array_equal(layer.extract_dense(), matrix)


def test_the_earlier_constructors():
    ones = lambda size: np.ones(size)  # noqa: E731
    make = layers.SparseFcLayer.from_random_generator
    first = make(8, [5, 12], 0.25, 0.3, ones, 7, True, True)
    second = make(8, [5, 12], 0.25, topk_ratio=1, initialiser_gen=ones, seed=7)
    third = layers.SparseFcLayer.from_triplets(8, [5, 12], 0.5, *first.extract_triplets())
    assert [x.get_max_prune_count() for x in (first, second, third)] == [8, 24, 12]
    assert [x.use_bias and x.relu for x in (first, second, third)] == [True, False, False]
    assert np.array_equal(first.extract_mask(), second.extract_mask())
    assert np.array_equal(first.extract_mask(), third.extract_mask())


def from_triplets(rows, columns, values):
    return layers.SparseFcLayer.from_triplets(8, [5, 12], rows, columns, values, {}, "fc")


def unrelated_loss():
    layer = random_layer()
    layer(tf.ones([5, 12]), True)
    layer.get_dense_grad_w(tf.constant(1.0))


def synced(*arguments):
    random_layer().sync_internal_representation(*arguments)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: random_layer(block=3), r"hidden size \(8\) must be divisible by the block size"),
        (lambda: random_layer(block=0), "block size is 0"),
        (lambda: random_layer(block=1.0), "block size is 1.0"),
        (lambda: random_layer(density=1.5), "More non-zeros"),
        (lambda: random_layer(density=0), "density is 0"),
        (lambda: random_layer(pooling_type="sum"), "one of NONE, SUM"),
        (lambda: random_layer(dtype=tf.int32), "floating-point"),
        (lambda: random_layer()(tf.ones([5, 11])), "size 12, and was given 11"),
        (lambda: random_layer()(tf.ones([5, 12], tf.float16)), "takes float32"),
        (lambda: random_layer()(tf.ones([5, 12]), tf.constant(1)), "must be one bool"),
        (lambda: from_triplets([], [], []), "at least one"),
        (lambda: from_triplets([0, 12], [0, 1], [1, 2]), "row index 12"),
        (lambda: from_triplets([0], [-1], [1]), "column index -1"),
        (lambda: from_triplets([3, 3], [1, 1], [1, 2]), r"\(3, 1\) twice"),
        (lambda: from_triplets([0, 1], [0, 1], [1]), r"values \[1\]"),
        (lambda: random_layer().update_triplets(([0], [0], [1.0])), "Fewer non-zeros"),
        (lambda: synced(np.ones(29), {}), "dict with one entry"),
        (lambda: synced({"v": np.ones((2, 29))}, {}), "one replica"),
        (lambda: synced({"v": np.ones(29)}, {"momentum": np.ones(29)}), "not recorded"),
        (unrelated_loss, "the loss op does not depend on it"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_a_scope_s_regularizer_reaches_the_weights_alone():
    layer, x = random_layer(), np.ones([5, 12], np.float32)
    with tf.variable_scope("model", regularizer=tf.nn.l2_loss):
        y = layer(x, True)
    penalty = tf.losses.get_regularization_loss()
    found = started().run([penalty, layer.get_dense_grad_w(tf.reduce_sum(y) + penalty)])
    np.testing.assert_allclose(found[0], np.square(layer.extract_dense()).sum() / 2, rtol=1e-5)
    np.testing.assert_array_equal(found[1], np.full([12, 8], 5))
