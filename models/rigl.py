"""An image classifier with two sparse hidden layers, whose pattern RigL rewires as it trains.

Replicas and micro-batches split the batch. All of it decides where weights grow, so they leave
the pattern as one device would.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ipu
from meshipu.data import Data
from meshipu.ipu.sparse import layers, optimizers, sparse_training

from . import mnist
from ._common import enforce
from ._ipu import spread

PARAMS: dict[str, Any] = {
    "hidden_1": 128,
    "hidden_2": 64,
    "classes": 10,
    "density": 0.05,
    "block_size": 1,
    "growth": "rigl",
    "prune_ratio": 0.2,
    "update_every": 50,
    "learning_rate": 0.1,
    "weight_decay": 0.0001,
    "decay_steps": 1000,
}

GROWTHS = ("rigl", "random", "none")
_REWIRING_SHARE = 0.75  # Of `decay_steps`. The rest lets the last pattern's weights settle.
_TYPICAL_PIXEL = 0.25  # Roughly centres the inputs.
_FALLING = {"zero_steps": 0, "phase_delay": 0, "period": 0.5}


def load(path: Path | None, params: Mapping[str, Any]) -> Data:
    """IDX or .npz images, or else the 5,000 MNIST digits that ship with meshipu."""
    _check(params)
    return mnist.load(path, {**mnist.PARAMS, "classes": params["classes"]})


def _check(params: Mapping[str, Any]) -> None:
    counts = ("hidden_1", "hidden_2", "classes", "block_size", "update_every", "decay_steps")
    rules = [(name, params[name] >= 1, "at least 1") for name in counts]
    rules += [
        ("density", 0 < params["density"] <= 1, "above 0 and at most 1"),
        ("growth", params["growth"] in GROWTHS, f"one of {', '.join(GROWTHS)}"),
        ("prune_ratio", 0 <= params["prune_ratio"] <= 1, "from 0 to 1"),
        ("learning_rate", params["learning_rate"] > 0, "above 0"),
        ("weight_decay", params["weight_decay"] >= 0, "at least 0"),
    ]
    enforce(params, rules)


def _hidden_layer(number: int, inputs: int, params: Mapping[str, Any]) -> Any:
    name, density = f"hidden_{number}", params["density"]
    if density == 1:
        return layers.DenseFcLayer(params[name], name, use_bias=True, relu=True)
    rng = np.random.default_rng([params["seed"], number])
    stddev = math.sqrt(2 / max(inputs * density, 1))  # He's, for the inputs that a unit has.
    return layers.SparseFcLayer.from_random_generator(
        params[name],
        [None, inputs],
        density,
        params["block_size"],
        values_initialiser_gen=lambda size: rng.normal(0, stddev, size),
        indices_initialiser_gen=rng,
        matmul_options=None,
        name=name,
        use_bias=True,
        relu=True,
    )


class Network:
    def __init__(self, inputs: int, params: Mapping[str, Any]) -> None:
        self.layers: list[Any] = [
            _hidden_layer(1, inputs, params),
            _hidden_layer(2, params["hidden_1"], params),
            layers.DenseFcLayer(params["classes"], "logits", use_bias=True),
        ]
        self.sparse_layers = [layer for layer in self.layers if layer.is_sparse()]

    def __call__(self, x: tf.Tensor, dense_gradients: bool = False) -> tf.Tensor:
        for layer in self.layers:
            x = layer(x, dense_gradients)
        return x


def _loss(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_mean(losses)


def _whole_batch(name: str, x: tf.Tensor, micro_batches: int) -> tf.Tensor:
    """This replica's latest micro-batches, which at a weight update are those of its step."""
    if micro_batches == 1:
        return x
    shape = [micro_batches * x.shape[0], *x.shape[1:]]
    recent = tf.get_local_variable(name, shape, x.dtype, tf.zeros_initializer())
    latest = tf.concat([recent[x.shape[0] :], x], 0)
    with tf.control_dependencies([recent.assign(latest)]):
        return tf.identity(latest)


def _rewire(network: Network, batch: list[tf.Tensor], params: Mapping[str, Any]) -> Any:
    """Prunes and grows if the step that has just been taken is due."""
    every, end = params["update_every"], _REWIRING_SHARE * params["decay_steps"]
    steps = range(0, math.ceil(end), every)
    shares = [sparse_training.cosine_prune_function(step, end, _FALLING) for step in steps]
    x, labels = batch
    taken = tf.train.get_global_step() + 1

    def move() -> Any:
        # Only here does anything have the size of a whole matrix.
        gradients = [None] * len(network.sparse_layers)
        if params["growth"] == "rigl":
            dummies = [layer.get_dense_dummy_var() for layer in network.sparse_layers]
            gradients = tf.gradients(_loss(network(x, dense_gradients=True), labels), dummies)
            if params["replicas"] > 1:
                gradients = list(map(ipu.cross_replica_ops.cross_replica_sum, gradients))
        share = params["prune_ratio"] * tf.gather(shares, taken // every)
        seed = taken + params["seed"] * 2**32
        return tf.group(
            [
                sparse_training.prune_and_grow_op(
                    layer, tf.ceil(share * layer.get_max_non_zeros()), g, params["growth"], seed
                )
                for layer, g in zip(network.sparse_layers, gradients)
            ]
        )

    return tf.cond(tf.equal(taken % every, 0) & (taken < steps.stop), move, tf.no_op)


class _Momentum(optimizers.SparseOptimizer(tf.train.MomentumOptimizer)):  # type: ignore[misc]
    """Nesterov's momentum with weight decay, and something to do after each update."""

    def __init__(self, network: Network, then: Callable[[], Any], params: Mapping[str, Any]):
        step = tf.train.get_global_step()
        rate = tf.train.cosine_decay(params["learning_rate"], step, params["decay_steps"], 0.01)
        super().__init__(rate, 0.9, use_nesterov=True, sparse_layers=network.layers)
        self._then, self._decay = then, params["weight_decay"]

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        decayed = [(gradient + self._decay * v, v) for gradient, v in grads_and_vars]
        with tf.control_dependencies([super().apply_gradients(decayed, *args, **kwargs)]):
            return tf.group(self._then())


@meshipu.recipe(data=load, params=PARAMS, batch_size=100, train_steps=1000)
def model(features: tf.Tensor, labels: tf.Tensor, mode: str, params: Mapping[str, Any]) -> Any:
    """Features are images, of bytes or of floats, and labels are class numbers."""
    params = {**PARAMS, "seed": 0, "replicas": 1, "micro_batches": 1, **params}
    _check(params)
    pixels = tf.cast(features, tf.float32) / (255 if features.dtype.is_integer else 1)
    x = tf.reshape(pixels - _TYPICAL_PIXEL, [-1, features.shape[1:].num_elements()])
    network = Network(x.shape[1], params)
    logits = network(x)
    guesses = tf.argmax(logits, 1, output_type=tf.int32)
    if mode == tf.estimator.ModeKeys.PREDICT:
        predictions = {"class": guesses, "probabilities": tf.nn.softmax(logits)}
        return tf.estimator.EstimatorSpec(mode, predictions=predictions)
    loss = _loss(logits, labels)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"accuracy": tf.metrics.accuracy(labels, guesses)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    batch = [
        _whole_batch(name, part, params["micro_batches"])
        for name, part in (("recent_images", x), ("recent_labels", labels))
    ]
    rewires = network.sparse_layers and params["growth"] != "none"
    then = (lambda: _rewire(network, batch, params)) if rewires else tf.no_op
    with tf.control_dependencies(batch):
        train_op = spread(_Momentum(network, then, params), params).minimize(loss)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
