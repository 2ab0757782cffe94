"""No pass changes the answer of a random program, as the interpreter computes it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import strategies as st

from meshipu.backends.tensorflow.passes import PASSES as REQUEST_PASSES
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import InvalidProgram
from meshipu.passes import PASSES, partition
from meshipu.passes.options import Options
from meshipu.passes.row_writes import write_rows
from tests.ir.random_programs import OPTIONS, cases, descent, embedding, features, tied_residual
from tests.ir.trials import check_back_end, check_passes, for_random

# How many times the usual number of programs to try.
EFFORTS = [1, pytest.param(10, marks=pytest.mark.full)]
REWRITES = st.builds(Rewrites, st.just(True), st.just(True), st.sampled_from([2, 3, 1]))
BACK_END = REWRITES, st.sampled_from([24, 8]), st.booleans()
PLAIN = {"stages": st.just(1), "options": st.just(Options())}
NO_WORK = "No program gave these passes work. Add a layer that does to random_programs.LAYERS."


def options_with(**chosen):
    return OPTIONS.map(lambda options: replace(options, **chosen))


def names(passes):
    return {each.__name__ for each in passes}


@pytest.mark.parametrize("effort", EFFORTS)
def test_every_pass_keeps_the_answer(effort):
    thrifty = options_with(micro_batches=2, recompute=True, shard_state="weights")
    changed = for_random(40 * effort, check_passes, cases())
    changed |= for_random(12 * effort, check_passes, cases(layers=[tied_residual], options=thrifty))
    assert not names(PASSES) - changed, NO_WORK


@pytest.mark.parametrize("effort", EFFORTS)
def test_every_pass_of_the_tensorflow_back_end_keeps_the_answer(effort):
    sparse = cases(starts=[embedding], optimizers=[descent], meshes=["", "x:2"], **PLAIN)
    changed = for_random(15 * effort, check_back_end, cases(), *BACK_END)
    changed |= for_random(15 * effort, check_back_end, sparse, *BACK_END)
    assert not names([*REQUEST_PASSES, write_rows]) - changed, NO_WORK


@pytest.mark.parametrize("effort", EFFORTS)
def test_rows_are_written_under_replicas_and_pipelines_too(effort):
    sparse = cases(starts=[embedding], optimizers=[descent], options=options_with(shard_state=None))
    assert "write_rows" in for_random(12 * effort, check_back_end, sparse, *BACK_END)


def test_write_rows_returns_the_same_program_if_it_has_no_work():
    def is_same(case):
        local = partition(case.program, case.context)
        return [write_rows(local, case.context) is local]

    assert for_random(3, is_same, cases(starts=[features], meshes=[""], **PLAIN)) == {True}


def forgets_masks(x):
    is_mask = x.op == ops.Map(Fn.SELECT) and any(dim.padded for dim in x.inputs[0].dims)
    is_mask = is_mask and x.inputs[1].dims == x.output.dims
    return x.beside(ops.After(), x.inputs[1:2], x.outputs) if is_mask else x


def forgets_sums(x):
    return replace(x, op=ops.After()) if isinstance(x.op, ops.AllReduce) else x


def adds_for_subtracting(x):
    if not isinstance(x.op, ops.Write):
        return x
    targets = tuple(target._replace(mode=ops.Mode.ADD) for target in x.op.targets)
    return replace(x, op=replace(x.op, targets=targets))


@pytest.mark.parametrize("fault", [forgets_masks, forgets_sums, adds_for_subtracting])
def test_a_faulty_pass_is_caught_and_named(fault):
    def faulty(program, context):
        return program.with_instructions(map(fault, program.instructions))

    def blame(case):
        try:
            check_passes(case, [partition, faulty])
        except (AssertionError, InvalidProgram, UserError) as error:
            return error.__notes__
        return []

    uneven = cases(optimizers=[descent], meshes=["x:3"], **PLAIN)
    assert for_random(10, blame, uneven) == {"The pass at fault: faulty."}


def test_none_of_this_loads_tensorflow():
    script = """
import sys
from tests.ir.test_passes import *

changed = for_random(3, check_passes, cases()) | for_random(3, check_back_end, cases(), *BACK_END)
assert {"partition", "form_steps"} <= changed, changed
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
