"""The passes that turn a whole program into what each device runs, whatever the back end.

Each is a function from a program to a program, which returns the same one if it has no work.
"""

from meshipu.ir.program import Program, needed
from meshipu.passes.memory.gathering import gather_weights_late
from meshipu.passes.memory.rematerialization import rematerialize
from meshipu.passes.options import Context
from meshipu.passes.overlap import reduce_early
from meshipu.passes.partition import partition
from meshipu.passes.pipeline.forming import form_pipelines
from meshipu.passes.pipeline.micro_batches import split_batch
from meshipu.passes.pipeline.stages import assign_stages
from meshipu.passes.pipeline.totals import merge_totals
from meshipu.passes.running import run


def eliminate_dead_code(program: Program, context: Context) -> Program:
    """Drops what no result needs."""
    kept = needed(program.instructions, program.results)
    return program if len(kept) == len(program.instructions) else program.with_instructions(kept)


# These decide alike whichever results are asked for, so a front end may run them only once.
LAYOUT_PASSES = (
    split_batch,  # One micro-batch's work, and its totals.
    partition,  # One device's slices, with masks and collectives.
    assign_stages,  # Each instruction's pipeline stage.
    rematerialize,  # Activations are computed again going backward.
    reduce_early,  # Gradients travel while earlier layers compute theirs.
    gather_weights_late,  # Sharded weights are whole only around their uses.
    merge_totals,  # One sum over micro-batches for each weight.
)
PASSES = (
    *LAYOUT_PASSES,
    form_pipelines,  # Micro-batches follow a timetable.
    eliminate_dead_code,
)


def compile_program(program: Program, context: Context) -> Program:
    """Returns the local program that computes the results of a whole one."""
    return run(PASSES, program, context)
