"""The slices that hold one variable's value, each on its own device."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import no_op
from meshipu.compat.internals.variables import assign_all, has_value, new_handles, read
from meshipu.ir.layout import Mesh, Part, parts_of
from meshipu.ir.types import Dims
from meshipu.runtime import slicing
from meshipu.runtime.functions import Tensor

# Gives one part's padded slice, of any type, for the device that is to hold it first.
Source = Callable[[Part, str], Tensor]


@dataclass(frozen=True)
class Distribution:
    """How a variable is split, where its slices go, their type, and what keeps them."""

    dims: Dims
    mesh: Mesh
    devices: tuple[str, ...]
    dtype: Any
    kind: type["Storage"]


class Storage(abc.ABC):
    """Reads and writes a variable part by part.

    Attributes:
        copies: For each part, the session's devices that reach a copy, each with what it uses.
    """

    def __init__(self, name: str, distribution: Distribution) -> None:
        self.name, self.distribution = name, distribution
        self.dims, self.dtype = distribution.dims, distribution.dtype
        self.shape = [dim.local for dim in self.dims]
        self.copies: dict[Part, dict[str, Any]] = {}

    @abc.abstractmethod
    def read_part(self, part: Part) -> Tensor: ...

    @abc.abstractmethod
    def assign_part(self, part: Part, value: Tensor) -> list[Any]:
        """The ops that write every copy."""

    @abc.abstractmethod
    def is_initialized(self) -> Tensor: ...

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
        return self.assign_part(part, value)

    def write_parts(self, source: Source) -> Any:
        writes = [write for part in self.copies for write in self.write_part(part, source)]
        return no_op("written", writes)

    def write(self, whole: Tensor) -> Any:
        return self.write_parts(lambda part, _: slicing.cut(whole, self.dims, part))


class HandleStorage(Storage):
    """A handle for each slice on each device. Mesh devices that are folded together share one.

    Args:
        name: The variable's name.
        distribution: Where the slices go.
        only_handle: The handle to use, if there is a single slice on a single device.
    """

    def __init__(self, name: str, distribution: Distribution, only_handle: Tensor = None) -> None:
        super().__init__(name, distribution)
        places = list(zip(parts_of(self.dims, distribution.mesh), distribution.devices))
        # The mesh devices that write a handle: the first of those that share it.
        owners = {place: number for number, place in reversed(list(enumerate(places)))}
        self.owners = dict.fromkeys(sorted(owners.values()))
        handles = [only_handle]
        if only_handle is None:
            names = [f"{name}_slice_{number}" for number in self.owners]
            devices = [distribution.devices[number] for number in self.owners]
            handles = new_handles(names, devices, self.shape, self.dtype)
        for number, handle in zip(self.owners, handles):
            part, device = places[number]
            self.copies.setdefault(part, {})[device] = handle
        self.handles: Sequence[Tensor] = [self.copies[part][device] for part, device in places]

    def read_part(self, part: Part) -> Tensor:
        device, handle = next(iter(self.copies[part].items()))
        return read(handle, self.dtype, device)

    def assign_part(self, part: Part, value: Tensor) -> list[Any]:
        return assign_all(self.copies[part], value)

    def is_initialized(self) -> Tensor:
        """Asks one copy of each part; all copies are only ever written together."""
        handles = [next(iter(copies.values())) for copies in self.copies.values()]
        answers = [has_value(handle) for handle in handles]
        return tf.reduce_all(answers) if len(answers) > 1 else answers[0]
