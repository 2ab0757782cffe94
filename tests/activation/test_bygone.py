"""What programs for TensorFlow 1.15 import and rely on, under TensorFlow 1's names."""

import functools
import importlib
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.errors import UserError

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def session():
    with meshipu.activate(tf1=True), tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        yield session


def imported(statement):
    """The one name that a program's statement binds."""
    names = {"__name__": "__main__"}
    exec(statement, names)
    (value,) = (x for name, x in names.items() if not name.startswith("__"))
    return value


@pytest.fixture
def contrib():
    return imported("import tensorflow").contrib


def test_private_modules_read_update_and_freeze_a_variable(session, tmp_path):
    training_ops = imported("from tensorflow.python.training import training_ops")
    graph_util = imported("from tensorflow.python.framework import graph_util")
    start, gradient = RNG.normal(size=[2, 3])
    w = tf.Variable(start, name="w", use_resource=True)
    tf.identity(w, "out")
    session.run(w.initializer)
    session.run(training_ops.resource_apply_gradient_descent(w.handle, np.float64(2), gradient))
    path = tf.train.Saver().save(session, str(tmp_path / "model"))
    for reader in (
        imported("from tensorflow import pywrap_tensorflow"),
        imported("from tensorflow.python import pywrap_tensorflow"),
        imported("import tensorflow").pywrap_tensorflow,
    ):
        np.testing.assert_allclose(
            reader.NewCheckpointReader(path).get_tensor("w"), start - 2 * gradient
        )
    frozen = graph_util.convert_variables_to_constants(session, session.graph_def, ["out"])
    (out,) = tf.import_graph_def(frozen, return_elements=["out:0"])
    np.testing.assert_allclose(tf.Session().run(out), start - 2 * gradient)


def test_the_strategy_context_follows_the_scope():
    context = imported("from tensorflow.python.distribute import distribution_strategy_context")
    assert not context.has_strategy()
    with (strategy := tf.distribute.OneDeviceStrategy("cpu:0")).scope():
        assert context.get_strategy() is strategy


def test_private_keras_is_keras_2_with_its_private_modules():
    keras = imported("from tensorflow.python import keras")
    assert keras.utils.get_file is tf.keras.utils.get_file
    assert keras.utils.to_categorical([1], 2).tolist() == [[0, 1]]
    assert keras.utils.np_utils.to_categorical is tf.keras.utils.to_categorical
    mnist = imported("from tensorflow.python.keras.datasets import mnist")
    assert mnist.load_data is tf.keras.datasets.mnist.load_data
    normalization = imported("from tensorflow.python.layers import normalization")
    assert normalization.BatchNormalization is tf.layers.BatchNormalization
    assert not hasattr(keras, "absent")


def test_numpy_has_its_old_names():
    assert np.NINF < np.product([2, 3]) == 6 < np.Inf and np.isnan(np.NaN)
    assert np.zeros(1, np.float).dtype == np.float64 and np.asscalar(np.ones([1], np.int)) == 1


def test_a_dimension_may_be_a_float_only_if_it_is_whole(session):
    w = tf.get_variable("w", [6 / 2, np.float32(4)])
    session.run(w.initializer)
    assert session.run(w).shape == (3, 4)
    for size in (2.5, float("nan"), float("inf")):
        with pytest.raises(TypeError, match="must be integer"):
            tf.TensorShape([size])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_takes_half_parameters(session, training):
    x, response = RNG.normal(size=[2, 4, 3, 2, 5]).astype(np.float16)
    scale, offset, mean, variance = RNG.uniform(0.5, 2, [4, 5]).astype(np.float16)
    moving, gamma = () if training else (mean, variance), tf.constant(scale)
    y, *statistics = tf.nn.fused_batch_norm(x, gamma, offset, *moving, is_training=training)
    y, statistics, (gradient,) = session.run([y, statistics, tf.gradients(y, gamma, response)])
    assert {z.dtype.name for z in (y, *statistics, gradient)} == {"float16"}
    x = x.astype(np.float64)
    if training:
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        np.testing.assert_allclose(statistics, [mean, x.var((0, 1, 2), ddof=1)], atol=2e-3)
    normal = (x - mean) / np.sqrt(variance + 1e-3)
    np.testing.assert_allclose(y, normal * scale + offset, atol=1e-2)
    np.testing.assert_allclose(gradient, (normal * response).sum((0, 1, 2)), atol=2e-2)


@pytest.mark.parametrize("attach", ["options first", "options last", "transformation"])
def test_an_aggregator_counts_every_element_and_its_bytes(session, attach):
    stats, options = tf.data.experimental, tf.data.Options()
    aggregator = options.experimental_stats.aggregator = stats.StatsAggregator()
    data = tf.data.Dataset.range(12)
    data = (data.with_options(options) if attach == "options first" else data).batch(3)
    data = data.apply(stats.latency_stats("time")).apply(stats.bytes_produced_stats("size"))
    if attach == "options last":
        data = data.with_options(options)
    elif attach == "transformation":
        data = data.apply(stats.set_stats_aggregator(aggregator))
    iterator = data.make_initializable_iterator()
    batch = iterator.get_next()
    session.run(iterator.initializer)
    assert np.ravel([session.run(batch) for _ in range(4)]).tolist() == list(range(12))
    summary = tf.Summary.FromString(session.run(aggregator.get_summary()))
    histograms = {x.tag: x.histo for x in summary.value}
    assert (histograms["time"].num, histograms["size"].num, histograms["size"].sum) == (4, 4, 96)
    assert tf.data.Options().experimental_stats.aggregator is None


@pytest.mark.parametrize(
    ("name", "options", "bound", "variance"),
    [
        ("xavier_initializer", {}, (6 / 300) ** 0.5, 2 / 300),
        ("xavier_initializer_conv2d", {"uniform": False}, 2 * (2.6 / 300) ** 0.5, 2 / 300),
        ("variance_scaling_initializer", {}, 2 * (2.6 / 200) ** 0.5, 2 / 200),
        ("variance_scaling_initializer", {"mode": "FAN_OUT", "uniform": True}, 0.06**0.5, 0.02),
    ],
)
def test_initializers_have_their_spread(session, contrib, name, options, bound, variance):
    w = session.run(getattr(contrib.layers, name)(**options)([2, 2, 50, 25]))
    assert 0.995 * bound < np.abs(w).max() <= 1.00001 * bound
    assert w.var() == pytest.approx(variance, rel=0.06)


def test_regularizers_halve_the_squares_and_skip_a_zero_scale(session, contrib):
    layers, (a, b) = contrib.layers, RNG.normal(size=[2, 3, 5])
    both = layers.l1_l2_regularizer(0.3, 0.7)
    total = layers.apply_regularization(both, [tf.constant(a), tf.constant(b)])
    expected = sum(0.3 * np.abs(x).sum() + 0.35 * (x**2).sum() for x in (a, b))
    assert session.run(total) == pytest.approx(expected, rel=1e-12)
    tf.get_variable("w", [2], regularizer=layers.l2_regularizer(0.0))
    assert tf.losses.get_regularization_losses() == [total]
    with pytest.raises(UserError, match="negative"):
        layers.l1_regularizer(-1.0)


@pytest.mark.parametrize("begin", [1, -1])
def test_layer_norm_spans_the_last_axes(session, contrib, begin):
    x, gamma = RNG.normal(size=[2, 3, 5]), RNG.normal(size=5)
    y = contrib.layers.flatten(contrib.layers.layer_norm(x, begin_norm_axis=begin))
    variables = {v.op.name: v for v in tf.global_variables()}
    session.run(
        [variables["LayerNorm/beta"].initializer, variables["LayerNorm/gamma"].assign(gamma)]
    )
    over = functools.partial(np.mean, axis=(1, 2) if begin == 1 else 2, keepdims=True)
    expected = (x - over(x)) / np.sqrt(over((x - over(x)) ** 2)) * gamma
    np.testing.assert_allclose(session.run(y), expected.reshape(2, 15), rtol=1e-9)


def test_contrib_leads_to_where_names_went(contrib):
    assert imported("from tensorflow.contrib.rnn import LSTMCell") is tf.nn.rnn_cell.LSTMCell
    assert imported("from tensorflow.contrib import data").AUTOTUNE == tf.data.AUTOTUNE
    assert contrib.framework.nest.flatten({"a": [1, 2]}) == [1, 2]
    with pytest.raises(ImportError, match=r"no tensorflow.contrib.layers.conv2d\. .*v1.layers"):
        imported("from tensorflow.contrib.layers import flatten, conv2d")


def test_xla_compile_makes_an_ipu_program_only_on_an_ipu(session):
    xla = imported("from tensorflow.contrib.compiler import xla")
    x = RNG.normal(size=3).astype(np.float32)
    with tf.device("/device:IPU:0"):
        on_ipu = xla.compile(
            lambda y: y * y + tf.to_float(meshipu.ipu.replication_ops.replication_index()), [x]
        )
    on_host = xla.compile(tf.square, [x])
    np.testing.assert_allclose(session.run(on_ipu + on_host), [x * x] * 2, rtol=1e-6)


@pytest.mark.parametrize("has_code", [True, False])
def test_an_installed_horovod_is_not_shadowed_but_a_mere_folder_is(tmp_path, monkeypatch, has_code):
    (tmp_path / "horovod").mkdir()
    if has_code:
        (tmp_path / "horovod/__init__.py").touch()
        (tmp_path / "horovod/tensorflow.py").write_text("size = lambda: 8")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert importlib.import_module("horovod.tensorflow").size() == (8 if has_code else 1)
    finally:
        del sys.modules["horovod"], sys.modules["horovod.tensorflow"]
