"""The back end that adds a local program's ops to a TensorFlow graph, for every device.

`passes` and `cost` need no TensorFlow.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from meshipu.backends import Devices, Executable, Plan
from meshipu.backends.tensorflow.passes.bands import band_attention
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.plan import StepPlan
from meshipu.cost.hardware import Hosting
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol
from meshipu.passes.caches import overwrite_caches
from meshipu.passes.options import Context
from meshipu.passes.row_writes import gather_rows, write_rows
from meshipu.passes.running import run

if TYPE_CHECKING:
    from meshipu.runtime.storage import Storage


class TensorFlowBackend:
    """A `Backend`."""

    name = "tensorflow"

    def prepare(self, whole: Program, context: Context) -> Program:
        return run([band_attention, gather_rows], whole, context)

    def optimize(self, program: Program, context: Context) -> Program:
        return run([write_rows, overwrite_caches], program, context)

    def plan(self, program: Program, hosting: Hosting | None = None) -> Plan:
        return StepPlan(program, Rewrites.for_hosting(hosting) if hosting else Rewrites())

    def expect(self, devices: int) -> None:
        """Each session has devices of its own."""

    def assign(self, mesh: Mesh, named: Sequence[str] | None, config: Any) -> list[str]:
        from meshipu.runtime.devices import assign_devices

        return assign_devices(mesh, named, config)

    def spread(self, mesh: Mesh, order: Sequence[str]) -> list[str]:
        from meshipu.runtime.devices import spread

        return spread(mesh, order)

    def needed_in_session(self, devices: Sequence[str]) -> Sequence[str]:
        return devices

    @property
    def storage(self) -> type["Storage"]:
        from meshipu.runtime.storage import HandleStorage

        return HandleStorage

    def load(
        self,
        program: Program,
        devices: Devices,
        symbols: Mapping[Symbol, Any],
        seed: int = 0,
        trains: bool = False,
    ) -> Executable:
        from meshipu.backends.tensorflow.executor import Executor  # It loads TensorFlow.

        return Executor(program, devices, symbols, seed, trains)
