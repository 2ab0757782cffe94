import importlib
import itertools

import numpy as np
import pytest
import tensorflow as tf

from meshipu import ipu
from tests.ipu.running import configure

layers = ipu.keras.layers
RNG = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


@pytest.mark.parametrize(
    ("path", "name", "ours"),
    [
        ("ipu_tensorflow_addons.keras.layers", "Embedding", layers),
        ("ipu_tensorflow_addons.keras.optimizers", "LAMBIpuOptimizer", ipu.keras.optimizers),
        ("ipu_tensorflow_addons.v1.layers", "PopnnLSTM", ipu.rnn_ops),
        ("ipu_tensorflow_addons.v1.layers.rnn_ops", "PopnnGRU", ipu.rnn_ops),
        ("ipu_tensorflow_addons.layers", "PopnnGRU", ipu.rnn_ops),
        ("ipu_tensorflow_addons", "keras", ipu),
        ("tensorflow.python.ipu.keras.losses", "CTCLoss", layers),
        ("tensorflow.python.ipu.keras.optimizers", "IpuOptimizer", ipu.keras.optimizers),
        ("tensorflow.python.ipu.ipu_strategy", "IPUStrategyV1", ipu.ipu_strategy),
    ],
)
def test_each_import_path_leads_to_the_same_class(path, name, ours):
    assert getattr(importlib.import_module(path), name) is getattr(ours, name)


@pytest.mark.parametrize(
    ("make", "axis", "group_of"),
    [
        (lambda: layers.GroupNorm(2), 3, lambda c: c % 2),
        (lambda: layers.GroupNorm(3, 1, strided_channel_grouping=False), 1, lambda c: c // 2),
        (lambda: layers.InstanceNorm(1), 1, lambda c: c),
    ],
)
def test_norms_take_each_sample_and_group_alone(make, axis, group_of):
    x, gamma, beta = normal(2, 3, 5, 6), normal(6), normal(6)
    wanted, groups = np.empty_like(x), group_of(np.arange(6))
    for sample, group in itertools.product(range(2), groups):
        part = x[sample][..., groups == group]
        wanted[sample][..., groups == group] = (part - part.mean()) / np.sqrt(part.var() + 1e-3)
    layer = make()
    layer = type(layer).from_config(layer.get_config())
    np.testing.assert_allclose(
        np.moveaxis(layer(np.moveaxis(x, 3, axis)), axis, 3), wanted, 0, 1e-5
    )
    layer.set_weights([gamma, beta])
    result = np.moveaxis(layer(np.moveaxis(x, 3, axis)), axis, 3)
    np.testing.assert_allclose(result, wanted * gamma + beta, atol=1e-5)


@pytest.mark.parametrize(("blank", "from_logits"), [(0, False), (2, True)])
def test_ctc_loss_sums_over_all_alignments(blank, from_logits):
    logits, lengths, labels = normal(4, 2, 3), [4, 3], [[1, 1], [2 - blank, 0]]
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    losses = []
    for row, label in enumerate([labels[0], labels[1][:1]]):
        paths = itertools.product(range(3), repeat=lengths[row])
        fitting = [p for p in paths if [c for c, _ in itertools.groupby(p) if c != blank] == label]
        losses.append(-np.log(sum(chances[range(len(p)), row, p].prod() for p in fitting)))
    layer = layers.CTCLoss.from_config(layers.CTCLoss(blank, from_logits).get_config())
    result = layer(np.int32(labels), logits if from_logits else np.log(chances), [2, 1], lengths)
    np.testing.assert_allclose(result, [np.mean(losses)], rtol=1e-5, strict=False)
    assert result.shape == [1]


def network():
    return tf.keras.Sequential(
        [
            tf.keras.Input([5], dtype=tf.int32),
            layers.Embedding(8, 6, serialization_factor=2),
            layers.RecomputationCheckpoint(),
            layers.GRU(4, return_sequences=True),
            layers.GroupNorm(1, epsilon=0.01),
            layers.LayerNorm(),
            layers.AssumeEqualAcrossReplicas(inplace=True),
            layers.SerialDense(3, 2, "kernel_rows", "tanh"),
        ]
    )


def test_replicas_differentiate_the_layers_as_keras_does_its_own(strategy):
    configure(2)
    ids, stock = np.int32(RNG.integers(8, size=[2, 3, 5])), tf.keras.layers
    ours = network()
    plain = tf.keras.Sequential(
        [
            tf.keras.Input([5], dtype=tf.int32),
            stock.Embedding(8, 6),
            stock.GRU(4, return_sequences=True),
            stock.GroupNormalization(1, epsilon=0.01),
            stock.LayerNormalization(),
            stock.Dense(3, "tanh"),
        ]
    )
    plain.set_weights(ours.get_weights())

    def gradients(model, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    @tf.function(jit_compile=True)
    def summed(iterator):
        own = gradients(ours, next(iterator))
        assert isinstance(own[0], tf.Tensor)
        return tf.distribute.get_replica_context().all_reduce("sum", own)

    results = strategy.run(summed, [iter(tf.data.Dataset.from_tensor_slices(ids))])
    for result, wanted in zip(results, gradients(plain, np.concatenate(ids)), strict=True):
        np.testing.assert_allclose(result, tf.convert_to_tensor(wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["m.h5", *(pytest.param(x, marks=pytest.mark.full) for x in ("m.keras", "m"))]
)
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_saved_model_loads_with_our_layers(tmp_path, name):
    model, ids = network(), RNG.integers(8, size=[3, 5])
    model.save(str(tmp_path / name))
    loaded = tf.keras.models.load_model(str(tmp_path / name), compile=False)
    assert list(map(type, loaded.layers)) == list(map(type, model.layers))
    assert loaded.layers[0].serialization_factor == loaded.layers[-1].serialization_factor == 2
    np.testing.assert_allclose(loaded(ids), model(ids), atol=1e-6)


def test_a_stateful_layer_carries_on_in_the_next_run(strategy):
    x, ours, plain = normal(2, 6, 3), layers.LSTM(4, stateful=True), tf.keras.layers.LSTM(4)
    step = tf.function(ours)
    *_, last = (strategy.run(step, [part]) for part in np.split(x, 2, 1))
    plain.build(x.shape)
    plain.set_weights(ours.get_weights())
    np.testing.assert_allclose(last, plain(x), atol=1e-6)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: layers.GroupNorm(4)(normal(1, 6)), ValueError, "6 channels is not commensurate"),
        (lambda: layers.GroupNorm(0), ValueError, "groups is 0"),
        (lambda: layers.InstanceNorm(2)(normal(1, 2, 3, 4)), ValueError, "axis 1 or the last"),
        (lambda: layers.Embedding(7, 2, serialization_factor=2), ValueError, "must divide"),
        (lambda: layers.SerialDense(2, 2, "rows"), ValueError, "one of input_columns"),
        (lambda: layers.CTCLoss()([[1]], normal(2, 3), [1], [2]), ValueError, "time, batch"),
        (lambda: layers.CTCInferenceLayer(), NotImplementedError, "no CTCInferenceLayer"),
        (lambda: layers.EffectiveTransformer(8), NotImplementedError, "no EffectiveTransformer"),
    ],
)
def test_mistakes_are_named(use, error, message):
    with pytest.raises(error, match=message):
        use()
