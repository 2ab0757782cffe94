"""A pipeline over several sites: a function for each task, which the host starts in turn.

Starting a function does not wait for it, so the sites work at the same time.
"""

import itertools
from collections.abc import Callable

import numpy as np

from meshipu.backends.xla.functions import Body, Function
from meshipu.backends.xla.memory import Memory
from meshipu.ir import ops, timetable
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import needed
from meshipu.ir.timetable import Task


class Pipeline:
    """Carries out one `ops.Pipeline` instruction. `define` makes a function for a place."""

    def __init__(self, instruction: Instruction, define: Callable[[Body, int], Function]) -> None:
        op = instruction.op
        assert isinstance(op, ops.Pipeline)
        self._instruction, self._op = instruction, op
        self.functions: dict[Task, Function] = {}
        for task in op.timetable.tasks:
            block = op.work[task].block
            if block.results:
                totals = dict(zip(block.results, block.parameters[1:]))
                body = Body(needed(block.instructions, block.results), block.results, totals)
                self.functions[task] = define(body, op.timetable.places[task[0]])
        self._last_uses = {x: task for task, own in self.functions.items() for x in own.inputs}
        # Tasks start in the order in which they would if each took as long as predicted.
        costs = {task: 1 + sum(x.cost for x in w.block.instructions) for task, w in op.work.items()}
        spans = timetable.simulate(op.timetable, instruction.inputs[0].literal, costs).spans
        spans = tuple(sorted((x for x in spans if x[:2] in self.functions), key=_start))
        self._moments = [list(own) for _, own in itertools.groupby(spans, _start)]

    def run(self, memory: Memory) -> None:
        work, (_, *initial), final = (
            self._op.work,
            self._instruction.inputs,
            self._instruction.outputs,
        )
        for task, function in self.functions.items():
            block, carried, _ = work[task]
            held = memory.fetch([initial[i] for i in carried], function.place)
            memory.store(block.parameters[1:], held, function.place)
        numbers = [work[task].block.parameters[0] for task in self.functions]
        batches = [
            Memory(memory.sites, dict.fromkeys(numbers, np.array(number)), memory)
            for number in range(self._instruction.inputs[0].literal)
        ]
        for moment in self._moments:
            # Between hosts a copy makes both sites wait, so all copies come before any task.
            starting = [((x.stage, x.phase), batches[x.micro_batch]) for x in moment]
            for task, batch in starting:
                batch.fetch(self.functions[task].inputs, self.functions[task].place)
            for task, batch in starting:
                self._start(task, batch, memory)
        for task, function in self.functions.items():
            block, carried, _ = work[task]
            held = memory.fetch(block.parameters[1:], function.place)
            memory.drop(block.parameters[1:])
            memory.store([final[i] for i in carried], held, function.place)

    def _start(self, task: Task, batch: Memory, memory: Memory) -> None:
        function = self.functions[task]
        made = function(batch.fetch(function.inputs, function.place))
        batch.drop(x for x in function.inputs if self._last_uses[x] == task)
        for x, array in zip(function.outputs, made):
            # Totals, and any fault, go on to the next micro-batch.
            lasting = function.replaced.get(x)
            (memory if lasting else batch).store([lasting or x], [array], function.place)


def _start(span: timetable.Span) -> float:
    return span.start
