"""What requests cost, from the very parts that a `Step` compiles."""

from collections.abc import Iterator, Sequence

from meshipu.backends import Prediction
from meshipu.backends.xla import levels
from meshipu.backends.xla.cost import fusion
from meshipu.backends.xla.cost.footprint import Footprint
from meshipu.backends.xla.cost.timing import Timer
from meshipu.cost import room
from meshipu.cost.clock import Clock, Load, Passes
from meshipu.cost.traffic import Collective, traffic
from meshipu.ir import ops
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.program import Program, makers_of, needed


class CompiledPlan:
    """A `Plan`. Each request is compiled by itself, so it remembers nothing."""

    def prepare(self, request: Program) -> None:
        pass

    def traffic(self, request: Program) -> list[Collective]:
        return traffic(request, _work(request), _work)

    def predict(self, request: Program, writes: Sequence[Instruction], clock: Clock) -> Prediction:
        on_cpu, stages = bool(clock.hardware.shared_cores), clock.mesh.stages
        given, homes = {x for write in writes for x in write.inputs}, levels.homes_of(request)
        instructions = [*_work(request), *writes]
        makers = makers_of(instructions)
        results = {x: makers[x].place for x in request.results if x in makers and x not in given}
        updates = levels.updates_of(instructions, homes)
        timer, memory = Timer(clock), Footprint(clock.hardware, homes.values())
        loads, pipelines = [Load() for _ in range(stages)], []
        for level in levels.cut(instructions, results, updates, stages > 1):
            for place, work in level.work.items():
                function = fusion.of_work(work, on_cpu)
                loads[place].add(timer.call(function))
                memory.call(function, place)
            for instruction in level.pipelines:
                op = instruction.op
                assert isinstance(op, ops.Pipeline)
                blocks = {task: op.work[task].block for task in op.timetable.tasks}
                tasks = {x: fusion.of_blocks([y], 1, on_cpu) for x, y in blocks.items()}
                passes = {task: timer.call(function) for task, function in tasks.items()}
                pipelines.append(Passes(op, instruction.inputs[0].literal, passes))
                memory.pipeline(instruction, op, tasks)
            memory.drop(level.spent)
        sent = self.traffic(request) if stages > 1 else []
        return Prediction(clock.add_up(loads, [*pipelines, *timer.pipelines], sent), memory.peaks)

    def kernels(self, request: Program) -> Iterator[list[room.Kernel]]:
        """Whatever XLA fuses, the operands and the results of products lie in memory."""
        work = _work(request)
        pipelines = (x.op for x in work if isinstance(x.op, ops.Pipeline))
        for own in work, *(_work(x.block) for op in pipelines for x in op.work.values()):
            stored = {x for y in own if isinstance(y.op, fusion.PRODUCTS) for x in y.values}
            making = (ops.Map, *fusion.PRODUCTS)
            yield [
                room.Kernel(
                    x.inputs,
                    x.outputs,
                    {y: y.bytes for y in x.outputs if y in stored and isinstance(x.op, making)},
                )
                for x in own
            ]


def _work(part: Program | Block) -> list[Instruction]:
    return needed(part.instructions, part.results)
