"""The smaller ops, against NumPy."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.errors import UserError
from meshipu.ipu.sdk import gen_poputil_ops, pva
from tests.ipu.running import compiled, configure, infeed_of, started

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def run(function, *inputs):
    return tf.Session().run(compiled(function, *inputs))


def looped(body, *arrays, replicas=1):
    """What `body` returns for each row of the arrays, through an outfeed."""
    configure(replicas)
    infeed, outfeed = infeed_of(*arrays), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    count = len(arrays[0]) // replicas
    loop = compiled(
        lambda: ipu.loops.repeat(count, lambda *x: outfeed.enqueue(body(*x)), [], infeed)
    )
    session = started(infeed)
    session.run(loop)
    return session.run(outfeed.dequeue())


def test_activations():
    x, nn = 3 * normal(3, 5), ipu.nn_ops
    together = nn.multi_conv(options={"perConvReservedTiles": "50"})(nn.swish)
    results = run(lambda x: [together(x), nn.hard_sigmoid(x), nn.softmax(x)], x)
    expected = (
        x / (1 + np.exp(-x)),
        np.clip(x / 5 + 0.5, 0, 1),
        np.exp(x) / np.exp(x).sum(1)[:, None],
    )
    np.testing.assert_allclose(results, expected, atol=1e-6)


@pytest.mark.parametrize("blank", [0, pytest.param(2, marks=pytest.mark.full)])
def test_the_ctc_loss_sums_over_every_alignment(blank):
    logits, times = normal(4, 2, 3), [4, 3]
    labels, lengths = np.int32([[1, 1], [2 - blank, 1]]), [2, 1]
    logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    expected = [
        -np.logaddexp.reduce(
            [
                logs[range(times[b]), b, path].sum()
                for path in itertools.product(range(3), repeat=times[b])
                if [k for k, _ in itertools.groupby(path) if k != blank]
                == labels[b, : lengths[b]].tolist()
            ]
        )
        for b in range(2)
    ]
    losses = run(
        lambda: [
            ipu.nn_ops.ctc_loss_v2(labels, logits, lengths, times, blank),
            ipu.nn_ops.ctc_loss_with_log_probs(labels, logs, lengths, times, blank),
        ]
    )
    np.testing.assert_allclose(losses, [expected] * 2, rtol=1e-5)


def test_a_serialized_product_and_a_segment_sum():
    a, b, ids = normal(2, 4, 3), normal(6, 4), [2, 0, 2, 2, 0, 3]
    product, sums = run(
        lambda: [
            ipu.math_ops.serialized_matmul(a, b, 2, "b_rows", transpose_a=True, transpose_b=True),
            ipu.math_ops.segment_sum(b, ids, 5),
        ]
    )
    np.testing.assert_allclose(product, np.einsum("bij,ki->bjk", a, b), atol=1e-5)
    np.testing.assert_allclose(sums, np.eye(5)[ids].T @ b, atol=1e-5)


@pytest.mark.parametrize(("given", "made"), [(np.uint8, np.float16), (np.float32, np.float32)])
def test_an_image_is_normalised_and_padded(given, made):
    image, offsets, scales = RNG.integers(0, 256, [2, 4, 5, 3]).astype(given), normal(3), normal(3)
    (result,) = run(lambda x: ipu.image_ops.normalise_image(x, offsets, scales, 1 / 255), image)
    assert result.dtype == made and not result[..., 3].any() and result.shape == (2, 4, 5, 4)
    expected = (image / 255 - offsets) * scales
    np.testing.assert_allclose(result[..., :3], expected, rtol=np.finfo(made).eps, atol=1e-6)


def test_histograms():
    x, levels, ops = np.append(normal(50), np.float32(0.5)), [-1, 0.5, 0.75], ipu.statistics_ops
    plain, magnitudes = (np.histogram(y, [-99, *levels, 99])[0] for y in (x, np.abs(x)))
    shares, bins = run(
        lambda x: [
            ops.histogram_normalize(
                ops.histogram_update(ops.histogram(x, levels), x, levels, True)
            ),
            ops.fixed_width_bins(x, 5),
        ],
        x,
    )
    np.testing.assert_allclose(shares, (plain + magnitudes) / 102, rtol=1e-6)
    np.testing.assert_allclose(bins, np.linspace(x.min(), x.max(), 4), atol=1e-6)


def test_a_fifo_delays_a_counter_counts_and_a_tensor_is_printed(capfd):
    def body(x):
        ops = ipu.internal_ops
        with tf.control_dependencies(
            [ops.print_tensor(tf.range(8) + ops.get_current_iteration_counter(), "seen")]
        ):
            return ops.fifo(ops.remap(x), 2)

    x = normal(5, 3)
    np.testing.assert_array_equal(looped(body, x), [0 * x[0], 0 * x[0], *x[:3]])
    assert [line for line in capfd.readouterr().err.splitlines() if "seen" in line] == [
        f"seen: [{' '.join(map(str, range(k, k + 8)))}]" for k in range(5)
    ]


def test_the_counter_of_a_pipeline_starts_again_in_each_round():
    configure(2)
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    counter = ipu.internal_ops.get_current_iteration_counter
    stages, session = [counter, lambda k: 10 * k + counter()], tf.Session()
    session.run(
        compiled(
            lambda: ipu.pipelining_ops.pipeline(stages, 3, repeat_count=2, outfeed_queue=outfeed)
        )
    )
    np.testing.assert_array_equal(session.run(outfeed.dequeue()), [[0, 11, 22] * 2])


@pytest.mark.parametrize("group", [2, pytest.param(4, marks=pytest.mark.full)])
def test_all_to_all_and_its_gradient(group):
    def body(x, response):
        y = ipu.all_to_all_op.all_to_all(x, 1, 0, group)
        return y, tf.gradients(y, x, response)[0]

    x, response = normal(4, 3, 8), normal(4, 3 * group, 8 // group)
    (y,), (gradient,) = looped(body, x, response, replicas=4)
    for r in range(4):
        members, k = range(r - r % group, r - r % group + group), r % group
        sent = [np.split(x[m], group, 1)[k] for m in members]
        returned = [np.split(response[m], group, 0)[k] for m in members]
        np.testing.assert_array_equal(y[r], np.concatenate(sent, 0))
        np.testing.assert_array_equal(gradient[r], np.concatenate(returned, 1))


def test_collectives_take_lists_and_replicas_are_counted():
    def body(a, b):
        return {
            "scattered": ipu.reduce_scatter_op.reduce_scatter([a, b], 2),
            "numbers": ipu.reduce_scatter_op.reduce_scatter([1.0, 2.0], 2),
            "gathered": ipu.all_to_all_op.all_gather([a, b], 2),
            "halved": gen_poputil_ops.ipu_replication_normalise(a),
        }

    a, b = normal(2, 4), normal(2, 5)
    results = tf.nest.map_structure(lambda x: x[0], looped(body, a, b, replicas=2))
    np.testing.assert_allclose(results["scattered"][0].ravel(), a.sum(0), rtol=1e-6)
    np.testing.assert_allclose(results["scattered"][1].ravel(), [*b.sum(0), 0], rtol=1e-6)
    np.testing.assert_array_equal(results["numbers"], [[2], [4]])
    np.testing.assert_equal(results["gathered"], [np.stack([a, a]), np.stack([b, b])])
    np.testing.assert_array_equal(results["halved"], a / 2)


@pytest.mark.parametrize("nesterov", [False, pytest.param(True, marks=pytest.mark.full)])
def test_momentum_rests_between_the_updates_of_the_raw_accumulator(nesterov):
    def body(gradient):
        w = tf.get_variable("w", initializer=start)
        total = gen_poputil_ops.ipu_stateful_gradient_accumulate(gradient, 3)
        mean = gen_poputil_ops.ipu_replication_normalise(
            ipu.cross_replica_ops.cross_replica_sum(total)
        )
        optimizer = tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=nesterov)
        with tf.control_dependencies([optimizer.apply_gradients([(mean, w)])]):
            return w.read_value()

    start, gradients = normal(5), normal(18, 5)
    w, velocity, expected = start, 0, []
    for gradient in gradients.reshape(3, 6, 5).sum(1) / 2:
        expected += [w, w]
        velocity = 0.9 * velocity + gradient
        w = w - 0.1 * (gradient + 0.9 * velocity if nesterov else velocity)
        expected.append(w)
    np.testing.assert_allclose(looped(body, gradients, replicas=2)[:, 1], expected, atol=1e-6)


def test_the_raw_accumulator_refuses_an_optimizer_that_would_run_on_zeros():
    def body(gradient):
        total = gen_poputil_ops.ipu_stateful_gradient_accumulate(gradient, 2)
        tf.train.AdamOptimizer().apply_gradients([(total, tf.get_variable("w", [3]))])
        return total

    with pytest.raises(UserError, match="only gradient descent and momentum"):
        looped(body, normal(2, 3))


@pytest.mark.parametrize(("axes", "warns"), [([-3, -2], False), ([1, 2, 3], False), ([1], True)])
def test_reduction_axes_leave_no_axis_out(axes, warns, caplog):
    x = normal(2, 3, 5, 4)
    y = ipu.normalization_ops.instance_norm(x, epsilon=0, reduction_axes=axes)
    expected = (x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True)
    np.testing.assert_allclose(started().run(y), expected, atol=1e-5)
    assert ("reduction_axes" in caplog.text) == warns


def test_ref_leaves_the_mask_of_dropout_as_it_is():
    x = normal(40)
    a, b = run(lambda x: [ipu.rand_ops.dropout(x, 0.5, seed=[1, 2], ref=r) for r in (0, 1)], x)
    np.testing.assert_array_equal([a, b], [np.where(a == 0, 0, 2 * x)] * 2)
    assert 5 < np.count_nonzero(a) < 35


def test_schedules_print_their_names_and_stay_numbers():
    schedule, mode = ipu.pipelining_ops.PipelineSchedule, ipu.pipelining_ops.RecomputationMode
    assert [str(schedule.Grouped), str(mode.Auto)] == [
        "PipelineSchedule.Grouped",
        "RecomputationMode.Auto",
    ]
    assert schedule.Sequential == 2


def test_an_expression_needs_no_poplar():
    x, y = normal(3, 4), normal(4)
    (z,) = run(lambda: ipu.custom_ops.codelet_expression_op(lambda a, b: a * a - abs(b), x, y))
    np.testing.assert_allclose(z, x * x - np.abs(y), atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [ipu.custom_ops.precompiled_user_op, ipu.custom_ops.cpu_user_operation, pva.openReport],
)
def test_what_needs_poplar_is_refused_by_name(function):
    with pytest.raises(NotImplementedError, match=f"{function.__name__} needs .*Poplar"):
        function([1.0], "library.so", outs={})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ipu.math_ops.serialized_matmul(x, x, 2, "rows"), "Invalid serialization_dim"),
        (lambda x: ipu.math_ops.serialized_matmul(x, x, 0, "b_rows"), "serialization_factor is 0"),
        (lambda x: ipu.all_to_all_op.all_to_all(x, 0, 1, 3), "into 3 equal parts"),
        (lambda x: ipu.all_to_all_op.all_to_all(x, 0, 2, 2), "must be axes of x"),
        (lambda x: ipu.image_ops.normalise_image(x, [0] * 3, [1] * 3), "takes 3 channels"),
        (lambda x: ipu.internal_ops.fifo(x, 1), "Call fifo in"),
        (lambda x: gen_poputil_ops.ipu_stateful_gradient_accumulate(x, 2), "not inside a training"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(tf.ones([4, 4]))
