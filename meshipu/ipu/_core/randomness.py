"""Makes a program's random numbers a function of the run, the replica, the iteration and the op.

TensorFlow's random ops keep their state in the kernel. Replicas of a seeded graph would draw alike,
and a recomputed pass would draw anew, so each is replaced by its stateless twin.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.ipu._core import system
from meshipu.ipu._core.markers import walk
from meshipu.ipu._core.program import Program
from meshipu.runtime.functions import Slices, Tensor
from meshipu.runtime.random import RunCounter, fold, key_from, pick_seed

_STATELESS: dict[str, Callable[..., Tensor]] = {
    "Multinomial": lambda seed, dtype, logits, count: tf.raw_ops.StatelessMultinomial(
        logits=logits, num_samples=count, seed=seed, output_dtype=dtype
    ),
    "ParameterizedTruncatedNormal": lambda seed, _, shape, *parameters: _bounded_normal(
        seed, shape, *parameters
    ),
    "RandomGamma": lambda seed, _, shape, alpha: tf.raw_ops.StatelessRandomGammaV2(
        shape=_for_each(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda seed, dtype, shape, rate: tf.raw_ops.StatelessRandomPoisson(
        shape=_for_each(shape, rate), seed=seed, lam=rate, dtype=dtype
    ),
    "RandomShuffle": lambda seed, _, x: tf.compat.v2.random.experimental.stateless_shuffle(x, seed),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.raw_ops.StatelessRandomNormal(
        shape=shape, seed=seed, dtype=dtype
    ),
    "RandomUniform": lambda seed, dtype, shape: tf.raw_ops.StatelessRandomUniform(
        shape=shape, seed=seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, _, shape, low, high: tf.raw_ops.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=low, maxval=high
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.raw_ops.StatelessTruncatedNormal(
        shape=shape, seed=seed, dtype=dtype
    ),
}


def is_random(op: Any) -> bool:
    return op.type in _STATELESS


def derive(number: int, key: Tensor, *counters: Tensor) -> list[Tensor]:
    """The key of a program's `number`th random op, in one iteration of the loops around it."""
    for counter in (*counters, number):
        key = fold(key, counter)
    return [key]


def redraw(op: Any, key: Tensor, *operands: Tensor) -> list[Tensor]:
    """Draws what the random `op` would, from `key`."""
    return [_STATELESS[op.type](tf.bitcast(key, tf.int32), op.outputs[0].dtype, *operands)]


def run_keys(program: Program, devices: Sequence[str]) -> Slices:
    """A key for each replica. It changes from run to run unless the program counts iterations."""
    if program.keys is not None:
        return tf.unstack(program.keys, len(devices))
    seed, ordinal, replicas = seed_of(program), program.ordinal or 0, len(devices)
    if program.first_iteration is not None:
        stream = system.stream(ordinal) or system.Stream(seed, False)
        return tf.unstack(tf.constant(_keys(stream.seed, stream.identical_replicas, replicas)))
    key, count = RunCounter(seed, program.start.name, devices[0]).key(tf.constant(0, tf.int64))
    with tf.control_dependencies([count()]):
        keys = tf.py_func(lambda run: next_keys(int(run), ordinal, replicas), [key], tf.uint64)
    return tf.unstack(keys, replicas)


def next_keys(run: int, ordinal: int, replicas: int) -> Any:
    """`reset_ipu_seed` acts at once and has no session, so each run has to ask for it."""
    if stream := system.stream(ordinal):
        return _keys(key_from(stream.seed, next(stream.runs)), stream.identical_replicas, replicas)
    return _keys(run, False, replicas)


def _keys(run: int, identical: bool, replicas: int) -> Any:
    own = [key_from(run, 0 if identical else replica) for replica in range(replicas)]
    return np.array(own, np.uint64)


def _for_each(shape: Tensor, parameters: Tensor) -> Tensor:
    return tf.concat([shape, tf.shape(parameters, out_type=shape.dtype)], 0)


def _bounded_normal(seed: Tensor, shape: Tensor, *parameters: Tensor) -> Tensor:
    """The stateful op's parameters go with the first dimension, and its twin's with the last."""
    column = tf.concat([[-1], tf.ones_like(shape[1:], tf.int32)], 0)
    return tf.compat.v2.random.stateless_parameterized_truncated_normal(
        shape, seed, *(tf.broadcast_to(tf.reshape(x, column), shape) for x in parameters)
    )


def seed_of(program: Program) -> int:
    """The graph's seed, or else one from the ops that have their own."""
    if program.region.graph.seed is not None:
        return int(program.region.graph.seed)
    seeds = [op.get_attr("seed2") for op in walk(program.ops) if is_random(op)]
    return key_from(*seeds) if any(seeds) else pick_seed()
