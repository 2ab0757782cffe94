"""TensorFlow's two kinds of loop and branch: choosing one, and looking inside."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import cond_v2, control_flow_util, control_flow_util_v2, while_v2

from meshipu.compat.internals.graphs import find_function
from meshipu.compat.patching import replace

BRANCHES = frozenset({"Case", "If", "StatelessCase", "StatelessIf"})
LOOPS = frozenset({"StatelessWhile", "While"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})


@contextlib.contextmanager
def functional(enabled: bool) -> Iterator[None]:
    """Whether `tf.cond` and `tf.while_loop` make one op that holds functions, or many small ops.

    Inside a function they always make the former.
    """
    undo = replace(control_flow_util, "ENABLE_CONTROL_FLOW_V2", enabled)
    try:
        yield
    finally:
        undo()


def keep_whole(op: Any) -> None:
    """Has a loop or branch run on one device, whichever devices the ops inside it name."""
    if op.type in BRANCHES or op.type in LOOPS:
        op._set_attr("_lower_using_switch_merge", tf.AttrValue(b=False))


def inner_graphs(op: Any) -> list[Any]:
    """The branches of an op (true, then false), its condition and body, or what it calls."""
    if op.type in BRANCHES:
        return list(cond_v2.get_func_graphs(op))
    if op.type in LOOPS:
        return [while_v2._get_graph(op, part, f"_{part}_graph") for part in ("cond", "body")]
    if op.type in CALLS:
        name, shapes = op.get_attr("f").name, [x.shape for x in op.inputs]
        traced = getattr(find_function(op.graph, name), "graph", None)
        return [traced or control_flow_util_v2.get_func_graph(op, shapes, name)]
    return []
