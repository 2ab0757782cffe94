"""Keeps a program's ops apart from the graph around them.

To TensorFlow they are ops like any other. Left alone, it would run them for whatever depends on
them: once, on replica 0, and beside the real program.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.errors import UserError
from meshipu.ipu._core.markers import Feed, Initializer, meaning_of, walk
from meshipu.ipu._core.program import FUNCTIONAL, READS, Program, needed_ops, sources
from meshipu.ipu._core.randomness import is_random

_LOG = logging.getLogger("meshipu")


@contextlib.contextmanager
def without_summaries() -> Iterator[None]:
    """Keeps the summaries that are made inside from `merge_all`. An IPU skips them too."""
    summaries = tf.get_collection_ref(tf.GraphKeys.SUMMARIES)
    before = {id(x): x for x in summaries}
    yield
    if names := [x.op.name for x in summaries if id(x) not in before]:
        _LOG.warning("These summaries cannot leave the program: %s.", ", ".join(names))
        summaries[:] = [x for x in summaries if id(x) in before]


def report_idle_outfeeds(program: Program) -> None:
    """An IPU skips an `enqueue` that nothing waits for, too."""
    running = set(program.ops)
    for op in program.region.graph.get_operations():
        is_enqueue = isinstance(meaning_of(op), Feed) and not op.outputs
        if is_enqueue and op in program.region and op not in running:
            _LOG.warning(
                "%r never runs, so its outfeed stays empty. Return it, or depend on it.", op.name
            )


def refuse_borrowing(program: Program, earlier: Sequence[Program]) -> None:
    """Another program's tensor would be computed once, before this one starts, and go stale."""
    outside = [x for op in program.ops for x in sources(op) if x not in program.region]
    for op in dict.fromkeys(outside):
        for other in earlier:
            if any(map(graphs.is_stateful, needed_ops([op], other.region))):
                raise UserError(
                    f"{op.name!r} is made inside one compiled function and used in another. If it "
                    "comes from a collection, such as UPDATE_OPS or REGULARIZATION_LOSSES, take "
                    "only the entries that this function added. Otherwise make it again here."
                )


def hide(program: Program) -> None:
    """Makes it an error to fetch or feed a tensor from inside."""
    for op in program.ops:
        if op.type != "Const":
            op.graph.prevent_fetching(op)
        for output in op.outputs:
            op.graph.prevent_feeding(output)


def disarm(program: Program, ops: Iterable[Any]) -> None:
    """Once a program is translated, its template only serves to compute initial values.

    Args:
        program: The program. Its ops that have effects are made to fail.
        ops: All that was made while it was traced.
    """
    running = set(program.ops)
    # An initial value may have been made under control dependencies, as all in a pipeline are.
    initializers = [op for op in ops if meaning_of(op) == Initializer()]
    for op in needed_ops(initializers, program.region):
        graphs.remove_control_inputs(op, running)
    message = (
        "A tensor from inside an IPU program is used outside it, or in an initial value. Return it "
        "from the compiled function, or send it through an outfeed queue."
    )
    failure = tf.raw_ops.Assert(condition=False, data=[message], name="used_outside_program")
    for op in filter(_has_effect, program.ops):
        graphs.add_control_inputs(op, [failure])


def _has_effect(op: Any) -> bool:
    return any(
        graphs.is_stateful(inner) and inner.type not in READS | FUNCTIONAL and not is_random(inner)
        for inner in walk([op])
    )
