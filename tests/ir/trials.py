"""Checks that passes leave a program well formed, and its answer as it was."""

import contextlib
import itertools
import warnings
from dataclasses import replace
from unittest import mock

import hypothesis
import numpy as np

from meshipu.backends.tensorflow import TensorFlowBackend
from meshipu.backends.tensorflow.passes import PASSES as REQUEST_PASSES
from meshipu.backends.tensorflow.passes import lanes, steps, tiles
from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.errors import LayoutError, LayoutWarning
from meshipu.ir import ops
from meshipu.ir.interpreter import interpret
from meshipu.ir.verifier import verify
from meshipu.passes import LAYOUT_PASSES, PASSES, form_pipelines, fusible, row_writes
from meshipu.passes.running import observing, run


def for_random(examples, check, *strategies):
    """Calls `check` on the same random examples every time, and joins the sets that it returns."""
    names = set()

    @hypothesis.settings(
        derandomize=True,
        max_examples=examples,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(hypothesis.strategies.tuples(*strategies))
    def trial(arguments):
        names.update(check(*arguments))

    trial()
    return names


def check_passes(case, passes=PASSES):
    """Checks the program after each pass. Returns the names of those that changed it."""
    verify(case.program)
    expected, changed = interpret(case.program, case.symbols), set()
    assert all(np.isfinite(x).all() for x in (*expected.results, *expected.written.values()))
    program = case.program
    for each in passes:
        with _blaming(each.__name__):
            before, program = program, _compile([each], program, case.context)
            if program is not before:
                _check(program, case.symbols, expected)
        if _outline(program) != _outline(before):
            changed.add(each.__name__)
    return changed


def check_back_end(case, rewrites, tile, forward_first):
    """As `check_passes`, for the TensorFlow back end's, which see one request at a time.

    Args:
        tile: The most entries that a tile should have.
        forward_first: Whether the step is planned after a request for its first result.
    """
    with _small_thresholds(tile):
        whole = TensorFlowBackend().prepare(case.program, case.context)
        local = _compile(LAYOUT_PASSES, whole, case.context)
        optimized = TensorFlowBackend().optimize(local, case.context)
        changed = {"write_rows"} if _outline(optimized) != _outline(local) else set()
        program = form_pipelines(optimized, case.context)
        expected = interpret(case.program, case.symbols)
        with _blaming("write_rows"):
            _check(program, case.symbols, expected)

        writes = [x for x in program.instructions if isinstance(x.op, ops.Write)]
        fetched = program.results[: -len(writes)]
        requests = [fetched[:1], [x for write in writes for x in write.inputs], fetched]
        schedule = Schedule(program, rewrites)
        done = [schedule.reads.instruction]
        for results in requests[not forward_first :]:
            request = program.with_results(results)
            changed |= _check_request(schedule, request, done, case.symbols)

        # All that the executor would run, with the steps inside of loops and pipelines.
        emitted = [*(_with_steps_inside(x, schedule) for x in done), *writes]
        with _blaming("the back end"):
            _check(program.with_instructions(emitted), case.symbols, expected)
    return changed


def _check_request(schedule, request, done, symbols):
    """Plans a request, which may use the steps that are `done`, and adds its own to them."""
    seen, changed = [], set()

    def as_made(request, rewrites):
        """Not for the verifier: it may use values that exist only as their lanes' parts."""
        seen.append(("", request))
        return request

    with (
        mock.patch(f"{Schedule.__module__}.PASSES", (as_made, *REQUEST_PASSES)),
        observing(lambda *pair: seen.append(pair)),
    ):
        schedule.provide(request)
    # Each device has its own indices of the rows that it writes, so there is no whole to compare.
    indices = {x for x in request.written if x.dtype.is_integer}
    request = request.with_results(x for x in request.results if x not in indices)
    expected = interpret(request, symbols)
    for (_, before), (name, after) in itertools.pairwise(seen):
        with _blaming(name):
            verify(after)
            outcome = interpret(request.with_instructions([*done, *after.instructions]), symbols)
            _assert_close(outcome.results, expected.results)
        if _outline(before) != _outline(after) or before.needs != after.needs:
            changed.add(name)
    done += seen[-1][1].instructions if seen else ()
    return changed


def _with_steps_inside(instruction, schedule):
    def planned(block):
        inner = schedule.inside(block)
        own = (_with_steps_inside(x, inner) for x in schedule.steps_inside(block))
        return replace(block, instructions=tuple(own))

    op = instruction.op
    if isinstance(op, ops.Pipeline):
        op = replace(op, work={t: x._replace(block=planned(x.block)) for t, x in op.work.items()})
    return replace(instruction, op=op.with_blocks([planned(block) for block in op.blocks]))


@contextlib.contextmanager
def _small_thresholds(tile):
    """Makes small tensors count as large."""
    with (
        mock.patch.multiple(fusible, LARGE=8),
        mock.patch.multiple(lanes, _HANDOVER=0),
        mock.patch.multiple(row_writes, LARGE_TABLE=0),
        mock.patch.multiple(steps, FUNCTION_BYTES=2048, BUCKET_BYTES=256),
        mock.patch.multiple(tiles, TILE=tile, GROWTH=0),
    ):
        yield


def _compile(passes, program, context):
    """Passes may refuse a case: too many sweeps or stages. That is tested with the front ends."""
    with warnings.catch_warnings(action="ignore", category=LayoutWarning):
        try:
            return run(passes, program, context)
        except LayoutError:
            hypothesis.reject()


def _check(program, symbols, expected):
    verify(program)
    outcome = interpret(program, symbols)
    _assert_close(outcome.results, expected.results)
    assert outcome.written.keys() == expected.written.keys()
    _assert_close([outcome.written[x] for x in expected.written], expected.written.values())
    printed = [sorted(x.printed, key=lambda line: line[0]) for x in (outcome, expected)]
    np.testing.assert_equal(*printed)


def _assert_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert np.allclose(x, y, rtol=1e-9, atol=1e-9), f"{x}\nis not\n{y}"


def _outline(program):
    """Equal for two programs if one only copies the other's instructions."""
    return [
        (x.op, x.place, x.turn, x.lane, [y.dims for y in x.values]) for x in program.instructions
    ]


@contextlib.contextmanager
def _blaming(name):
    try:
        yield
    except Exception as error:
        error.add_note(f"The pass at fault: {name}.")
        raise
