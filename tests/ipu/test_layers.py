"""The layers' mathematics, in plain graphs. test_patterns.py runs them in compiled programs."""

import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu import normalization_ops as norms
from meshipu.ipu.embedding_ops import embedding_lookup
from meshipu.ipu.rnn_ops import PopnnGRU, PopnnLSTM
from tests.ipu.training import normal


@pytest.fixture
def run():
    with tf.Session() as session:

        def initialize_and_run(fetches, feeds=None):
            session.run(tf.global_variables_initializer())
            return session.run(fetches, feeds)

        yield initialize_and_run


def fixed(shape, dtype=None, partition_info=None):
    return normal(*shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def shapes():
    return {variable.op.name: variable.shape.as_list() for variable in tf.trainable_variables()}


@pytest.mark.parametrize("given", [False, True])
def test_lstm(run, given):
    x, kernel, biases = normal(5, 2, 3), normal(7, 16), normal(4, 4)
    c, h = normal(2, 2, 4) * given
    layer = PopnnLSTM(4, np.float32, weights_initializer=fixed, bias_initializer=fixed)
    inputs = tf.placeholder(tf.float32, [None, None, 3])
    start = tf.nn.rnn_cell.LSTMStateTuple(c, h) if given else None
    outputs, state = run(layer(inputs, initial_state=start), {inputs: x})
    for time in range(5):
        i, f, g, o = np.split(np.hstack([x[time], h]) @ kernel + biases.ravel(), 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        np.testing.assert_allclose(outputs[time], h, atol=1e-5)
    np.testing.assert_allclose([state.c, state.h], [c, h], atol=1e-5)
    assert shapes() == {"popnn_lstm/kernel": [7, 16], "popnn_lstm/biases": [4, 4]}


@pytest.mark.parametrize("reset_after", [False, True])
def test_gru(run, reset_after):
    x, h, kernel = normal(5, 2, 3), normal(2, 4), normal(7, 12)
    biases = normal(3, 2, 4) if reset_after else np.stack([normal(3, 4), np.zeros([3, 4])], 1)
    layer = PopnnGRU(4, weights_initializer=fixed, bias_initializer=fixed, reset_after=reset_after)
    outputs, state = run(layer(tf.constant(x), tf.constant(h)))
    w, u = np.split(kernel[:3], 3, axis=1), np.split(kernel[3:], 3, axis=1)
    for time in range(5):
        z, r = (sigmoid(x[time] @ w[n] + h @ u[n] + biases[n].sum(0)) for n in (0, 1))
        kept = r * (h @ u[2] + biases[2, 1]) if reset_after else (r * h) @ u[2]
        h = z * h + (1 - z) * np.tanh(x[time] @ w[2] + biases[2, 0] + kept)
        np.testing.assert_allclose(outputs[time], h, atol=1e-5)
    np.testing.assert_allclose(state, h, atol=1e-5)
    assert shapes()["popnn_gru/biases"] == ([3, 2, 4] if reset_after else [3, 4])


@pytest.mark.parametrize("kind", [PopnnLSTM, PopnnGRU])
def test_a_recurrent_layer_may_be_called_a_step_at_a_time(run, kind):
    layer, x = kind(4, seed=0), tf.constant(normal(2, 5, 3))
    whole, (first, state) = layer(x)[0], layer(x[:1])
    np.testing.assert_allclose(
        *run([whole, tf.concat([first, layer(x[1:], state)[0]], 0)]), 0, 1e-6
    )


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("norm", "options", "scope", "group_of"),
    [
        (norms.group_norm, {}, "GroupNorm", [0, 1, 0, 1, 0, 1]),
        (norms.group_norm, {"strided_channel_grouping": False}, "GroupNorm", [0, 0, 0, 1, 1, 1]),
        (norms.layer_norm, {}, "LayerNorm", [0] * 6),
        (norms.instance_norm, {}, "InstanceNorm", range(6)),
    ],
)
def test_norms(run, axis, norm, options, scope, group_of):
    x, (beta, gamma) = normal(2, 3, 5, 6), normal(2, 6)
    expected = np.empty_like(x)
    for group in set(group_of):
        members = np.array(group_of) == group
        part, axes = x[..., members], {"axis": (1, 2, 3), "keepdims": True}
        expected[..., members] = (part - part.mean(**axes)) / np.sqrt(part.var(**axes) + 1.53e-5)
    starts = {"beta": tf.constant_initializer(beta), "gamma": tf.constant_initializer(gamma)}
    x = np.moveaxis(x, -1, axis)
    y = norm(x, channels_axis=axis, param_initializers=starts, **options)
    norm(x, channels_axis=axis, center=False, variables_collections={"gamma": ["own"]}, **options)
    assert y.shape == x.shape
    np.testing.assert_allclose(np.moveaxis(run(y), axis, -1), expected * gamma + beta, atol=1e-5)
    assert list(shapes()) == [f"{scope}/beta", f"{scope}/gamma", f"{scope}_1/gamma"]
    assert tf.get_collection("own") == tf.trainable_variables()[2:]


def test_a_norm_in_half_precision_does_not_overflow(run):
    y = norms.layer_norm(np.float16([[-1000, 1000]]))
    assert run(y).tolist() == [[-1, 1]]


def test_an_embedding_has_a_dense_gradient(run):
    table = tf.get_variable("table", [4, 3], initializer=fixed)
    rows = embedding_lookup(table, [[3, 1], [3, 3]], serialization_factor=2)
    (gradient,) = tf.gradients(rows, table)
    assert isinstance(gradient, tf.Tensor)
    np.testing.assert_equal(run(rows), normal(4, 3)[[[3, 1], [3, 3]]])
    assert run(gradient).tolist() == [[count] * 3 for count in (0, 1, 0, 3)]


def test_gelu_takes_the_tanh_form_by_default(run):
    x = np.linspace(-3, 3, 13)
    tanh = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    exact = [value / 2 * (1 + math.erf(value / math.sqrt(2))) for value in x]
    both = run([ipu.nn_ops.gelu(x), ipu.nn_ops.gelu(x, approximate=False)])
    np.testing.assert_allclose(both, [tanh, exact], atol=1e-7)


def test_an_outlined_function_is_the_function():
    assert ipu.outlined_function(abs)(-2) == ipu.outlined_function(name="f")(abs)(-2) == 2


@pytest.mark.parametrize(("name", "options"), [("LSTM", {}), ("GRU", {"reset_after": True})])
@pytest.mark.parametrize("time_major", [False, True])
def test_keras_recurrent_layers_drop_one_mask_for_all_times(run, name, options, time_major):
    shared = {"return_sequences": True, "time_major": time_major}
    ours = getattr(ipu.keras.layers, name)(4, dropout=0.5, dropout_seed=[3, 4], **shared)
    ours = type(ours).from_config(ours.get_config())
    x = tf.constant(normal(5, 6, 3))
    trained, inferred = ours(x, training=True), ours(x, training=False)
    stock = getattr(tf.keras.layers, name)(4, recurrent_activation="sigmoid", **shared, **options)
    mask = ipu.rand_ops.dropout(tf.ones([1, 6, 3] if time_major else [5, 1, 3]), seed=[3, 4])
    expected = [stock(x * mask), stock(x)]
    run([])
    stock.set_weights(ours.get_weights())
    actual, expected = tf.get_default_session().run([[trained, inferred], expected])
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert not np.allclose(*actual)


def test_a_cloned_keras_model_keeps_our_layers(run):
    ours = ipu.keras.layers
    parts = [ours.LSTM(2, seed=1, return_sequences=True), ours.GRU(2), ours.Dropout(0.5)]
    model = tf.keras.Sequential([tf.keras.Input([3, 4]), *parts])
    clone = tf.keras.models.model_from_json(model.to_json())
    assert list(map(type, clone.layers)) == list(map(type, parts))
    np.testing.assert_equal(*run([model.weights[:2], clone.weights[:2]]))


def test_keras_dropout_acts_only_in_training(run):
    layer = ipu.keras.layers.Dropout(0.75, noise_shape=[1, 50])
    model = tf.keras.Sequential([tf.keras.Input([50]), type(layer).from_config(layer.get_config())])
    training = tf.placeholder(tf.bool, [])
    y = model(tf.ones([3, 50]), training=training)
    assert (run(y, {training: False}) == 1).all()
    dropped = run(y, {training: True})
    assert set(dropped.flat) == {0, 4}
    assert (dropped == dropped[0]).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: PopnnLSTM(2, tf.int32), "Only support float16, float32"),
        (lambda x: PopnnGRU(2)(x[0]), "Expecting input_shape with 3 dims"),
        (lambda x: PopnnLSTM(2)(x, (x[0], x[0])), "Invalid initial_state type"),
        (lambda x: PopnnGRU(2)(x, x[0]), r"initial state must have the shape \[3, 2\]"),
        (lambda x: norms.group_norm(x, 5), "Invalid groups"),
        (lambda x: norms.group_norm(x, 3), "is not commensurate with"),
        (lambda x: norms.instance_norm(x, 0), "Unsupported data format"),
        (lambda x: norms.layer_norm(x, param_initializers={"bias": 0}), "takes 'beta'"),
        (lambda x: embedding_lookup(x, 0, serialization_factor=0), "has to be at least 1"),
        (lambda x: embedding_lookup(x, 0, serialization_factor=3), "must divide the size"),
        (lambda x: ipu.rand_ops.dropout(x, 1), r"must be in the range \[0, 1\)"),
        (lambda x: ipu.rand_ops.dropout(x, [1, 2]), r"must be in the range \[0, 1\)"),
        (lambda x: ipu.keras.layers.LSTM(2, dropout=-1), r"must be in the range \[0, 1\)"),
        (lambda x: ipu.rand_ops.dropout(x, noise_shape=[1]), "must equal the rank of x"),
        (lambda x: ipu.rand_ops.dropout(x, noise_shape=[1, 3, 2]), "Dimension mismatch"),
        (lambda x: ipu.rand_ops.dropout(x, seed=7), r"Expected the seed to have a shape \[2\]"),
    ],
)
def test_mistakes(run, build, message):
    with pytest.raises(ValueError, match=message):
        build(tf.zeros([2, 3, 4]))
