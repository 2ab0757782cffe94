"""Predicts the kernels that XLA makes of one function's instructions.

An element-wise instruction is *dissolved* into the kernel that uses its result, which then never
lies in memory. If several kernels use it, each computes it again, provided that this is cheap and
reads no more than the result itself would take.
"""

import collections
from collections.abc import Iterator, Sequence

from meshipu.backends.xla.cost import order
from meshipu.backends.xla.cost.kernel import Function, Kernel
from meshipu.backends.xla.levels import Work
from meshipu.cost.clock import element_operations
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.program import needed
from meshipu.ir.types import Value

_DISSOLVING = ops.Arrange, ops.Iota, ops.Map, ops.Split, ops.Window
PRODUCTS = ops.Attending, ops.Contract, ops.Convolve
_ABSORBING = *_DISSOLVING, ops.Reduce
_PASSING_ON = ops.CheckRange, ops.Print, ops.Reshape


def of_work(work: Work, on_cpu: bool) -> Function:
    instructions, written = list(work.instructions), []
    made = {x for instruction in instructions for x in instruction.outputs}
    for target, (given, *_), home, _ in work.updates:
        if target.mode != ops.Mode.SET or given not in made:
            old = given if target.by_rows else home.value
            instructions.append(Instruction(ops.Map(Fn.ADD), (old, given), (old.twin(),)))
            given = instructions[-1].output
        written.append(given)
    return _fuse(instructions, [*work.results, *written], written, on_cpu)


def of_blocks(blocks: Sequence[Block], leading: int, on_cpu: bool) -> Function:
    """Each block carries values from one run to the next: its parameters after the `leading`."""
    instructions = [x for block in blocks for x in block.instructions]
    carried = [x for block in blocks for x, _ in zip(block.results, block.parameters[leading:])]
    results = [*carried, *blocks[-1].results]
    return _fuse(needed(instructions, results), results, carried, on_cpu)


def _fuse(
    instructions: Sequence[Instruction],
    results: Sequence[Value],
    in_place: Sequence[Value],
    on_cpu: bool,
) -> Function:
    instructions = list(_widened(instructions)) if on_cpu else instructions
    homes = dict(_homes(instructions, results, on_cpu))

    def home(x: Value) -> Value:
        while x in homes:
            x = homes[x]
        return x

    stored, kernels, reduced = set(map(home, results)), [], set[Value]()
    readers: dict[Value, dict[Kernel, None]] = collections.defaultdict(dict)
    for instruction in reversed(instructions):
        op = instruction.op
        inputs = [home(x) for x in instruction.inputs if x.literal is None]
        outputs = [home(x) for x in instruction.outputs]
        if isinstance(op, _PASSING_ON) or (inputs and inputs[0] is outputs[0]):
            continue
        own = readers.get(outputs[0], {})
        dissolves = isinstance(op, _DISSOLVING) and outputs[0] not in stored
        if dissolves and (len(own) < 2 or _is_worth_repeating(instruction)):
            readers.pop(outputs[0], None)
        else:
            kernels.append(Kernel(instruction, outputs, body=_body(op, on_cpu)))
            own = {kernels[-1]: None}
        if isinstance(op, _ABSORBING):
            operations = element_operations(instruction)
            for kernel in own:
                kernel.operations += operations
        # A CPU reduces with a library, which takes in only the last element-wise instruction.
        if not isinstance(op, _ABSORBING) or outputs[0] in reduced:
            stored.update(inputs)
        if on_cpu and isinstance(op, ops.Reduce):
            reduced.update(inputs)
        for x in inputs:
            readers[x].update(own)
    for x, own in readers.items():
        for kernel in own:
            kernel.reads.append(x)
    for kernel in kernels:
        if isinstance(kernel.root.op, ops.After | ops.Loop | ops.Pipeline):
            # Their results lie where their operands did, so the order counts.
            kernel.reads = [home(x) for x in kernel.root.inputs]
    made = {x for kernel in kernels for x in kernel.writes}
    inputs = [x for x in readers if x not in made]
    kernels = order.on_a_cpu(kernels[::-1]) if on_cpu else kernels[::-1]
    return Function(kernels, inputs, {x: home(x) for x in results}, set(map(home, in_place)))


def _widened(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """A CPU multiplies float32 copies. A left operand that it has to transpose gets another."""
    copies: dict[tuple[Value, bool], Value] = {}
    for instruction in instructions:
        if isinstance(instruction.op, ops.Contract) and instruction.inputs[0].dtype.bytes == 2:
            (left, right), result = instruction.inputs, instruction.output
            keys = (left, bool(left.dims) and left.dims[-1] in result.dims), (right, False)
            for key in (x for x in keys if x not in copies):
                copies[key] = Value(key[0].dims, result.dtype)
                yield instruction.beside(ops.Map(Fn.CAST), key[:1], [copies[key]])
            instruction = instruction.beside(
                instruction.op, map(copies.__getitem__, keys), [result]
            )
        yield instruction


def _homes(
    instructions: Sequence[Instruction], results: Sequence[Value], on_cpu: bool
) -> Iterator[tuple[Value, Value]]:
    """Values that take no memory of their own, each with the one that stands for it.

    An accelerator rounds a product to 16 bits as it writes it.
    """
    uses = collections.Counter(x for y in instructions for x in y.inputs)
    uses.update(results)
    products: set[Value] = set()
    for instruction in instructions:
        if isinstance(op := instruction.op, _PASSING_ON):
            yield instruction.output, instruction.inputs[0]
        elif isinstance(op, PRODUCTS) and not on_cpu:
            products.update(instruction.outputs)
        elif isinstance(op, ops.Map) and op.fn is Fn.CAST:
            x, y = instruction.values
            if x in products and uses[x] == 1 and y.bytes < x.bytes:
                yield x, y


def _is_worth_repeating(instruction: Instruction) -> bool:
    """To XLA, a random draw is a chain of cheap operations on integers."""
    op, size = instruction.op, instruction.output.size
    if isinstance(op, ops.Map) and op.fn.cost > 1 and not op.fn.is_random:
        return False
    return sum(x.size >= size and x.literal is None for x in instruction.inputs) <= 1


def _body(op: ops.AnyOp, on_cpu: bool) -> Function | None:
    if isinstance(op, ops.Pipeline):
        return of_blocks([op.work[task].block for task in op.timetable.tasks], 1, on_cpu)
    return of_blocks([op.body], 0, on_cpu) if isinstance(op, ops.Loop) else None
