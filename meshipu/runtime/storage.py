"""The slices that hold one variable's value, each on its own device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.variables import SaveableObject, SaveSpec, assign_all, new_handles
from meshipu.plan.layout import Mesh
from meshipu.plan.program import Dims
from meshipu.runtime import slicing
from meshipu.runtime.functions import Tensor
from meshipu.runtime.slicing import Part

# TensorFlow's checkpoint reader can reassemble slices of these types only.
_SLICEABLE = frozenset(
    {"bfloat16", "bool", "float32", "float64", "int8", "int32", "int64", "uint8"}
)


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
        with tf.device(device):
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.dtype)

    def read(self, dtype: Any) -> Tensor:
        """The whole value."""
        slices = {part: self.read_part(part) for part in self.copies}
        return tf.cast(slicing.join(slices, self.dims), dtype)

    def write_parts(self, source: Callable[[Part, str], Tensor]) -> Any:
        """Writes every copy. `source(part, device)` gives a padded slice, of any type."""
        writes = []
        for part, copies in self.copies.items():
            value = source(part, next(iter(copies)))
            value = value if value.dtype == self.dtype else tf.cast(value, self.dtype)
            writes += assign_all(copies, value)
        with tf.control_dependencies(writes):
            return tf.no_op("written")

    def write(self, whole: Tensor) -> Any:
        return self.write_parts(lambda part, _: slicing.cut(whole, self.dims, part))

    def is_initialized(self) -> Tensor:
        """Asks one copy of each part; all copies are only ever written together."""
        handles = [next(iter(copies.values())) for copies in self.copies.values()]
        answers = [tf.raw_ops.VarIsInitializedOp(resource=handle) for handle in handles]
        return tf.reduce_all(answers) if len(answers) > 1 else answers[0]


class StorageSaveable(SaveableObject):
    """Saves each distinct part once, without padding, as a slice of the whole tensor."""

    def __init__(self, storage: Storage, name: str, dtype: Any, owner: Any) -> None:
        self._storage = storage
        dims = storage.dims
        self._parts = [part for part in storage.copies if all(slicing.spans(dims, part)[1])]
        device = tf.DeviceSpec.from_string(storage.distribution.devices[0])
        host = device.replace(device_type="CPU", device_index=0).to_string()

        def part_spec(part: Part) -> Any:
            def read() -> Tensor:
                return tf.cast(slicing.trim(storage.read_part(part), dims, part), dtype)

            shape = " ".join(str(dim.size) for dim in dims)
            extents = ":".join(f"{start},{n}" for start, n in zip(*slicing.spans(dims, part)))
            return SaveSpec(read, f"{shape} {extents}", name, dtype, host)

        if len(self._parts) > 1 and dtype.name in _SLICEABLE:
            specs = [part_spec(part) for part in self._parts]
        else:
            specs = [SaveSpec(lambda: storage.read(dtype), "", name, dtype, host)]
        super().__init__(owner, specs, name)

    def restore(self, restored_tensors: Sequence[Tensor], restored_shapes: Any) -> Any:
        """Takes a tensor for each spec, or one whole tensor as `init_from_checkpoint` gives."""
        storage, dims = self._storage, self._storage.dims
        if len(restored_tensors) == 1:
            (whole,), shape = restored_tensors, [dim.size for dim in dims]
            if restored_shapes is not None:
                whole = tf.reshape(whole, shape)
            return storage.write(tf.ensure_shape(whole, shape, name="shape_in_checkpoint"))
        saved: Mapping[Part, Tensor] = dict(zip(self._parts, restored_tensors))

        def source(part: Part, device: str) -> Tensor:
            if part not in saved:
                return tf.zeros(storage.shape, storage.dtype)
            return slicing.pad(saved[part], dims, part)

        return storage.write_parts(source)
