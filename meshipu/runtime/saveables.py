"""Moves a variable between its slices and a checkpoint, with no process holding the whole."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import ensure_shape
from meshipu.compat.internals.variables import SaveableObject, SaveSpec
from meshipu.ir.layout import Part
from meshipu.ir.types import Dims
from meshipu.runtime import slicing
from meshipu.runtime.devices import host_of
from meshipu.runtime.functions import Tensor
from meshipu.runtime.storage import Source, Storage

# TensorFlow's checkpoint reader can reassemble slices of these types only.
SLICEABLE = frozenset({"bfloat16", "bool", "float32", "float64", "int8", "int32", "int64", "uint8"})
# To get any entry of a stored slice, the reader takes in all of it. So none is larger than this.
BLOCK_BYTES = 2**24


def slice_spec(shape: Sequence[int], starts: Sequence[int], lengths: Sequence[int]) -> str:
    """How a checkpoint's ops name a box within a tensor."""
    if list(lengths) == list(shape):
        return ""
    extents = ":".join(f"{start},{length}" for start, length in zip(starts, lengths))
    return " ".join([*map(str, shape), extents])


class StorageSaveable(SaveableObject):
    """Saves each distinct part once, without padding, as a slice of the whole tensor.

    Args:
        storage: The slices.
        name: The name in the checkpoint.
        dtype: The type in the checkpoint.
        owner: What a saver tells variables apart by.
        parts: Those to save and restore, if not all. They pass through the first one's host.
    """

    def __init__(
        self, storage: Storage, name: str, dtype: Any, owner: Any, parts: Sequence[Part] = ()
    ) -> None:
        self._storage, self._dtype, self._parts = storage, dtype, parts or list(storage.copies)
        self._shape = [dim.size for dim in storage.dims]
        self._host = host_of(next(iter(storage.copies[self._parts[0]])))
        self._is_sliced = dtype.name in SLICEABLE and all(self._shape)
        self._filled = [part for part in self._parts if self._is_filled(part)]
        specs = [SaveSpec(lambda: storage.read(dtype), "", name, dtype, self._host)]
        if self._is_sliced:
            specs = [self._spec(name, x, *slicing.spans(storage.dims, x)) for x in self._filled]
        super().__init__(owner, specs, name)

    def by_host(self) -> list["StorageSaveable"]:
        """Parts that are all padding go with the first host."""
        hosts: dict[str, list[Part]] = {}
        for part in self._parts:
            own = host_of(next(iter(self._storage.copies[part])))
            is_apart = self._is_sliced and self._is_filled(part)
            hosts.setdefault(own if is_apart else self._host, []).append(part)
        make = functools.partial(StorageSaveable, self._storage, self.name, self._dtype, self.op)
        return [make(parts) for parts in hosts.values()]

    def in_blocks(self) -> Any:
        """The same entries in slices of at most `BLOCK_BYTES`, for saving only."""
        if not self._is_sliced:
            return self
        entries = BLOCK_BYTES // self._dtype.size
        specs = [
            self._spec(self.name, part, *box)
            for part in self._filled
            for box in _blocks(*slicing.spans(self._storage.dims, part), entries)
        ]
        return SaveableObject(self.op, specs, self.name)

    def restore(self, restored_tensors: Sequence[Tensor], restored_shapes: Any) -> Any:
        """Takes a tensor for each spec, or one whole tensor as `init_from_checkpoint` gives."""
        storage, dims = self._storage, self._storage.dims
        if len(restored_tensors) == 1 and _is_initializer(restored_tensors[0]):
            return storage.write_parts(parts_of_whole(restored_tensors[0], dims))
        if not self.specs[0].slice_spec:
            (whole,) = restored_tensors
            if restored_shapes is not None:
                whole = tf.reshape(whole, self._shape)
            return storage.write(ensure_shape(whole, self._shape, "shape_in_checkpoint"))
        saved = dict(zip(self._filled, restored_tensors))

        def source(part: Part, device: str) -> Tensor:
            if part not in saved:
                return tf.zeros(storage.shape, storage.dtype)
            return slicing.pad(saved[part], dims, part)

        return tf.group([storage.write_part(part, source) for part in self._parts])

    def _is_filled(self, part: Part) -> bool:
        return all(slicing.spans(self._storage.dims, part)[1])

    def _spec(self, name: str, part: Part, starts: list[int], lengths: list[int]) -> Any:
        def read() -> Tensor:
            x, origin = self._storage.read_part(part), slicing.spans(self._storage.dims, part)[0]
            if lengths != self._storage.shape:
                x = tf.slice(x, [a - b for a, b in zip(starts, origin)], lengths)
            return x if x.dtype == self._dtype else tf.cast(x, self._dtype)

        spec = slice_spec(self._shape, starts, lengths)
        return SaveSpec(read, spec, name, self._dtype, self._host)


def parts_of_whole(whole: Tensor, dims: Dims) -> Source:
    """Cuts up a whole value. If it is to come from a checkpoint, each host reads its own parts."""
    if not (any(dim.axes for dim in dims) and _is_initializer(whole) and _is_sliceable(whole.op)):
        return lambda part, _: slicing.cut(whole, dims, part)
    prefix, names, _ = (tf.get_static_value(x) for x in whole.op.inputs)

    def read(part: Part, device: str) -> Tensor:
        starts, lengths = slicing.spans(dims, part)
        with tf.device(host_of(device)):
            if not all(lengths):
                return tf.zeros([dim.local for dim in dims], whole.dtype)
            (real,) = tf.raw_ops.RestoreV2(
                prefix=prefix,
                tensor_names=names,
                shape_and_slices=[slice_spec([dim.size for dim in dims], starts, lengths)],
                dtypes=[whole.dtype],
                name="checkpoint_initializer",
            )
            return slicing.pad(real, dims, part)

    return read


def _is_initializer(x: Tensor) -> bool:
    """Whether `init_from_checkpoint` or `warm_start` made this."""
    is_read = tf.is_symbolic_tensor(x) and x.op.type == "RestoreV2"
    return bool(is_read and "checkpoint_initializer" in x.op.name)


def _is_sliceable(read: Any) -> bool:
    path, name = (tf.compat.as_str(np.ravel(tf.get_static_value(x))[0]) for x in read.inputs[:2])
    return tf.train.NewCheckpointReader(path).get_variable_to_dtype_map()[name].name in SLICEABLE


def _blocks(
    starts: list[int], lengths: list[int], entries: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Cuts a box into boxes of at most `entries`, along the first dimensions that allow it."""
    if math.prod(lengths) <= entries:
        yield starts, lengths
        return
    at = next(position for position, length in enumerate(lengths) if length > 1)
    step = max(1, entries // math.prod(lengths[at + 1 :]))
    for offset in range(0, lengths[at], step):
        own_starts, own_lengths = list(starts), list(lengths)
        own_starts[at], own_lengths[at] = starts[at] + offset, min(step, lengths[at] - offset)
        yield from _blocks(own_starts, own_lengths, entries)
