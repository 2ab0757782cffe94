"""Remembers the steps that earlier requests were compiled to, so that later ones can use them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshipu.backends.tensorflow.passes import PASSES
from meshipu.backends.tensorflow.passes.request import Parts, Request
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.repeats import Repeats
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, Origin, Phase, free_values
from meshipu.ir.program import Needs, Program, makers_of, needed
from meshipu.ir.types import Value
from meshipu.passes import fusible
from meshipu.passes.running import run

# What is picked out of a value is at least this many times smaller.
_PICKED = 16


@dataclass(eq=False)
class Step:
    """An instruction that the executor runs on every device, and where its inputs come from."""

    instruction: Instruction
    feeds: tuple["Port | Value", ...]
    position: int


class Port(NamedTuple):
    """One output of a step."""

    step: Step
    output: int


def steps_for(ports: Iterable[Port | Value]) -> list[Step]:
    """The steps that `ports` depend on, in an order in which they can run."""
    found: set[Step] = set()
    pending = list(ports)
    while pending:
        port = pending.pop()
        if isinstance(port, Port) and port.step not in found:
            found.add(port.step)
            pending += port.step.feeds
    return sorted(found, key=lambda step: step.position)


class Schedule:
    """The steps of one program, planned as its results are asked for.

    Attributes:
        reads: One step reads all variables, so that every write can be ordered after every read.
    """

    def __init__(self, program: Program, rewrites: Rewrites) -> None:
        self.program, self.rewrites = program, rewrites
        self.repeats = Repeats(program.mesh if rewrites.shares_updates else None)
        self._ports: dict[Value, Port] = {}
        self._parts: Mapping[Value, Parts] = {}
        self._needs: Mapping[Value, Needs] = {}
        self._sums: dict[Value, list[Instruction]] = {}
        self._writes: dict[ops.Write, Port] = {}
        self._inner: dict[Block, Schedule] = {}
        self._count = 0
        reads = {
            variable: x
            for y in program.instructions
            if isinstance(y.op, ops.Read)
            for variable, x in zip(y.op.variables, y.outputs)
        }
        self.variables = tuple(reads)
        read = Instruction(ops.Read(self.variables), (), tuple(reads.values()), Origin("read"))
        self.reads = self._add(read)

    def provide(self, request: Program) -> list[Port | Value]:
        """Returns where each result comes from. Literals and parameters stand for themselves."""
        if any(x.literal is None and x not in self._ports for x in request.results):
            self._plan(request)
        return self.ports(request.results)

    def ports(self, values: Iterable[Value]) -> list[Port | Value]:
        """Where values that have been provided come from."""
        return [self._ports.get(x, x) for x in values]

    def steps(self, request: Program) -> list[Instruction]:
        return [step.instruction for step in steps_for(self.provide(request))]

    def inside(self, block: Block) -> "Schedule":
        """The schedule of a task, a branch or a part of a loop."""
        if block not in self._inner:
            parameters = (*block.parameters, *block.captures())
            program = Program(block.instructions, block.results, parameters, self.program.mesh)
            self._inner[block] = Schedule(program, self.rewrites)
        return self._inner[block]

    def steps_inside(self, block: Block) -> list[Instruction]:
        inner = self.inside(block)
        return inner.steps(inner.program)

    def _plan(self, program: Program) -> None:
        ports, wanted, step = self._ports, program.results, program.step
        for y in step if self._writes else ():
            if isinstance(y.op, ops.Write) and y.op in self._writes:
                ports[y.output] = self._writes[y.op]
        parts = {x: y for x, y in self._parts.items() if ports.keys() >= set(y.values)}
        known = ports.keys() | parts.keys()
        source = [x for y in program.instructions for x in self._sums.get(y.outputs[0], [y])]
        work = needed(source, wanted, known)
        if self.rewrites.tiles and (lookups := _lookups(step, work)):
            wanted = (*wanted, *lookups)
            work = needed(source, wanted, known)
        # An instruction runs again for an output that its step did not hand out.
        planned, made = set(work), makers_of(work)
        at_hand = (x for x in ports if x not in made)
        rest = [other for other in step if other not in planned]
        request = Request(
            tuple(work),
            wanted,
            (*at_hand, *(x for x in free_values(work, wanted) if x not in known)),
            program.mesh,
            spare=frozenset(x for y in rest for x in y.inputs),
            expected=frozenset(
                x for y in rest if y.origin.phase == Phase.FORWARD for x in y.inputs
            ),
            compared=frozenset(fusible.compared(step)),
            needs=self._needs,
            parts=parts,
        )
        compiled = run(PASSES, request, self.rewrites)
        self._parts, self._needs = compiled.parts, compiled.needs
        for instruction in compiled.instructions:
            self._add(instruction)
        self._note_sums(compiled.ungrouped, planned)

    def _note_sums(
        self, instructions: Sequence[Instruction], given: Container[Instruction]
    ) -> None:
        """Fusion may dissolve a sum over lanes, such as a gradient. Its terms are still there."""
        for y in instructions:
            if y.op != ops.Map(Fn.ADD) or y in given or y.output in self._ports:
                continue
            if all(x in self._ports or x in self._sums for x in y.inputs):
                earlier = (z for x in y.inputs for z in self._sums.get(x, ()))
                self._sums[y.output] = [*dict.fromkeys(earlier), y]

    def _add(self, instruction: Instruction) -> Step:
        self._count += 1
        self.repeats.add(instruction)
        step = Step(instruction, tuple(self.ports(instruction.inputs)), self._count)
        self._ports.update((x, Port(step, i)) for i, x in enumerate(instruction.outputs))
        if isinstance(instruction.op, ops.Write):
            self._writes[instruction.op] = Port(step, 0)
        return step


def _lookups(program: Sequence[Instruction], work: Sequence[Instruction]) -> list[Value]:
    """What the rest of the program picks out of large results of `work`, as a loss does of logits.

    It costs next to nothing now, nor does the element-wise work that follows. In a step of its
    own, it would keep the result waiting in memory.
    """
    planned = set(work)
    large = {
        x
        for instruction in work
        if instruction.op.is_pure
        for x in instruction.outputs
        if x.size >= fusible.LARGE
    }
    at_hand = {x for instruction in work for x in (*instruction.inputs, *instruction.outputs)}
    small = max(fusible.LARGE, max((x.size for x in large), default=0) // _PICKED)
    found: dict[Value, None] = {}
    for other in program:
        may_pick = other not in planned and isinstance(other.op, ops.Gather | ops.Map)
        if not may_pick or other.output.size >= small:
            continue
        if all(x in at_hand or x.literal is not None for x in other.inputs):
            at_hand.add(other.output)
            picks = isinstance(other.op, ops.Gather) and other.inputs[0] in large
            if picks or not found.keys().isdisjoint(other.inputs):
                found[other.output] = None
    return list(found)
