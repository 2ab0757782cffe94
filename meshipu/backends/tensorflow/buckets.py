"""The functions behind a reduce-scatter and a bucket of all-gathers.

A *message* is all that one device sends another in one collective, as a single tensor.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.ir.types import Value, split_position
from meshipu.runtime import slicing
from meshipu.runtime.functions import DeviceFunction, Tensor


class Form(NamedTuple):
    """The type of one shard, and how the shards of a group make up a tensor.

    Attributes:
        position: That of the dimension along which they are joined.
        length: The size of that dimension once they are, without the padding that this drops.
    """

    shape: tuple[int, ...]
    dtype: str
    position: int
    length: int
    parts: int

    @property
    def whole_shape(self) -> list[int]:
        return [self.length if i == self.position else n for i, n in enumerate(self.shape)]


Forms = tuple[Form, ...]
_traced_once = functools.lru_cache(maxsize=256)


def forms(shards: Sequence[Value], wholes: Sequence[Value], axes: tuple[str, ...]) -> Forms:
    """Those of some values that are split over `axes`, from the same values when they are not."""

    def form(x: Value, whole: Value) -> Form:
        position = split_position(x.dims, axes)
        fine, coarse = x.dims[position], whole.dims[position]
        return Form(x.shape, x.dtype, position, coarse.local, fine.parts // coarse.parts)

    return tuple(map(form, shards, wholes))


def cut(x: Tensor, shard: Form) -> list[Tensor]:
    """Each device's part of a tensor, along the shard's dimension."""
    missing = shard.shape[shard.position] * shard.parts - shard.length
    x = slicing.extend(x, len(shard.shape), shard.position, missing)
    return list(tf.split(x, shard.parts, shard.position))


@_traced_once
def dealer(shards: Forms) -> DeviceFunction:
    """Cuts whole tensors into shards, and gives the message for each device."""

    def deal(*tensors: Tensor) -> list[Tensor]:
        return [_pack(own) for own in zip(*map(cut, tensors, shards))]

    return DeviceFunction(deal, [tf.TensorSpec(x.whole_shape, x.dtype) for x in shards], "deal")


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
def collector(shards: Forms) -> DeviceFunction:
    """Gives the whole tensors, from the message of each device."""

    def collect(*messages: Tensor) -> list[Tensor]:
        tensors = []
        for shard, parts in zip(shards, zip(*(_unpack(x, shards) for x in messages))):
            x, shape = tf.concat(list(parts), shard.position), shard.whole_shape
            tensors.append(x if x.shape == shape else tf.slice(x, [0] * len(shape), shape))
        return tensors

    return DeviceFunction(collect, [_message(shards)] * shards[0].parts, "collect")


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
