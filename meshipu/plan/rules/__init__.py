"""How each kind of instruction runs on a mesh."""

from collections.abc import Sequence

from meshipu.plan.layout import Layout
from meshipu.plan.partition import Partition, Rule
from meshipu.plan.program import Instruction
from meshipu.plan.rules import arithmetic, convolution, effects, movement

RULES: dict[str, Rule] = {
    "accumulate": arithmetic.accumulate,
    "after": effects.after,
    "arrange": movement.arrange,
    "call": effects.call,
    "check": effects.check,
    "contract": arithmetic.contract,
    "conv": convolution.convolve,
    "conv_filter": convolution.convolve,
    "conv_input": convolution.convolve,
    "cumsum": arithmetic.cumsum,
    "foreign": effects.by_the_layout,
    "gather": arithmetic.gather,
    "key": effects.source,
    "loop": Partition.loop_rule,
    "map": arithmetic.elementwise,
    "micro_batch": effects.source,
    "print": effects.print_values,
    "read": effects.source,
    "reduce": arithmetic.reduce,
    "rename": movement.rename,
    "reshape": movement.reshape,
    "scatter": arithmetic.scatter,
    "top_k": arithmetic.top_k,
    "window": movement.window,
    "write": effects.by_the_layout,
}


def partition(program: Sequence[Instruction], layout: Layout) -> Partition:
    """Derives the local program of a layout."""
    return Partition(program, layout, RULES)
