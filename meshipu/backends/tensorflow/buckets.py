"""The functions behind a reduce-scatter and a bucket of all-gathers.

A *message* is all that one device sends another in one collective, as a single tensor.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.ir.types import Dims, Value
from meshipu.runtime.functions import DeviceFunction, Tensor


class Form(NamedTuple):
    """The type of one shard."""

    dims: Dims
    dtype: str

    @property
    def shape(self) -> list[int]:
        return [dim.local for dim in self.dims]

    def position(self, axis: str) -> int:
        return [dim.axis for dim in self.dims].index(axis)

    def whole_shape(self, axis: str) -> list[int]:
        return [dim.size if dim.axis == axis else dim.local for dim in self.dims]


Forms = tuple[Form, ...]
_traced_once = functools.lru_cache(maxsize=256)


def forms(shards: Sequence[Value]) -> Forms:
    return tuple(Form(x.dims, x.dtype) for x in shards)


@_traced_once
def dealer(shards: Forms, axis: str) -> DeviceFunction:
    """Cuts whole tensors into shards, and gives the message for each device along `axis`."""

    def deal(*tensors: Tensor) -> list[Tensor]:
        parts = []
        for x, shard in zip(tensors, shards):
            position = shard.position(axis)
            dim = shard.dims[position]
            if dim.padded:
                x = tf.pad(x, [[0, -d.size % d.parts * (d is dim)] for d in shard.dims])
            parts.append(tf.split(x, dim.parts, position))
        return [_pack(own) for own in zip(*parts)]

    return DeviceFunction(
        deal, [tf.TensorSpec(x.whole_shape(axis), x.dtype) for x in shards], "deal"
    )


@_traced_once
def adder(shards: Forms, count: int) -> DeviceFunction:
    """Adds up `count` messages in a fixed order, and gives the shards."""

    def add(*messages: Tensor) -> list[Tensor]:
        return _unpack(functools.reduce(tf.add, messages), shards)

    return DeviceFunction(add, [_message(shards)] * count, "add")


@_traced_once
def packer(shards: Forms) -> DeviceFunction:
    """Makes a message of shards."""
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in shards]
    return DeviceFunction(lambda *tensors: [_pack(tensors)], specs, "pack")


@_traced_once
def collector(shards: Forms, axis: str) -> DeviceFunction:
    """Gives the whole tensors, from the message of each device along `axis`."""

    def collect(*messages: Tensor) -> list[Tensor]:
        tensors = []
        for shard, parts in zip(shards, zip(*(_unpack(x, shards) for x in messages))):
            x, shape = tf.concat(list(parts), shard.position(axis)), shard.whole_shape(axis)
            tensors.append(x if x.shape == shape else tf.slice(x, [0] * len(shape), shape))
        return tensors

    count = shards[0].dims[shards[0].position(axis)].parts
    return DeviceFunction(collect, [_message(shards)] * count, "collect")


def _message(shards: Forms) -> tf.TensorSpec:
    shape = shards[0].shape if len(shards) == 1 else [sum(math.prod(x.shape) for x in shards)]
    return tf.TensorSpec(shape, shards[0].dtype)


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)


def _unpack(message: Tensor, shards: Forms) -> list[Tensor]:
    if len(shards) == 1:
        return [message]
    runs = tf.split(message, [math.prod(x.shape) for x in shards])
    return [tf.reshape(run, x.shape) for run, x in zip(runs, shards)]
