"""Tells why training has met a NaN or an infinity. It costs nothing until then.

A run resumes exactly, so the steps since the newest checkpoint are taken again, without saving.
The first that goes wrong is then computed once more with NumPy, from the same weights, batch and
random key. A layout never changes an answer, so that needs neither a mesh nor a back end.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import NonFiniteError
from meshipu.cost.room import of_process
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.interpreter.nonfinite import Cause, Kind, is_finite, trace
from meshipu.ir.interpreter.random import fold
from meshipu.ir.program import Program, every_instruction, needed
from meshipu.ir.types import Symbol, volume
from meshipu.runtime.random import key_from, stream_name

logger = logging.getLogger("meshipu")

# Twice the usual time between checkpoints. An unattended run must not repeat hours of work.
_MOST_SECONDS = 1200
# About as long, for NumPy: operations in products, and turns of its loop over a convolution.
_MOST_FLOPS, _MOST_TURNS = 1e14, 1e8


class Watched(NamedTuple):
    """A spec whose `train_op` takes one step, and what there is to see of that.

    Attributes:
        parts: What each mesh does.
        read: The whole value of each mtf variable.
    """

    spec: tf.estimator.EstimatorSpec
    parts: Sequence[Any]
    read: Mapping[Any, tf.Tensor]

    @classmethod
    def of(cls, spec: tf.estimator.EstimatorSpec, lowerings: Sequence[Any]) -> "Watched":
        for lowering in lowerings:
            lowering.copy_masters_to_slices()
        parts = [x for lowering in lowerings for x in lowering.step_behind(spec.loss)]
        variables = [v for part in parts for v in part.whole.variables]
        _require_small([x.losses for x in parts] + [x.writes for x in parts], variables)
        return cls(spec, parts, {v: tf.convert_to_tensor(v.get_master()) for v in variables})


class Resumed(NamedTuple):
    """A session at the newest checkpoint, which saves nothing.

    Attributes:
        held: What the first step must be fed.
    """

    session: tf.Session
    watched: Watched
    held: Mapping[tf.Tensor, Any]


class Stop(NamedTuple):
    """Where a run has stopped.

    Attributes:
        finite: The last step whose loss is known to be finite.
        saved: That of the newest checkpoint.
        seconds: The time since then.
    """

    step: int
    finite: int
    saved: int
    seconds: float


class _Untraceable(Exception):
    """Its text says why."""


Resume = Callable[[], contextlib.AbstractContextManager[Resumed]]


def explain(error: NonFiniteError, stop: Stop, resume: Resume) -> None:
    """Adds the cause to `error`, or else the reason why none was found."""
    try:
        if stop.seconds > _MOST_SECONDS:
            raise _Untraceable(
                f"that would repeat {stop.seconds / 60:.0f} minutes of training. Train again, "
                "with a checkpoint at least every 20 minutes"
            )
        logger.warning(
            "Training has met a NaN or an infinity. To find the cause, steps %d to %d are taken "
            "again; Ctrl-C skips this.",
            *(stop.saved + 1, stop.step),
        )
        # A step with a finite loss may have spoiled the weights. Rarely, an earlier one has.
        failure = _replay(resume, stop.finite - 1, stop.step) or _replay(resume, 0, stop.step)
        assert failure, "From the checkpoint on, no step goes unwatched."
        error.details = list(_report(failure))
    except KeyboardInterrupt:
        error.details = ["The cause was not traced: Ctrl-C was pressed."]
    except Exception as reason:  # Nothing may hide the error itself.
        logger.debug("Tracing failed.", exc_info=True)
        error.details = [f"The cause was not traced: {str(reason).strip().rstrip('.')}."]


class _Failure(NamedTuple):
    """The first step that went wrong.

    Attributes:
        programs: The whole programs of its loss, if that was not finite, or else of its writes.
        symbols: For each of those, what its symbols stood for, as `interpret` takes them.
        growth: The evidence, if any, that earlier steps had been diverging.
    """

    step: int
    programs: Sequence[Program]
    symbols: Sequence[Mapping[Symbol, Any]]
    keys: Sequence[Mapping[bool, int]]
    growth: str


def _replay(resume: Resume, first: int, last: int) -> _Failure | None:
    """Watches the steps after `first`. Returns None if an earlier one has spoiled a variable."""
    with resume() as (session, (spec, parts, read), held):
        inputs = [
            {x: part.whole.symbols[x] for x in _inputs(part.losses) | _inputs(part.writes)}
            for part in parts
        ]
        global_step, losses = tf.train.get_global_step(), list[float]()

        def take_step() -> Any:
            _, loss, given = session.run(
                [spec.train_op, spec.loss, inputs], None if losses else held
            )
            losses.append(float(loss))
            return given

        state, step = session.run(read), int(session.run(global_step))
        sound, largest = [v for v, x in state.items() if is_finite(x)], _largest(state)
        if step < first:
            del state
            for _ in range(first - step):
                take_step()
            state, step = session.run(read), first
            if not all(is_finite(state[v]) for v in sound):
                return None
        while step < last:
            given = take_step()
            if not math.isfinite(losses[-1]):
                programs = [x.losses for x in parts]
                break
            after = session.run(read)
            if not all(is_finite(after[v]) for v in sound):
                programs = [x.writes for x in parts]
                break
            state, step = after, step + 1
        else:
            raise _Untraceable("the same steps stayed finite when they were repeated")
        symbols = [_symbols(part.whole, own, state) for part, own in zip(parts, given)]
    keys = [_keys(part.seed, step) for part in parts]
    return _Failure(step + 1, programs, symbols, keys, _growth(losses[:-1], largest, state))


def _keys(seed: int, step: int) -> dict[bool, int]:
    """Those that a `RunCounter` gives to the first run of a step."""
    starts = {trains: key_from(seed, stream_name(trains)) for trains in (True, False)}
    with np.errstate(over="ignore"):
        return {x: int(fold(fold(np.uint64(key), step), 0)) for x, key in starts.items()}


def _inputs(program: Program) -> set[Symbol]:
    instructions = needed(program.instructions, program.results)
    return {x.op.tensor for x in instructions if isinstance(x.op, ops.Input)}


def _require_small(programs: Sequence[Program], variables: Sequence[Any]) -> None:
    flops = turns = 0.0
    for x in every_instruction(y for p in programs for y in needed(p.instructions, p.results)):
        if isinstance(x.op, ops.Foreign):
            raise _Untraceable(f"operation {x.origin.described} lowers itself")
        if isinstance(x.op, ops.Convolve):
            (_, kernel, response), rank = x.op.computes.sorted(x.values), len(x.op.strides)
            turns += volume(kernel.dims[:rank]) * volume(response.dims[-1 - rank : -1])
        flops += x.flops
    state = sum(v.size * v.slice_dtype.size for v in variables)
    # The variables are held before and after a step, besides the session's own.
    if flops > _MOST_FLOPS or turns > _MOST_TURNS or 4 * state > of_process().bytes:
        raise _Untraceable("a step is too large for one process. Try a smaller model or batch")


def _symbols(
    whole: Any, inputs: Mapping[Symbol, Any], state: Mapping[Any, Any]
) -> dict[Symbol, Any]:
    symbols = {**inputs, **{symbol: state[v] for v, symbol in whole.variables.items()}}
    for x in every_instruction(whole.program.instructions):
        if isinstance(x.op, ops.Call):
            symbols[x.op.function] = functools.partial(_call, whole.symbols[x.op.function])
    return symbols


def _call(function: Callable[..., Any], instruction: Instruction, *arrays: Any) -> Any:
    """Runs a user's TensorFlow function on whole arrays."""
    with tf.Graph().as_default(), tf.Session() as session:
        feeds = {tf.placeholder(x.dtype, x.shape): x for x in arrays}
        return session.run(function(instruction, *feeds), feeds)


def _largest(state: Mapping[Any, Any]) -> float:
    weights = (x for v, x in state.items() if v.trainable and x.size and is_finite(x))
    return max((float(np.abs(x).max()) for x in weights), default=0.0)


def _growth(losses: Sequence[float], largest: float, state: Mapping[Any, Any]) -> str:
    if losses and losses[-1] > 10 * max(abs(losses[0]), 1):
        return f"the loss had risen from {losses[0]:.3g} to {losses[-1]:.3g}"
    if (now := _largest(state)) > 100 * max(largest, 1):
        return f"the largest weight had grown from {largest:.3g} to {now:.3g}"
    return ""


def _report(failure: _Failure) -> Iterator[str]:
    room = int(of_process().bytes / 3)
    traced = (
        trace(program, symbols, key, room)
        for program, symbols, key in zip(failure.programs, failure.symbols, failure.keys)
    )
    if not (found := next(filter(None, traced), None)):
        raise _Untraceable(
            f"step {failure.step} goes wrong on the devices, but stays finite with NumPy"
        )
    (cause, variable), step = found, failure.step
    first = cause.source or cause
    if first.kind == Kind.DATA:
        yield f"In step {step} the data is not finite, at {first.origin.described}:"
    elif first.kind == Kind.VARIABLE:
        yield f"The variable {first.origin.described} was not finite in the checkpoint already:"
    else:
        # An infinity that needs no weights may be a mask. Then what mishandles it is to blame.
        first = cause if first.kind == Kind.FIXED else first
        yield f"Step {step} first goes wrong in {_place(first)}:"
    yield from _facts(first)
    if other := cause.source and (cause.source if first is cause else cause):
        link = "The infinity comes from" if first is cause else "That becomes NaN in"
        yield f"{link} {_place(other)}:"
        yield from _facts(other)
    yield f"From there it reaches {f'the variable {variable.name!r}' if variable else 'the loss'}."
    if failure.growth and first.kind == Kind.COMPUTED:
        yield f"Since the checkpoint {failure.growth}, so the learning rate may be too high."


def _place(cause: Cause) -> str:
    origin = cause.origin
    if origin.phase == Phase.BACKWARD:
        forward = origin._replace(name=origin.name.split("/gradients/")[0])
        return f"the backward pass, at the gradient of {forward.described}"
    phase = "update" if origin.phase == Phase.UPDATE else "forward pass"
    return f"the {phase}, at {origin.described}"


def _facts(cause: Cause) -> Iterator[str]:
    yield f"  {cause.event}."
    yield from (f"  It was given {operand}." for operand in cause.operands)
