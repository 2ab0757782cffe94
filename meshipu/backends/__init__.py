"""What a back end does for a front end: it carries out local programs, and says what they cost.

A back end decides nothing about layout. Whoever runs a program may ask for any of its results, at
any time. So each *request* is that program with those results, or a program that was formed from
it, and requests share whatever values they have in common.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from meshipu.cost.clock import Clock, Timing
from meshipu.cost.hardware import Hosting
from meshipu.cost.room import Kernel
from meshipu.cost.traffic import Collective
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol, Value
from meshipu.passes.options import Context

if TYPE_CHECKING:
    from meshipu.runtime.storage import Storage

# One of the host framework's tensors for each device of the mesh.
Slices = Sequence[Any]
Transport = Literal["auto", "ring"]


class Devices(NamedTuple):
    """Where a program runs.

    Attributes:
        names: Those of one copy of the mesh, or of several places one after another.
        transport: "ring" has even the devices of one process send each other their sums.
    """

    names: Sequence[str]
    transport: Transport = "auto"


class Prediction(NamedTuple):
    """A request's time, and the most bytes that each place holds at once, besides its variables.

    Attributes:
        slack: What the allocator wastes, as a share of all that is held.
    """

    timing: Timing
    peaks: Mapping[int, int]
    slack: float = 0.0


class Plan(Protocol):
    """How a back end would carry out requests. It needs no devices, and runs nothing."""

    def prepare(self, request: Program) -> None:
        """Plans a request ahead of smaller ones, which can then use what it computes."""

    def traffic(self, request: Program) -> list[Collective]:
        """What it sends between devices, outside of loops."""

    def predict(self, request: Program, writes: Sequence[Instruction], clock: Clock) -> Prediction:
        """What it costs, together with the writes that its results go to."""

    def kernels(self, request: Program) -> Iterable[Sequence[Kernel]]:
        """Each part of its work that runs by itself, from which to bound its memory."""


class Execution(Protocol):
    """One run of a program. It computes each value at most once, when that is first needed."""

    def slices(self, request: Program) -> list[Slices]:
        """Those of the request's results."""

    def whole(self, value: Value, slices: Slices) -> Any:
        """Joins a value's slices into one tensor."""

    def commit(self, writes: Sequence[Instruction], inputs: Sequence[Slices]) -> tuple[Any, Any]:
        """Carries out `Write` instructions as one: nothing is written until all is ready.

        Args:
            inputs: The slices of all their inputs, in order, then of anything else to wait for.

        Returns:
            What the writes wait for, and what waits for them.
        """


class Executable(Protocol):
    """A program on its devices."""

    @property
    def plan(self) -> Plan: ...

    def start(
        self,
        outer: Callable[[Any], Any] | None = None,
        given: Mapping[Value, Slices] | None = None,
        is_last: Any = None,
    ) -> Execution:
        """Begins a run.

        Args:
            outer: Gives the tensor to use in place of one that a symbol stands for.
            given: The slices of the program's parameters.
            is_last: In a loop of runs, a tensor that says whether anyone will see this one's
                results.
        """


class Backend(Protocol):
    name: str

    def prepare(self, whole: Program, context: Context) -> Program:
        """Runs those of its own passes that come before any layout is applied."""

    def optimize(self, program: Program, context: Context) -> Program:
        """Runs those of its own passes that do not depend on the request."""

    def plan(self, program: Program, hosting: Hosting | None = None) -> Plan:
        """For some hardware, or else with nothing done for the sake of speed."""

    def expect(self, devices: int) -> None:
        """Is told of a mesh to come that is larger than the first."""

    def assign(self, mesh: Mesh, named: Sequence[str] | None, config: Any) -> list[str]:
        """Names a device for each of the mesh's, among the `named` ones or those at hand."""

    def spread(self, mesh: Mesh, order: Sequence[str]) -> list[str]:
        """The same on workers, such that the last axes of `order` are likeliest to share one."""

    def needed_in_session(self, devices: Sequence[str]) -> Sequence[str]:
        """Those of its devices that have to be the session's."""

    @property
    def storage(self) -> type["Storage"]:
        """What keeps a variable's slices."""

    def load(
        self,
        program: Program,
        devices: Devices,
        symbols: Mapping[Symbol, Any],
        seed: int = 0,
        trains: bool = False,
    ) -> Executable:
        """Readies a program to run.

        Args:
            symbols: What each stands for. A variable's is its `Storage`.
            seed: For its random keys.
            trains: If not, it may be exported, to run where only the standard kernels exist.
        """
