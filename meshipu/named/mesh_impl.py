"""A mesh of logical devices, with the rules that split dimensions over it."""

import copy
import logging
import typing
from collections.abc import Container, Sequence
from typing import Any

from meshipu.backends import Transport, choice
from meshipu.compat.internals import exporting
from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import LayoutError
from meshipu.ir.layout import Layout, Pairs
from meshipu.runtime.devices import goes_to_workers

_LOG = logging.getLogger("meshipu")
_SLOW_TO_BUILD = 256


class MeshImpl(mtf.placement_mesh_impl.PlacementMeshImpl):
    """Says how an `mtf.Mesh` is laid out, and on which devices.

    Args:
        shape: The mesh's axes, such as "replica:2,ipu:2". A dict, pairs or an `mtf.Shape` also do.
            An axis named "stage" cuts the model into the stages of a pipeline.
        layout: The rules, such as "batch:replica,hidden:ipu", in the same forms. "batch:a+b" splits
            one dimension over two axes.
        devices: Device names. By default these are the GPUs if there are any, else the CPU devices
            of the session. A mesh that has more devices is folded onto these.
        session_config: The `tf.ConfigProto` of the session that will run the graph, if it has one.
        transport: "auto" lets the CPU devices of one process reduce through shared memory. "ring"
            uses TensorFlow's ring all-reduce between all devices.
        backend: "tensorflow" or "xla". By default it is "xla" where JAX finds an accelerator.

    Raises:
        LayoutError: If the mesh shape or a device is wrong. Problems of the rules wait for
            `Lowering`, which reports them together with those that only the graph reveals.
    """

    def __init__(
        self,
        shape: Pairs,
        layout: Pairs,
        devices: Sequence[str] | None = None,
        *,
        session_config: Any = None,
        transport: Transport = "auto",
        backend: str | None = None,
    ) -> None:
        if isinstance(layout, mtf.LayoutRules):
            layout = sorted(layout._pairs)
        self.plan, self.problems = Layout.read(shape, layout)
        if transport not in typing.get_args(Transport):
            raise LayoutError(f"Unknown transport {transport!r}. Use 'auto' or 'ring'.")
        mesh, self.transport = self.plan.mesh, transport
        if mesh.size > _SLOW_TO_BUILD:
            _LOG.warning("Mesh '%s' has %d devices; building will take minutes.", mesh, mesh.size)
        self.is_spread = goes_to_workers(devices)
        if self.is_spread and transport == "ring":
            raise LayoutError("Transport 'ring' works within one process. On workers, use 'auto'.")
        self._asked = choice.check(backend), devices, session_config
        names_cpus = any("cpu" in str(device).lower() for device in devices or ())
        if exporting.in_progress.get():  # The xla back end's ops work only in this process.
            backend = "tensorflow"
        self.backend = choice.resolve(backend, transport == "auto" and not names_cpus)
        self.move_to(self.backend.assign(mesh, devices, session_config))

    def on_backend(self, backend: str | None) -> "MeshImpl":
        """The same mesh on a back end, unless it has named another."""
        named, devices, config = self._asked
        if backend in (None, self.backend.name) or exporting.in_progress.get():
            return self
        if named:
            raise LayoutError(f"The MeshImpl is for the {named} back end, not {backend}. Drop one.")
        other = copy.copy(self)
        other.backend = choice.resolve(backend)
        other.move_to(other.backend.assign(self.plan.mesh, devices, config))
        return other

    def move_to(self, placed: list[str]) -> None:
        """Puts the mesh on these devices, given by their full names."""
        mesh = self.plan.mesh
        super().__init__(list(mesh.axes), list(self.plan.rules), placed)
        stages = mesh.groups(mesh.of_one_stage.sizes)
        self.stage_devices = [tuple(placed[number] for number in stage) for stage in stages]

    def part(self, stage: int, whole: Container[str]) -> "MeshImpl":
        """The devices that one pipeline stage has to itself, without the rules for some names."""
        rules = tuple(rule for rule in self.plan.rules if rule[0] not in whole)
        if len(self.stage_devices) == 1 and rules == self.plan.rules:
            return self
        part, mesh = copy.copy(self), self.plan.mesh.of_one_stage
        part.plan = Layout(mesh, rules)
        part.move_to(list(self.stage_devices[stage]))
        return part

    @classmethod
    def like(cls, impl: Any) -> "MeshImpl":
        """Our implementation of the same mesh as a stock one."""
        if isinstance(impl, cls):
            return impl
        if not isinstance(impl, mtf.MeshImpl):
            raise LayoutError(f"Map each mtf.Mesh to a meshipu.MeshImpl, not to {impl!r}.")
        return cls(impl.shape, impl.layout_rules, getattr(impl, "devices", None))
