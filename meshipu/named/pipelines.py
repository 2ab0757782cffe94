"""Reads from a Mesh TensorFlow graph how it can be pipelined, and says why if it cannot."""

import logging
import re
import warnings
from collections.abc import Sequence
from typing import Any

from meshipu.errors import LayoutError, LayoutWarning
from meshipu.marks import is_marked
from meshipu.plan.micro_batches import BATCH, MicroBatches, largest_batch
from meshipu.plan.program import Instruction
from meshipu.plan.staging import Outline, Staging

_LOG = logging.getLogger("meshipu")
# Each further pass repeats the model up to some point. Batch norm would take four for each layer.
_MOST_PASSES = 2
_STATISTIC = (
    "combines the examples of a batch, and work on each example needs its result",
    "Use one micro-batch. Or replace batch norm by layer_norm, or by statistics over groups of "
    f"examples along a dimension other than {BATCH!r}.",
)
_WHOLE_BATCH = (
    "needs all examples at once",
    "Use one micro-batch. Or, if it reshapes the batch into groups, use a number of micro-batches "
    "that divides the groups.",
)


def outline_of(graph: Any, operations: Sequence[Any]) -> Outline:
    """`mtf.gradients` builds the gradient of operation "x" under the scope "x/gradients"."""
    scope = graph.captured_variable_scope.name
    ranks: dict[str, int] = {}
    gradients, marks = set(), []
    after_gradients: set[Any] = set()
    for rank, op in enumerate(operations):
        name = op.name.removeprefix(f"{scope}/")
        prefixes = (name[: match.start()] for match in re.finditer("/gradients/", name))
        if forward := next((prefix for prefix in prefixes if prefix in ranks), None):
            ranks[op.name] = ranks[forward]
            gradients.add(op.name)
        if forward or not after_gradients.isdisjoint(op.inputs):
            after_gradients.update(op.outputs)
        # The copies that `recompute_grad` makes have the names of their originals.
        elif ranks.setdefault(op.name, rank) == rank and is_marked(op):
            marks.append(rank)
    return Outline(ranks, gradients, marks)


def split_batch(program: Sequence[Instruction], count: int, trains: bool) -> MicroBatches | None:
    """The program in `count` micro-batches. Outside training, a small batch makes fewer."""
    if count == 1:
        return None
    size = largest_batch(program)
    if not size:
        names = {d.name for y in program for x in y.outputs for d in x.dims if d.name[0] != "_"}
        raise LayoutError(
            f"Micro-batches split the dimension {BATCH!r}, which the model does not have. Give "
            f"that name to the one that counts examples. It has: {', '.join(sorted(names))}."
        )
    if trains and count > size:
        raise LayoutError(
            f"Cannot make {count} micro-batches of a batch of {size}. The batch size counts the "
            f"examples of all micro-batches: raise it, or make at most {size}."
        )
    return MicroBatches(program, min(count, size)) if size > 1 else None


def check_stages(staging: Staging, outline: Outline, trains: bool) -> None:
    """A graph that only predicts may be one decoding loop, so it gets off with a warning."""
    if staging.stages == 1 or staging.pieces >= staging.stages:
        return
    how = "boundaries" if outline.marks else "layers"
    message = (
        f"The mesh has {staging.stages} stages, but the model's {how} give work to only "
        f"{staging.pieces}. Mark more boundaries with meshipu.stage_boundary, or use fewer stages."
    )
    if trains:
        raise LayoutError(message)
    warnings.warn(message, LayoutWarning, stacklevel=2)


def check_passes(passes: Sequence[Sequence[Instruction]]) -> None:
    """Refuses a training step that would go through its batch over and over."""
    if len(passes) < 2:
        return
    attrs = passes[0][0].attrs
    cause, advice = _WHOLE_BATCH if attrs["how"] == "stack" else _STATISTIC
    if len(passes) > _MOST_PASSES:
        raise LayoutError(
            f"Cannot train this model in micro-batches: operation {attrs['reason']!r} {cause}. In "
            f"all, a step would take {len(passes)} passes over the batch. {advice}"
        )
    _LOG.warning(
        "Each step goes through its micro-batches twice: operation %r %s.", attrs["reason"], cause
    )
