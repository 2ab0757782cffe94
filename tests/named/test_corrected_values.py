"""Values and gradients that stock Mesh TensorFlow gets wrong on any layout."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

import meshipu
from meshipu import mtf
from tests.named.running import Model, corrects, dim, normal

pytestmark = pytest.mark.conformance

INF = np.inf
SPLIT = ("x:2,y:3", "a:x,b:y")


def gradient(y, x, dy=None):
    return mtf.gradients([y], [x], dy and [dy])[0]


@corrects("ops.log_softmax")
def test_softmax_of_masked_rows():
    logits = normal(4, 7)
    logits[0], logits[1], logits[2, 2:] = -1e9, -INF, -INF
    weights = normal(4, 7, seed=1)
    with Model() as m:
        x = m.tensor(logits, "a b")
        y = mtf.softmax(x, dim(x, "b"))
        dx = gradient(y, x, m.tensor(weights, "a b"))
        y, dx, log_y = m.run([y, dx, mtf.log_softmax(x, dim(x, "b"))], *SPLIT)
    expected = tf.nn.softmax(logits).numpy()
    expected[1] = 0
    assert_allclose(y, expected, atol=1e-6)
    assert_allclose(y[0].sum(), 1, rtol=1e-6)
    assert_allclose(np.exp(log_y), expected, atol=1e-6)
    assert_allclose(dx, expected * (weights - (weights * expected).sum(1)[:, None]), atol=1e-6)


@corrects("ops.reduce_logsumexp")
def test_logsumexp_of_infinite_and_masked_rows():
    logits = np.array([[-INF] * 4, [-1e9] * 4, [0, -INF, 0, -INF], [INF, 0, 0, 0]])
    with Model() as m:
        x = m.tensor(logits, "a b")
        y = mtf.reduce_logsumexp(x, dim(x, "b"))
        y, dx = m.run([y, gradient(y, x)], *SPLIT)
    assert_allclose(y, [-INF, -1e9, np.log(2), INF], rtol=1e-6)
    assert_allclose(dx[:3], [[0] * 4, [0.25] * 4, [0.5, 0, 0.5, 0]], rtol=1e-6)


def test_second_derivative_of_logsumexp():
    logits, weights = normal(3, 5), normal(3, 5, seed=1)
    with Model() as m:
        x = m.tensor(logits, "a b")
        first = gradient(mtf.reduce_logsumexp(x, dim(x, "b")), x)
        second = m.run(gradient(first, x, m.tensor(weights, "a b")), *SPLIT)
    p = tf.nn.softmax(logits).numpy()
    assert_allclose(second, p * (weights - (weights * p).sum(1)[:, None]), atol=1e-6)


@corrects("layers.softmax_cross_entropy_with_logits")
def test_cross_entropy_with_classes_ruled_out():
    logits, labels = normal(3, 7), np.array([0, 3, 2])
    logits[:, 4:] = -INF
    p, hot = tf.nn.softmax(logits).numpy(), np.eye(7)[labels]
    with Model() as m:
        x = m.tensor(logits, "a b")
        losses = [
            mtf.layers.softmax_cross_entropy_with_logits(x, targets, dim(x, "b"))
            for targets in (m.tensor(labels, "a"), m.tensor(hot.T, "b a"))
        ]
        results = m.run([(loss, gradient(loss, x)) for loss in losses], *SPLIT)
    for loss, dx in results:
        assert_allclose(loss, -np.log(p[np.arange(3), labels]), rtol=1e-5)
        assert_allclose(dx, p - hot, atol=1e-6)


def test_z_loss_adds_the_squared_log_partition():
    logits = normal(3, 7)
    with Model() as m:
        x, labels = m.tensor(logits, "a b"), m.tensor([0, 3, 2], "a")
        loss = m.run(mtf.layers.softmax_cross_entropy_with_logits(x, labels, dim(x, "b"), 0.5))
    log_z = np.log(np.exp(logits).sum(1))
    assert_allclose(loss, log_z - logits[[0, 1, 2], [0, 3, 2]] + 0.5 * log_z**2, rtol=1e-5)


def test_padding_gives_no_loss_and_no_gradient():
    with Model() as m:
        x, labels = m.tensor(normal(3, 12), "a b"), m.tensor([-1, -1, 5], "a")
        loss = mtf.layers.softmax_cross_entropy_with_logits(x, labels, dim(x, "b"), z_loss=0.1)
        loss, dx = m.run([loss, gradient(loss, x)], *SPLIT)
    assert_array_equal(loss != 0, [False, False, True])
    assert_array_equal(dx.any(axis=1), [False, False, True])


@corrects("ops.gather")
def test_activations_and_padding_are_checked_on_request():
    def picked(indices, **options):
        with Model() as m, meshipu.checked_indices(**options):
            x = m.tensor(np.ones((3, 12)), "a b")
            return m.run(mtf.gather(x, m.tensor(indices, "a"), dim(x, "b")), *SPLIT)

    with pytest.raises(tf.errors.InvalidArgumentError, match="12, but dimension b has size 12"):
        picked([0, 12, 5])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"index -1, .* 0 to 11\."):
        picked([0, -1, 5], allow_padding=False)
    assert_array_equal(picked([11, -1, 0]), [1, 0, 1])


@corrects("layers.sigmoid_cross_entropy_with_logits")
def test_sigmoid_cross_entropy_has_the_true_gradient_at_zero():
    logits, targets = np.array([0, 0, 30, -2.0]), np.array([0, 1, 1, 0.25])
    with Model() as m:
        x = m.tensor(logits, "a")
        loss = mtf.layers.sigmoid_cross_entropy_with_logits(x, m.tensor(targets, "a"))
        loss, dx = m.run([loss, gradient(loss, x)], *SPLIT)
    assert_allclose(dx, 1 / (1 + np.exp(-logits)) - targets, atol=1e-6)
    expected = targets * np.logaddexp(0, -logits) + (1 - targets) * np.logaddexp(0, logits)
    assert_allclose(loss, expected, rtol=1e-5)


@corrects("ops.top_k")
def test_top_k_gives_distinct_indices_and_true_values():
    rows = np.array([[-INF, 2, -INF, 5, -INF], [1e11, 3e11, 2e11, 4e11, 0]], np.float32)
    with Model() as m:
        x = m.tensor(rows, "a b")
        values, indices = m.run(mtf.top_k(x, dim(x, "b"), mtf.Dimension("k", 3)), *SPLIT)
    assert_array_equal(indices, [[3, 1, 0], [3, 1, 2]])
    assert_array_equal(values, np.take_along_axis(rows, indices, 1))


@corrects("ops.where", "ops.cumsum", "ops.dynamic_shift", "ops.reduce_first")
def test_an_infinity_that_is_not_selected_has_no_effect():
    with Model() as m:
        x = m.tensor([1, 2, INF, 4], "b")
        b, finite = dim(x, "b"), mtf.less(x, 100)
        picked = mtf.where(finite, x, mtf.zeros_like(x))
        fetches = {
            "where": picked,
            "where's gradient": gradient(picked, x, x),
            "gather": mtf.gather(x, m.tensor([3, 0], "a"), b),
            "cumsum": mtf.cumsum(x, b, exclusive=True),
            "shift": mtf.dynamic_shift(x, m.tensor(2, ""), b, wrap=False),
            "first": mtf.reduce_first(x, b),
        }
        found = {name: value.tolist() for name, value in m.run(fetches, *SPLIT).items()}
    assert found == {
        "where": [1, 2, 0, 4],
        "where's gradient": [1, 2, 0, 4],
        "gather": [4, 1],
        "cumsum": [0, 1, 3, INF],
        "shift": [0, 0, 1, 2],
        "first": 1,
    }


@corrects("ops.ReduceOperation.gradient")
def test_tied_maxima_get_the_gradient_once_between_them():
    with Model() as m:
        x = m.tensor([3.0, 1, 3, 3], "b")
        ys = [mtf.reduce_max(x), mtf.maximum(x, x)]
        reduced, paired = m.run([gradient(y, x) for y in ys], *SPLIT)
    assert_allclose(reduced, np.array([1, 0, 1, 1]) / 3, rtol=1e-6)
    assert_array_equal(paired, [1, 1, 1, 1])


@corrects("ops.MinMaxOperation.gradient")
def test_gradient_of_maximum_has_the_shape_of_a_broadcast_argument():
    matrix, row = normal(4, 5), normal(5)
    with Model() as m:
        x = m.tensor(row, "b")
        dx = m.run(gradient(mtf.maximum(m.tensor(matrix, "a b"), x), x), *SPLIT)
    assert dx.tolist() == (row > matrix).sum(0).tolist()


@corrects("ops.mtf_pow")
def test_power_of_negative_and_zero_bases():
    bases, exponents = np.array([-3, 0, 0, 2.0]), np.array([2, 0, 2, 0.5])
    with Model() as m:
        x, y = m.tensor(bases, "b"), m.tensor(exponents, "b")
        square, power = mtf.pow(x, 2.0), mtf.pow(x, y)
        fetches = [square, gradient(square, x), power, *mtf.gradients([power], [x, y])]
        found = m.run(fetches, *SPLIT)
    root = 2**0.5
    expected = [bases**2, 2 * bases, bases**exponents, [-6, 0, 0, 0.5 / root]]
    assert_allclose(found, [*expected, [0, 0, 0, root * np.log(2)]], rtol=1e-6)


@corrects("ops.add", "ops.sub", "ops.multiply", "ops.divide")
def test_arithmetic_with_a_number_honours_the_output_shape():
    values = normal(4, 5)
    with Model() as m:
        x = m.tensor(values, "a b")
        operators = (mtf.add, mtf.sub, mtf.multiply, mtf.divide)
        found = m.run([f(x, 2.0, x.shape.dims[::-1]) for f in operators], *SPLIT)
    for result, expected in zip(found, [values + 2, values - 2, values * 2, values / 2]):
        assert_array_equal(result, expected.T)


@corrects("ops.reduce_mean")
def test_mean_of_integers_rounds_toward_zero():
    with Model() as m:
        x = m.tensor([[1, 2, 4, 4], [-1, -2, -4, -4], [2**30] * 4], "a b")
        mean = m.run(mtf.reduce_mean(x, reduced_dim=dim(x, "b")), *SPLIT)
    assert mean.dtype == np.int32
    assert_array_equal(mean, [2, -2, 2**30])


@corrects("ops.UnstackOperation.gradient")
def test_unused_outputs_of_unstack_get_zero_gradient():
    with Model() as m:
        x = m.tensor(normal(3, 4), "a b")
        dx = m.run(gradient(mtf.unstack(x, dim(x, "a"))[1] * 2, x), *SPLIT)
    assert_array_equal(dx, [[0] * 4, [2] * 4, [0] * 4])


@corrects("ops.SlicewiseOperation.gradient")
def test_slicewise_gradient_with_an_unused_output_and_an_integer_input():
    values = normal(3, 4)
    with Model() as m:
        x = m.tensor(values, "a b")
        best = mtf.argmax(x, dim(x, "b"))
        rows = mtf.reduce_sum(x, reduced_dim=dim(x, "b"))
        used, _ = mtf.slicewise(
            lambda r, i: (r * tf.cast(i, r.dtype), tf.exp(r)),
            [rows, best],
            [rows.shape] * 2,
            [tf.float32] * 2,
            rows.shape.dims,
        )
        dx = m.run(gradient(used, x), *SPLIT)
    assert_array_equal(dx, np.repeat(values.argmax(1)[:, None], 4, 1))


@corrects("ops.slicewise")
def test_slicewise_can_return_a_scalar():
    with Model() as m:
        total = mtf.slicewise(tf.reduce_sum, [m.tensor([1.0, 2, 4], "c")], output_shape=[])
        assert m.run(total).tolist() == 7


@corrects("ops.cwise")
def test_cwise_matches_its_inputs_by_name():
    first, second = normal(6, 6), normal(6, 6, seed=1)
    with Model() as m:
        y = mtf.cwise(tf.subtract, [m.tensor(first, "a b"), m.tensor(second, "b a")])
        assert_array_equal(m.run(y, *SPLIT), first - second.T)


def test_pooling_gives_no_gradient_to_rows_that_no_window_covers():
    images = tf.constant(normal(2, 5, 7, 3))
    with tf.GradientTape() as tape:
        tape.watch(images)
        pooled = tf.nn.max_pool2d(images, 2, 2, "VALID")
    with Model() as m:
        x = m.tensor(images.numpy(), "a h w b")
        dx = m.run(gradient(mtf.layers.max_pool2d(x), x), *SPLIT)
    assert_array_equal(dx, tape.gradient(pooled, images))


def test_pooling_a_flat_region_has_the_gradient_of_its_level():
    images, weights = np.maximum(normal(2, 4, 6, 3), 0.5), normal(2, 2, 3, 3, seed=1)
    windows = images.reshape(2, 2, 2, 3, 2, 3)
    wins = windows == windows.max((2, 4), keepdims=True)
    counts = wins.sum((2, 4), keepdims=True)
    assert set(counts.ravel()) == {1, 4}
    with Model() as m:
        x = m.tensor(images, "a h w b")
        pooled = mtf.layers.max_pool2d(x)
        scaled = pooled * mtf.import_tf_tensor(m.mesh, tf.constant(weights), pooled.shape)
        dx = m.run(gradient(scaled, x), *SPLIT)
    expected = wins / counts * weights[:, :, None, :, None]
    assert_allclose(dx, expected.reshape(images.shape), rtol=1e-6)


def convolution(images, kernel, stride, padding, transposed):
    strides = [stride] * (images.ndim - 2)
    if not transposed:
        return tf.nn.convolution(images, kernel, padding, strides).numpy()
    growth = max(kernel.shape[0] - stride, 0) if padding == "VALID" else 0
    shape = [len(images), *(n * stride + growth for n in images.shape[1:-1]), kernel.shape[-2]]
    return tf.nn.conv_transpose(images, kernel, shape, strides, padding).numpy()


@corrects(*(f"ops.Conv{r}d{t}Operation.__init__" for r in (2, 3) for t in ("", "Transpose")))
def test_strided_convolutions_have_the_sizes_of_tensorflows():
    fetches, expected = [], []
    for rank, transposed, padding in itertools.product((2, 3), (False, True), ("SAME", "VALID")):
        images = normal(2, *(5, 7, 4)[:rank], 3)
        kernel = normal(*[3] * rank, *((2, 3) if transposed else (3, 2)))
        expected.append(convolution(images, kernel, 2, padding, transposed))
        fetches.append((rank, transposed, padding, images, kernel))
    with Model() as m:
        for i, (rank, transposed, padding, images, kernel) in enumerate(fetches):
            fetches[i] = getattr(mtf.layers, f"conv{rank}d{'_transpose' * transposed}")(
                m.tensor(images, f"a {'h w' if rank == 2 else 'd h w'} c"),
                mtf.Dimension("b", 2),
                *([3] * rank, [2] * rank, padding, tf.constant_initializer(kernel)),
            )
        assert [y.shape.to_integer_list for y in fetches] == [list(y.shape) for y in expected]
        for found, want in zip(m.run(fetches, *SPLIT), expected):
            assert_allclose(found, want, atol=1e-4)


@corrects(*(f"layers.conv{r}d{t}_with_blocks" for r in (2, 3) for t in ("", "_transpose")))
def test_convolution_over_blocks_equals_that_of_the_joined_image():
    cases = []
    for rank, transposed, window, stride in [
        *[(2, False, 3, 2), (2, False, 3, 1), (2, False, 4, 2), (3, False, 3, 2)],
        *[(2, True, 4, 2), (2, True, 2, 2), (2, True, 3, 2), (3, True, 4, 2)],
    ]:
        images = normal(1, 12, *(5, 3)[: rank - 1], 2)
        kernel = normal(*[window] * rank, 2, 2)
        cases.append((rank, transposed, images, kernel, stride))
    with Model() as m:
        fetches = []
        for rank, transposed, images, kernel, stride in cases:
            names = f"n b {'h w' if rank == 2 else 'd h w'} c"
            x = m.tensor(images.reshape(1, 3, 4, *images.shape[2:]), names)
            layer = getattr(mtf.layers, f"conv{rank}d{'_transpose' * transposed}_with_blocks")
            arguments = (kernel.shape[:rank], [stride] * rank, "SAME", dim(x, "b"), None)
            fetches.append(
                layer(x, mtf.Dimension("a", 2), *arguments, tf.constant_initializer(kernel))
            )
        results = m.run(fetches, *SPLIT)
    for found, (_, transposed, images, kernel, stride) in zip(results, cases):
        joined = found.reshape(1, -1, *found.shape[3:])
        assert_allclose(joined, convolution(images, kernel, stride, "SAME", transposed), atol=1e-4)


@corrects("layers.batch_norm")
def test_batch_norm_starts_neutral_and_tracks_the_batch():
    values = normal(5, 4) + 3
    with Model() as m:
        x = m.tensor(values, "a b")
        before, _ = mtf.layers.batch_norm(x, False, 0.9, name="norm")
        y, updates = mtf.layers.batch_norm(x, True, 0.9, name="norm")
        [(before, y)], stored = m.train(updates, 1, [before, y], *SPLIT)
    assert_allclose(before, values, rtol=1e-6)
    assert_allclose(y, (values - values.mean(0)) / values.std(0), atol=1e-5)
    assert_allclose(stored["norm/bn_moving_mean"], 0.1 * values.mean(0), rtol=1e-5)
    assert_allclose(stored["norm/bn_moving_variance"], 0.9 + 0.1 * values.var(0), rtol=1e-5)


def test_batch_norm_has_first_and_second_derivatives():
    arrays = [normal(5, 3, 4) + 3, normal(4), normal(4, seed=1)]
    with Model() as m:
        x = m.tensor(arrays[0], "a c b")
        names = "norm/batch_norm_scale", "norm/batch_norm_bias"
        inputs = [x, *(m.variable(name, array, "b") for name, array in zip(names, arrays[1:]))]
        y, _ = mtf.layers.batch_norm(x, True, 0.9, 1e-3, name="norm")
        first = mtf.gradients([mtf.reduce_sum(y * y * y)], inputs)
        found = m.run(
            [first, mtf.gradients([mtf.reduce_sum(mtf.square(first[0]))], inputs)], *SPLIT
        )
    x, scale, bias = inputs = list(map(tf.constant, arrays))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        centred = x - tf.reduce_mean(x, [0, 1])
        y = centred * tf.math.rsqrt(tf.reduce_mean(centred**2, [0, 1]) + 1e-3) * scale + bias
        first = tape.gradient(y**3, inputs)
        squares = tf.square(first[0])
    for ours, plain in zip(tf.nest.flatten(found), [*first, *tape.gradient(squares, inputs)]):
        assert_allclose(ours, plain, rtol=1e-4, atol=1e-4)


@corrects("optimize.MomentumOptimizer.apply_grad")
def test_momentum_applies_the_new_velocity():
    weights, velocity = normal(3, 4).astype(np.float64), 0
    with Model() as m:
        loss = mtf.reduce_sum(mtf.square(m.variable("w", weights, "a b")))
        _, stored = m.train(
            m.minimize(loss, mtf.optimize.MomentumOptimizer(0.1, 0.9)), 4, [], *SPLIT
        )
    for _ in range(4):
        velocity = 0.9 * velocity + 0.1 * 2 * weights
        weights = weights - velocity
    assert_allclose(stored["w"], weights, atol=1e-6)
    assert_allclose(stored["w_momentum_v"], velocity, atol=1e-6)


@corrects("ops.while_loop")
def test_loop_values_beyond_num_loop_vars_are_carried_without_variables():
    with Model() as m:
        start = [m.tensor(0, ""), m.tensor([0.0, 0, 0], "a"), m.tensor([1.0, 2, 3], "a")]
        ends = mtf.while_loop(
            lambda i, *_: mtf.less(i, 3),
            lambda i, s, x: [i + 1, s + x, x * 2],
            start,
            num_loop_vars=2,
        )
        assert not m.graph.all_variables
        assert [x.tolist() for x in m.run(ends, *SPLIT)] == [3, [7, 14, 21]]


@corrects("ops._recompute_grad_grad")
def test_recomputation_keeps_an_infinite_gradient_to_its_own_entry():
    with Model() as m:
        x = m.tensor([1.0, 2.0], "a")
        y = mtf.recompute_grad(lambda x: x * x, [x])
        (dx,) = mtf.gradients([y], [x], [m.tensor([INF, 1.0], "a")])
        assert_array_equal(m.run(dx), [INF, 4])
