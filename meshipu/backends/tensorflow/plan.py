"""A program's schedule, with the back end's terms for what it costs."""

from collections.abc import Iterable, Sequence

from meshipu.backends import Prediction
from meshipu.backends.tensorflow.cost.footprint import ALLOCATOR_SLACK, Footprint
from meshipu.backends.tensorflow.cost.kernels import kernels_of
from meshipu.backends.tensorflow.cost.timing import Timer
from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.cost.clock import Clock
from meshipu.cost.room import Kernel
from meshipu.cost.traffic import Collective, traffic
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Program


class StepPlan(Schedule):
    """A `Plan`. Its costs are those of the very steps that the executor emits."""

    def prepare(self, request: Program) -> None:
        self.provide(request)

    def traffic(self, request: Program) -> list[Collective]:
        return traffic(request, self.steps(request), self.steps_inside)

    def predict(self, request: Program, writes: Sequence[Instruction], clock: Clock) -> Prediction:
        steps = [*self.steps(request), *writes]
        timing = Timer(clock, self).time(steps, self.traffic(request))
        peaks = Footprint(clock, self).peaks(steps, request.results)
        return Prediction(timing, peaks, ALLOCATOR_SLACK)

    def kernels(self, request: Program) -> Iterable[Sequence[Kernel]]:
        return kernels_of(self.steps(request), request.results, self)
