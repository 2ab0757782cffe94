"""The XLA back end, as TensorFlow's sessions see it.

A graph holds only stand-ins: ops that have a `backends.xla` host write a part of a variable, read
one, or take a step. So specs, hooks and savers work as on the TensorFlow back end.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from meshipu.backends import Devices, Executable, Plan
from meshipu.backends.xla import passes
from meshipu.backends.xla.cost.plan import CompiledPlan
from meshipu.cost.hardware import Hosting
from meshipu.errors import import_extra
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol
from meshipu.passes.options import Context
from meshipu.passes.running import run

if TYPE_CHECKING:
    from meshipu.runtime.storage import Storage


class XlaBackend:
    """A `Backend`. Only running needs JAX."""

    name = "xla"

    def prepare(self, whole: Program, context: Context) -> Program:
        return run(passes.WHOLE_PASSES, whole, context)

    def optimize(self, program: Program, context: Context) -> Program:
        return run(passes.LAYOUT_PASSES, program, context)

    def plan(self, program: Program, hosting: Hosting | None = None) -> Plan:
        return CompiledPlan()

    def expect(self, devices: int) -> None:
        import_extra("jax", "xla", "The xla back end")
        from meshipu.backends.bridge.devices import start

        start(devices)

    def assign(self, mesh: Mesh, named: Sequence[str] | None, config: Any) -> list[str]:
        self.expect(mesh.size)
        from meshipu.backends.bridge import devices

        return devices.assign(mesh, named, config)

    def spread(self, mesh: Mesh, order: Sequence[str]) -> list[str]:
        from meshipu.backends.bridge import devices

        return devices.spread(mesh, order)

    def needed_in_session(self, devices: Sequence[str]) -> Sequence[str]:
        return ()

    @property
    def storage(self) -> type["Storage"]:
        from meshipu.backends.bridge.storage import HostStorage

        return HostStorage

    def load(
        self,
        program: Program,
        devices: Devices,
        symbols: Mapping[Symbol, Any],
        seed: int = 0,
        trains: bool = False,
    ) -> Executable:
        from meshipu.backends.bridge.executable import Executable

        return Executable(program, self.plan(program), devices, symbols, seed)
