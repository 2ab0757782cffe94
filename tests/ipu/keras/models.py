"""Small Keras models, and plain Keras as the oracle of their training."""

import contextlib

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

from meshipu import ipu
from meshipu.ipu.eager._copies import copies_of
from tests.ipu.running import configure

X = np.float32([[1], [2], [3], [4]])
_rng = np.random.default_rng(0)
FEATURES, TARGETS = (_rng.normal(size=(48, n)).astype(np.float32) for n in (5, 2))
WEIGHTS = _rng.uniform(size=48).astype(np.float32)


def on(ipus, recompute=False):
    configure(ipus, recompute)
    return ipu.ipu_strategy.IPUStrategy().scope()


def one_weight(ipus=1, steps=1, stages=None):
    """It starts at 1, and is to predict 0."""
    with on(ipus):
        own = [layers.Dense(1, use_bias=False, kernel_initializer="ones")]
        model = keras.Sequential(own + [layers.Activation("linear")] * bool(stages))
        model.compile(keras.optimizers.SGD(0.01), "mse", steps_per_execution=steps)
    if stages:
        model.set_pipeline_stage_assignment(stages)
    return model


def fit_four(model, **options):
    return model.fit(X, 0 * X, **{"batch_size": 1, "shuffle": False, "verbose": 0} | options)


def unstaged(_):
    return contextlib.nullcontext()


def sequential(stage=None):
    inner = keras.Sequential([layers.BatchNormalization(), layers.Dense(4, "tanh")])
    first = layers.Dense(7, kernel_regularizer="l2", input_shape=[5])
    model = keras.Sequential([first, inner, layers.Dense(2)])
    if stage is not unstaged:
        head, nested, tail = records = model.get_pipeline_stage_assignment()
        for record, k in zip([head, *nested.pipeline_stage_assignments, tail], [0, 0, 1, 1]):
            record.pipeline_stage = k
        model.set_pipeline_stage_assignment(records)
    return model


def functional(stage=ipu.keras.PipelineStage):
    """A layer is shared between the stages, and the input skips one."""
    x, shared = keras.Input([5]), layers.Dense(3, "tanh", name="shared")
    with stage(0):
        hidden = shared(layers.Dense(5, activity_regularizer="l1", name="first")(x))
    with stage(1):
        y = layers.Dense(2, name="last")(tf.concat([hidden, shared(x) * 2], 1))
    return keras.Model(x, y)


class Block(keras.Model):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = layers.Dense(6, "tanh"), layers.Dense(5)

    def call(self, x):
        return x + self.narrow(self.wide(x))


class Subclass(keras.Model):
    """It has a weight, a loss and a Python branch of its own."""

    def __init__(self, staged=True):
        super().__init__()
        self.staged, self.block, self.last = staged, Block(), layers.Dense(2)
        self.scale = self.add_weight("scale", [5])

    def call(self, x, training=False):
        stage = ipu.keras.PipelineStage if self.staged else unstaged
        with stage(0):
            x = self.block(x)
            self.add_loss(0.1 * tf.reduce_mean(x**2))
            x = tf.tanh(x)
        with stage(1):
            return self.last(x * self.scale * (2 if training else 3))


def subclass(stage=None):
    model = Subclass(stage is not unstaged)
    model(FEATURES[:2])
    return model


def oracle(make, weights, optimizer, replicas, accumulated, epochs, batch=3):
    """Replica 0's weights, and each epoch's loss on the last replica."""
    copies = [make(unstaged) for _ in range(replicas)]
    for model in copies:
        model.set_weights(weights)
    batches = list(zip(*(np.split(x, len(x) // batch) for x in (FEATURES, TARGETS, WEIGHTS))))
    logged = []
    for _ in range(epochs):
        losses, gradients = [], []
        for number, (x, y, w) in enumerate(batches):
            model = copies[number % replicas]
            with tf.GradientTape() as tape:
                errors = tf.reduce_mean((model(x, training=True) - y) ** 2, 1)
                losses.append(tf.reduce_mean(errors * w) + sum(model.losses))
            gradients.append(tape.gradient(losses[-1], model.trainable_weights))
            if len(gradients) == replicas * accumulated:
                totals = [sum(parts) for parts in zip(*gradients)]
                optimizer.apply_gradients(zip(totals, copies[0].trainable_weights))
                gradients = []
                for other in copies[1:]:
                    for own, new in zip(other.trainable_weights, copies[0].trainable_weights):
                        own.assign(new)
        logged.append(np.mean(losses[replicas - 1 :: replicas]))
    return copies[0], logged


def assert_close(actual, expected):
    for x, y in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5)


def devices_of(model, variable):
    """The CPU device of each replica's copy, which has to be there and hold the trained value."""
    names = model.distribute_strategy.extended.devices_of(variable)
    for place in enumerate(names):
        handle = copies_of(variable.handle).handles.get(place, variable.handle)
        assert handle.device == place[1]
        assert_close(tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype), variable)
    return [int(name.rpartition(":")[2]) for name in names]


def stages_of(model):
    def read(records):
        return [
            read(x.pipeline_stage_assignments) if x.is_nested_model else x.pipeline_stage
            for x in records
        ]

    return read(model.get_pipeline_stage_assignment())
