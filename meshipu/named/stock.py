"""Our mesh and lowering, as a program written for stock Mesh TensorFlow expects to find them."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat import tpu
from meshipu.compat.internals import exporting, grappler, sessions
from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import LayoutWarning
from meshipu.ir.layout import axes_text, read_axes
from meshipu.ir.types import entries
from meshipu.named.lowering import Lowering
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.translation import dims_of
from meshipu.passes.partition.sharding import place

_LOG = logging.getLogger("meshipu")

PlacementMeshImpl = mtf.placement_mesh_impl.PlacementMeshImpl
SimdMeshImpl = mtf.simd_mesh_impl.SimdMeshImpl


class StockMeshImpl(MeshImpl):
    """Takes `PlacementMeshImpl`'s arguments. Empty device names mean those of any new session."""

    def __init__(self, shape: Any, layout: Any, devices: Sequence[str] | None = None) -> None:
        config = None
        if devices is None or (not isinstance(devices, str) and not any(devices)):
            devices = None
            if not tf.executing_eagerly_outside_functions():
                config = tf.ConfigProto(device_count={"CPU": sessions.CPU_DEVICES})
        shape = mtf.convert_to_shape(shape)
        super().__init__(shape, _usable_rules(shape, layout), devices, session_config=config)


def _usable_rules(shape: Any, layout: Any) -> list[tuple[str, str]]:
    """Programs keep one layout for all their meshes, and stock skips rules for absent axes."""
    rules = sorted(mtf.convert_to_layout_rules(layout)._pairs)
    axes = shape.dimension_names
    absent = [(name, text) for name, text in rules if not set(read_axes(text)) & set(axes)]
    skipped = ", ".join(f"'{name}:{text}'" for name, text in absent)
    if skipped and shape.size > 1:
        message = f"The mesh's axes are {', '.join(axes)}, so these rules split nothing: {skipped}."
        warnings.warn(message, LayoutWarning, stacklevel=3)
    return [
        (name, axes_text(axis for axis in read_axes(text) if axis in axes))
        for name, text in rules
        if (name, text) not in absent
    ]


class StockLowering(Lowering):
    """Adds the attributes that `mtf.Lowering` fills in. Their ops are made when looked up."""

    def __init__(self, graph: Any, mesh_to_impl: Mapping[Any, Any], *args: Any, **kwargs: Any):
        ours = {impl: _as_ours(impl) for impl in mesh_to_impl.values()}
        if exporting.in_progress.get():
            ours = {given: _for_a_server(impl, graph) for given, impl in ours.items()}
        meshes = {mesh: ours[impl] for mesh, impl in mesh_to_impl.items()}
        super().__init__(graph, meshes, *args, **kwargs)
        grappler.mark_lowered()
        assignments = [op for op in graph.operations if isinstance(op, mtf.Assign)]
        self.operations = _OnDemand(assignments, self.lowered_operation)
        self.variables = _OnDemand(graph.all_variables, lambda v: _LaidOutVariable(self, v))
        self._counters: list[tuple[str, int]] = []
        for op in graph.operations:
            for x in op.outputs:
                self.add_counter(f"output/{type(op).__name__}", self.laid_out_size(x))
                self.add_counter(f"output_unique/{type(op).__name__}", int(x.size))

    def laid_out_size(self, tensor: Any) -> int:
        """The entries in all slices, with the padding of an uneven split."""
        plan = self.mesh_impl(tensor).plan
        return plan.mesh.size * entries(tuple(place(plan, dims_of(tensor)).values()))


class _OnDemand(Mapping[Any, Any]):
    def __init__(self, keys: Sequence[Any], make: Callable[[Any], Any]) -> None:
        self._keys, self._make = dict.fromkeys(keys), make

    def __getitem__(self, key: Any) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._make(key)

    def __contains__(self, key: Any) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class _LaidOutVariable:
    def __init__(self, lowering: Lowering, variable: Any) -> None:
        self._lowering, self._variable = lowering, variable

    @property
    def laid_out_tensor(self) -> Any:
        return self._lowering.tensors[self._variable.value]

    @property
    def copy_master_to_slices(self) -> Any:
        return self._lowering.copy_masters_to_slices()

    @property
    def copy_slices_to_master(self) -> Any:
        return self._lowering.copy_slices_to_masters()


def _as_ours(impl: Any) -> MeshImpl:
    """A stock mesh may have been made before the activation."""
    if isinstance(impl, MeshImpl):
        return impl
    return StockMeshImpl(impl.shape, impl.layout_rules, impl.devices)


def _for_a_server(impl: MeshImpl, graph: Any) -> MeshImpl:
    """A server has one device. Only a program that hands in slices needs its mesh there."""
    if any(isinstance(op, mtf.ImportLaidOutTensorOperation) for op in graph.operations):
        return MeshImpl(impl.shape, impl.layout_rules, ["cpu:0"], backend="tensorflow")
    return MeshImpl([], [], ["cpu:0"], backend="tensorflow")


def placement_mesh(cls: type, /, *args: Any, **kwargs: Any) -> MeshImpl | None:
    return object.__new__(StockMeshImpl) if cls is PlacementMeshImpl else None


def simd_mesh(cls: type, /, *args: Any, **kwargs: Any) -> MeshImpl | None:
    # `copy` and `pickle` allocate without arguments.
    return _off_the_tpu(*args, **kwargs) if cls is SimdMeshImpl and (args or kwargs) else None


def _off_the_tpu(
    shape: Any,
    layout: Any,
    devices: Any = None,
    device_assignment: Any = None,
    logical_to_physical: Any = None,
    allreduce_in_bfloat16_max_group_size: Any = None,
) -> MeshImpl | None:
    """Stock ignores `devices` too, and the last two arguments describe a TPU's network."""
    return None if tpu.is_in_use(device_assignment) else StockMeshImpl(shape, layout)


def lowering(
    cls: type, /, graph: Any = None, mesh_to_impl: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Leaves the lowering to stock if the program has classes of its own, or a TPU."""
    if issubclass(cls, Lowering) or not isinstance(mesh_to_impl, Mapping) or not mesh_to_impl:
        return None
    kinds = {cls, *(type(x) for x in mesh_to_impl.values() if not isinstance(x, MeshImpl))}
    others = kinds - {mtf.Lowering, PlacementMeshImpl}
    if not others:
        return object.__new__(StockLowering)
    if SimdMeshImpl not in others:
        _LOG.warning(
            "%s is the program's own class, so stock Mesh TensorFlow lowers this graph, at its "
            "speed and with its limits.",
            min(kind.__name__ for kind in others),
        )
    return object.__new__(cls)
