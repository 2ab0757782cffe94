"""Traces the functions that write variables."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import create_op
from meshipu.compat.internals.variables import variable_around
from meshipu.ir.ops import Mode
from meshipu.runtime import gpus
from meshipu.runtime.functions import HANDLE, DeviceFunction, Tensor
from meshipu.runtime.storage import HandleStorage

_WRITES = {
    Mode.SET: "AssignVariableOp",
    Mode.ADD: "AssignAddVariableOp",
    Mode.SUB: "AssignSubVariableOp",
}


class Update(NamedTuple):
    """An `ops.Target`, with what its symbols stand for."""

    storage: HandleStorage
    mode: Mode | Callable[..., Any]
    by_rows: bool


def writer(targets: tuple[Update, ...]) -> DeviceFunction:
    """A function of a handle for each storage, then the inputs of each target.

    Writes to one storage happen in order.
    """
    storages = list(dict.fromkeys(target.storage for target in targets))

    def write(*arguments: Tensor) -> list[Tensor]:
        handles, inputs = dict(zip(storages, arguments)), iter(arguments[len(storages) :])
        for storage, mode, by_rows in targets:
            handle, x = handles[storage], next(inputs)
            if by_rows:
                rows, indices = -x if mode == Mode.SUB else x, next(inputs)
                if any(map(gpus.is_gpu, storage.distribution.devices)):
                    rows, indices = _without_repeats(rows, indices)
                _row_adder(tuple(storage.shape), storage.dtype)("", [handle, rows, indices])
            elif callable(mode):
                mode(variable_around(handle, x.shape, x.dtype), x)
            else:
                create_op(_WRITES[mode], [handle, x], {}, _WRITES[mode])
        return [tf.constant(True)]

    specs = [HANDLE] * len(storages)
    for storage, _, by_rows in targets:
        whole = [tf.TensorSpec(storage.shape, storage.dtype)]
        specs += _row_specs(storage.dtype) if by_rows else whole
    return DeviceFunction(write, specs, "write", effects=True)


def _without_repeats(rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Sums the rows of each index, which a GPU's scatter would add in any order.

    Their number stays, so that nothing is compiled again: those left over get the index -1.
    """
    count = tf.size(indices)
    distinct, positions = tf.unique(tf.reshape(indices, [-1]))
    sums = tf.math.unsorted_segment_sum(tf.reshape(rows, [count, -1]), positions, count)
    return sums, tf.pad(distinct, [[0, count - tf.size(distinct)]], constant_values=-1)


def _row_specs(dtype: Any) -> list[Any]:
    return [tf.TensorSpec(None, dtype), tf.TensorSpec(None, tf.int32)]


@functools.lru_cache(maxsize=64)
def _row_adder(shape: tuple[int, ...], dtype: Any) -> DeviceFunction:
    """XLA adds in place, and drops a negative index.

    TensorFlow's own kernel would make every later read of the variable copy it.
    """

    def add(handle: Tensor, rows: Tensor, indices: Tensor) -> list[Tensor]:
        rows, indices = tf.reshape(rows, [-1, *shape[1:]]), tf.reshape(indices, [-1])
        tf.raw_ops.ResourceScatterAdd(resource=handle, indices=indices, updates=rows)
        return [tf.constant(True)]

    return DeviceFunction(add, [HANDLE, *_row_specs(dtype)], "add_rows", "compiled", effects=True)
