"""Compares training steps under a layout with the same steps on one device.

Two honest runs drift apart, because training amplifies rounding. So nothing is allowed to
compound: both sides start each step from the one-device state, and both optimizers are given the
one-device gradients. What is left is the rounding of one pass, far below any real fault.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ir.layout import Layout, axes_text
from meshipu.named import mtf
from meshipu.named.checking.report import Departure, Difference, LayoutResult
from meshipu.named.checking.step import Arrays, LoweredStep, Outcome, Step
from meshipu.named.graph import all_operations

logger = logging.getLogger("meshipu")

_TOLERANCES = {tf.bfloat16: 1e-1, tf.float16: 2e-2}
_DEFAULT_TOLERANCE = 1e-4
_ENTRIES_PER_FETCH = 2**25
_SUMS = (mtf.AddOperation, mtf.EinsumOperation, mtf.ReduceOperation)


def default_tolerance(graph: Any) -> float:
    """Returns a tolerance that suits the coarsest dtype in `graph`."""
    dtypes = {x.dtype for op in all_operations(graph.operations) for x in op.outputs}
    return max(_TOLERANCES.get(dtype, _DEFAULT_TOLERANCE) for dtype in dtypes)


def compare(
    one: LoweredStep, split: LoweredStep, batches: Sequence[Sequence[Any]], tolerance: float
) -> LayoutResult:
    """Trains both runs on `batches`, and stops at the first step that they disagree on."""
    # A session for each role, so that all take the same number of steps and draw the same numbers.
    with one.start() as probe, one.start() as one_session, split.start() as split_session:

        def both(
            state: Arrays, batch: Sequence[Any], step: int
        ) -> tuple[Outcome, list[Difference]]:
            # One device is given them too: those that it uses may round unlike those it reports.
            given = one.train(probe, state, batch).gradients
            expected = one.train(one_session, state, batch, given)
            _require_finite(expected, step)
            found = split.train(split_session, state, batch, given)
            return expected, _differences(found, expected, state, one.step, step, tolerance)

        def agree(differences: Sequence[Difference]) -> bool:
            return all(difference.relative <= tolerance for difference in differences)

        state = one.state(one_session)
        initial = _worst(split.state(split_session), state, dict.fromkeys(state, 0.0), step=0)
        largest = [Difference(0.0, 0.0, "loss", 1), Difference(0.0, 0.0, "", 1), initial]
        departure = None
        for step, batch in enumerate(batches, 1):
            expected, differences = both(state, batch, step)
            if not agree(differences):
                # Rounding can put one ReLU or maximum on the other side of its corner. A fault
                # shows again when the weights have moved a little; that accident does not.
                _, again = both(_nudged(state, one.step.gradients, tolerance), batch, step)
                if agree(again):
                    logger.info("Step %d differed by chance, and agreed when repeated.", step)
                    differences = again
            largest = [max(pair, key=_severity) for pair in zip(largest, differences)]
            if not agree(differences):
                departure = _first_departure(one, split, state, batch, expected, step, tolerance)
                break
            state = expected.state
    mesh_shape, rules = str(split.layout.mesh), split.layout.rules_text
    loss, gradients, weights = largest
    return LayoutResult(mesh_shape, rules, agree(largest), loss, gradients, weights, departure)


def _require_finite(outcome: Outcome, step: int) -> None:
    if not np.isfinite(outcome.loss):
        raise UserError(
            f"The loss is {outcome.loss} in step {step} on one device, so there is nothing to "
            "compare with. Check the data, or lower the learning rate."
        )
    if not all(math.isfinite(_size(gradient)) for gradient in outcome.gradients.values()):
        logger.warning("Gradients overflow on one device in step %d; those are left out.", step)


def _size(x: np.ndarray) -> float:
    """The root mean square, or infinity unless every entry is finite."""
    with np.errstate(over="ignore"):
        size = float(np.sqrt(np.mean(np.square(np.asarray(x, np.float64)))))
    return size if math.isfinite(size) else math.inf


def _distance(found: np.ndarray, expected: np.ndarray, scale: float) -> tuple[float, float]:
    """Returns the difference's size relative to `scale`, and its largest entry."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if same.all():
        return 0.0, 0.0
    with np.errstate(invalid="ignore"):
        difference = np.nan_to_num(np.where(same, 0, found - expected), nan=np.inf, posinf=np.inf)
    size = _size(difference)
    return size / scale if 0 < scale < math.inf else math.inf, float(np.max(np.abs(difference)))


def _finite_size(x: np.ndarray) -> float:
    return _size(np.nan_to_num(np.asarray(x, np.float64), nan=0, posinf=0, neginf=0))


def _severity(difference: Difference) -> tuple[float, float]:
    return difference.relative, difference.absolute


def _worst(found: Arrays, expected: Arrays, floors: Mapping[str, float], step: int) -> Difference:
    """Measures each array against its own size or its floor, whichever is larger."""
    differences = [
        Difference(*_distance(found[name], x, max(_finite_size(x), floors[name])), name, step)
        for name, x in expected.items()
    ]
    return max(differences, key=_severity, default=Difference(0.0, 0.0, "", step))


def _differences(
    found: Outcome, expected: Outcome, before: Arrays, built: Step, step: int, tolerance: float
) -> list[Difference]:
    # A gradient that is zero in exact arithmetic, such as that of a bias before a normalization,
    # is all rounding. So none is measured against less than this share of the largest.
    share = min(math.sqrt(tolerance), 1.0)
    gradients = {name: x for name, x in expected.gradients.items() if math.isfinite(_size(x))}
    floor = share * max(map(_size, gradients.values()), default=0.0)

    # A weight's error counts against the step that it took, which is far smaller than the weight.
    weights = []
    largest_statistic = max(
        (_finite_size(expected.state[n]) for n in built.statistics), default=0.0
    )
    for name, x in expected.state.items():
        change = _finite_size(np.asarray(x, np.float64) - np.asarray(before[name], np.float64))
        size = largest_statistic if name in built.statistics else _finite_size(x)
        distance = _distance(found.state[name], x, max(change, share * size))
        weights.append(Difference(*distance, name, step))
    return [
        _worst({"loss": found.loss}, {"loss": expected.loss}, {"loss": share}, step),
        _worst(found.gradients, gradients, dict.fromkeys(gradients, floor), step),
        max(weights, key=_severity),
    ]


def _nudged(state: Arrays, trained: Mapping[str, Any], tolerance: float) -> Arrays:
    rng, spread = np.random.default_rng(0), min(max(tolerance / 10, 1e-3), 1e-2)
    return {
        name: (x * rng.normal(1, spread, x.shape)).astype(x.dtype) if name in trained else x
        for name, x in state.items()
    }


def _first_departure(
    one: LoweredStep,
    split: LoweredStep,
    state: Arrays,
    batch: Sequence[Any],
    outcome: Outcome,
    step: int,
    tolerance: float,
) -> Departure | None:
    """Repeats the step, fetching every tensor outside loops until one differs."""
    ours, theirs = (
        [x for op in run.step.mesh.graph.operations for x in op.outputs] for run in (one, split)
    )
    sizes: dict[Any, float] = {}
    errors: dict[Any, float] = {}
    suspect = None
    for part in _parts([x.size for x in ours]):
        expected = one.values(ours[part], state, batch, outcome.gradients)
        found = split.values(theirs[part], state, batch, outcome.gradients)
        for x, want, got in zip(ours[part], expected, found):
            sizes[x] = _finite_size(want)
            errors[x], _ = _distance(got, want, sizes[x])
            # A sum whose terms cancel is all rounding, and so is whatever is computed from it.
            terms = [sizes[y] for y in x.operation.inputs] if isinstance(x.operation, _SUMS) else []
            relative, _ = _distance(got, want, max(sizes[x], min(terms, default=0.0)))
            inherited = max((errors[y] for y in x.operation.inputs), default=0.0)
            if relative > max(tolerance, 10 * inherited):
                return _describe(x, split.layout, relative, step)
            if relative > tolerance and suspect is None:
                suspect = _describe(x, split.layout, relative, step)
    return suspect


def _parts(sizes: Sequence[int]) -> Iterator[slice]:
    """Cuts a list of tensors into runs that fit in memory together."""
    start = total = 0
    for i, size in enumerate(sizes):
        if total and total + size > _ENTRIES_PER_FETCH:
            yield slice(start, i)
            start, total = i, 0
        total += size
    yield slice(start, None)


def _describe(x: Any, layout: Layout, relative: float, step: int) -> Departure:
    op = x.operation
    names = dict.fromkeys(dim.name for y in op.inputs + op.outputs for dim in y.shape)
    rules = tuple(f"{x}:{axes_text(layout.axes_of(x))}" for x in names if layout.axes_of(x))
    source = op._forward_op if isinstance(op, mtf.GenericGradOperation) else op
    is_slicewise = isinstance(source, mtf.SlicewiseOperation)
    code = getattr(source._tf_fn, "__code__", None) if is_slicewise else None
    function = code and f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
    return Departure(x.name, type(op).__name__, str(x.shape), rules, function, relative, step)
