"""The slices that hold one variable's value, each on its own device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import no_op
from meshipu.compat.internals.variables import assign_all, has_value, new_handles, read
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Dims
from meshipu.runtime import slicing
from meshipu.runtime.functions import Tensor
from meshipu.runtime.slicing import Part

# Gives one part's padded slice, of any type, for the device that is to hold it first.
Source = Callable[[Part, str], Tensor]


@dataclass(frozen=True)
class Distribution:
    """How a variable is split, where its slices go, and their type."""

    dims: Dims
    mesh: Mesh
    devices: tuple[str, ...]
    dtype: Any


class Storage:
    """A handle for each slice on each device. Mesh devices that are folded together share one.

    Args:
        name: The variable's name.
        distribution: Where the slices go.
        only_handle: The handle to use, if there is a single slice on a single device.
    """

    def __init__(self, name: str, distribution: Distribution, only_handle: Tensor = None) -> None:
        self.distribution = distribution
        self.dims, self.dtype = distribution.dims, distribution.dtype
        self.shape = [dim.local for dim in self.dims]
        places = list(zip(slicing.parts_of(self.dims, distribution.mesh), distribution.devices))
        # The mesh devices that write a handle: the first of those that share it.
        owners = {place: number for number, place in reversed(list(enumerate(places)))}
        self.owners = dict.fromkeys(sorted(owners.values()))
        handles = [only_handle]
        if only_handle is None:
            names = [f"{name}_slice_{number}" for number in self.owners]
            devices = [distribution.devices[number] for number in self.owners]
            handles = new_handles(names, devices, self.shape, self.dtype)
        self.copies: dict[Part, dict[str, Tensor]] = {}
        for number, handle in zip(self.owners, handles):
            part, device = places[number]
            self.copies.setdefault(part, {})[device] = handle
        self.handles: Sequence[Tensor] = [self.copies[part][device] for part, device in places]

    def read_part(self, part: Part) -> Tensor:
        device, handle = next(iter(self.copies[part].items()))
        return read(handle, self.dtype, device)

    def read(self, dtype: Any) -> Tensor:
        """The whole value."""
        slices = {part: self.read_part(part) for part in self.copies}
        whole = slicing.join(slices, self.dims)
        return whole if dtype == self.dtype else tf.cast(whole, dtype)

    def write_part(self, part: Part, source: Source) -> list[Any]:
        """Writes every copy of one part."""
        device = next(iter(self.copies[part]))
        value = source(part, device)
        if value.dtype != self.dtype:
            with tf.device(device):
                value = tf.cast(value, self.dtype)
        return assign_all(self.copies[part], value)

    def write_parts(self, source: Source) -> Any:
        writes = [write for part in self.copies for write in self.write_part(part, source)]
        return no_op("written", writes)

    def write(self, whole: Tensor) -> Any:
        return self.write_parts(lambda part, _: slicing.cut(whole, self.dims, part))

    def is_initialized(self) -> Tensor:
        """Asks one copy of each part; all copies are only ever written together."""
        handles = [next(iter(copies.values())) for copies in self.copies.values()]
        answers = [has_value(handle) for handle in handles]
        return tf.reduce_all(answers) if len(answers) > 1 else answers[0]
