"""Estimates the parameters behind a cube of matter density, with 3-D convolutions. An IPU model.

It trains as an IPUEstimator's model function, or with `--params=form=loop` in a loop of its own.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import UserError, ipu
from meshipu.data import Data, Examples, read_arrays

from ._common import enforce
from ._ipu import spread

PARAMS: dict[str, Any] = {
    "form": "estimator",
    "filters": 8,
    "hidden": 64,
    "targets": 3,
    "dropout": 0.05,
    "learning_rate": 0.004,
    "decay_steps": 400,
    "cubes": 2000,
    "side": 16,
}

_FORMS = ("estimator", "loop")
_BLOCKS = 3
_MEAN_COUNT = 12  # Particles in a cell.


def network(cubes: tf.Tensor, params: Mapping[str, Any], training: bool) -> tf.Tensor:
    """Maps counts, `[batch, depth, height, width, channels]`, to `[batch, targets]`."""
    x = tf.log1p(tf.cast(cubes, tf.float32)) - np.log(_MEAN_COUNT)
    for block in range(_BLOCKS):
        filters = params["filters"] * 2**block
        kernel, bias = _weights(f"conv_{block}", [3, 3, 3, x.shape.as_list()[-1], filters])
        x = tf.nn.leaky_relu(tf.nn.conv3d(x, kernel, [1] * 5, "SAME") + bias)
        # The parameters hold everywhere in a cube, so the last block averages over all of it.
        x = (
            tf.nn.avg_pool3d(x, 2, 2, "SAME")
            if block < _BLOCKS - 1
            else tf.reduce_mean(x, [1, 2, 3])
        )
    x = tf.nn.leaky_relu(_dense("hidden", x, params["hidden"]))
    if training and params["dropout"]:
        x = ipu.rand_ops.dropout(x, rate=params["dropout"])
    return _dense("output", x, params["targets"])


def _dense(name: str, x: tf.Tensor, units: int) -> tf.Tensor:
    kernel, bias = _weights(name, [x.shape.as_list()[-1], units])
    return tf.matmul(x, kernel) + bias


def _weights(name: str, shape: list[int]) -> tuple[tf.Variable, tf.Variable]:
    kernel = tf.get_variable(
        f"{name}/kernel", shape, initializer=tf.variance_scaling_initializer(2)
    )
    return kernel, tf.get_variable(f"{name}/bias", shape[-1:], initializer=tf.zeros_initializer())


def _minimize(loss: tf.Tensor, step: tf.Tensor, params: Mapping[str, Any]) -> tf.Operation:
    progress = tf.minimum(tf.cast(step, tf.float32) / params["decay_steps"], 1.0)
    rate = params["learning_rate"] * (1 - 0.95 * progress)
    return spread(tf.train.AdamOptimizer(rate), params).minimize(loss)


def generate(count: int, side: int) -> Examples:
    """Log-normal random fields: a toy, not a simulation.

    The three targets, each uniform from -1 to 1, set the strength of the fluctuations, the slope of
    their spectrum, and how far structures are stretched along the first axis.
    """
    # RandomState, unlike NumPy's newer generators, promises the same stream in every release.
    rng = np.random.RandomState(0)
    targets = rng.uniform(-1, 1, (count, 3))
    waves = np.fft.fftfreq(side), np.fft.fftfreq(side), np.fft.rfftfreq(side)
    kx, ky, kz = np.meshgrid(*waves, indexing="ij", sparse=True)
    cubes = np.empty((count, side, side, side, 1), np.uint8)
    for cube, (strength, slope, stretch) in zip(cubes, targets):
        k = np.sqrt((kx * 2**stretch) ** 2 + ky**2 + kz**2 + side**-2.0)
        spectrum = np.fft.rfftn(rng.standard_normal([side] * 3)) * k ** (-1.25 - slope / 2)
        field = np.fft.irfftn(spectrum, [side] * 3, (0, 1, 2))
        density = np.exp((field - field.mean()) / field.std() * (0.7 + 0.3 * strength))
        cube[..., 0] = np.minimum(np.rint(_MEAN_COUNT * density / density.mean()), 255)
    return Examples(cubes, targets.astype(np.float32), "generated data")


def load(path: Path | None, params: Mapping[str, Any]) -> Data:
    """An .npz file of cubes and their targets, or else generated ones."""
    _check(params)
    data = read_arrays(path) if path else generate(params["cubes"], params["side"])
    if isinstance(data, Examples):
        return _as_cubes(data, params["targets"])
    return _as_cubes(data[0], params["targets"]), _as_cubes(data[1], params["targets"])


def _as_cubes(examples: Examples, targets: int) -> Examples:
    cubes, labels, source = examples.features, examples.labels, examples.source
    if cubes.ndim not in (4, 5):
        raise UserError(
            f"The features of {source} have the shape {list(cubes.shape)}. Cubes are "
            "[count, depth, height, width], with an optional last axis of channels."
        )
    if cubes.min() < 0:
        raise UserError(
            f"The cubes of {source} go down to {cubes.min()}. Give counts or densities."
        )
    if labels is not None:
        labels = labels.reshape(len(labels), -1).astype(np.float32)
        if labels.shape[1] != targets:
            raise UserError(
                f"Each cube of {source} has {labels.shape[1]} targets, and the model has "
                f"{targets}. Train with --params=targets={labels.shape[1]}."
            )
    return Examples(cubes if cubes.ndim == 5 else cubes[..., np.newaxis], labels, source)


def _check(params: Mapping[str, Any]) -> None:
    least = {"filters": 1, "hidden": 1, "targets": 1, "decay_steps": 1, "cubes": 2, "side": 2}
    rules = [(name, params[name] >= n, f"at least {n}") for name, n in least.items()]
    rules += [
        ("form", params["form"] in _FORMS, " or ".join(_FORMS)),
        ("learning_rate", params["learning_rate"] > 0, "above 0"),
        ("dropout", 0 <= params["dropout"] < 1, "at least 0 and below 1"),
    ]
    enforce(params, rules)


def loop(
    infeed: Any, iterations: tf.Tensor, params: Mapping[str, Any]
) -> meshipu.TrainingLoop | None:
    """The same training as `model`'s, written with a loop and queues."""
    if params["form"] != "loop":
        return None
    losses = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    first_step = tf.cast(tf.train.get_global_step(), tf.int32)

    def body(done: tf.Tensor, cubes: tf.Tensor, targets: tf.Tensor) -> tuple[Any, ...]:
        loss = tf.reduce_mean(tf.square(network(cubes, params, training=True) - targets))
        update = _minimize(loss, first_step + done // params["micro_batches"], params)
        if params["shards"] > 1:
            ipu.autoshard.automatic_sharding(params["shards"], cubes, loss)
        return done + 1, update, losses.enqueue(loss)

    with ipu.scopes.ipu_scope("/device:IPU:0"):
        program = ipu.ipu_compiler.compile(lambda: ipu.loops.repeat(iterations, body, [0], infeed))
    return meshipu.TrainingLoop(program, losses)


@meshipu.recipe(data=load, params=PARAMS, batch_size=32, train_steps=400, loop=loop)
def model(
    features: tf.Tensor, labels: tf.Tensor, mode: str, params: Mapping[str, Any]
) -> tf.estimator.EstimatorSpec:
    """Features are cubes of counts, and labels are floats, `[batch, targets]`."""
    params = {**PARAMS, **params}
    _check(params)
    estimates = network(features, params, training=mode == tf.estimator.ModeKeys.TRAIN)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions={"targets": estimates})
    loss = tf.reduce_mean(tf.square(estimates - labels))
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"mae": tf.metrics.mean_absolute_error(labels, estimates)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    update = _minimize(loss, tf.train.get_global_step(), params)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)
