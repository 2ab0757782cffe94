"""Stores a loop of inference in a file, for `embedded_runtime` to run."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import durable, paths
from meshipu.compat.internals import freezing
from meshipu.errors import UserError
from meshipu.ipu._core.markers import Feed, Loop, Pipeline, meaning_of
from meshipu.ipu._core.program import Program
from meshipu.ipu._tracing import binding, tracing
from meshipu.ipu.ops.embedded_runtime import ELEMENT, RESULT, SIGNATURE, START
from meshipu.ipu.serving import _step
from meshipu.runtime.functions import Tensor

__all__ = ["experimental_application_compile_op"]


def experimental_application_compile_op(
    func: Callable[..., Any],
    inputs: Sequence[Any] | None = None,
    output_path: paths.PathLike | None = None,
    freeze_variables: bool = False,
    name: str | None = None,
) -> Tensor:
    """A string tensor. Fetching it writes the file, and gives its path.

    Args:
        func: A loop or a pipeline with one infeed and one outfeed. Each entry of the outfeed must
            come from one element of the infeed, and from nothing that the loop changes.
        inputs: Like the arguments of `func`, whose values are given to `embedded_runtime_start`.
        output_path: By default a new temporary file.
        freeze_variables: Whether the file holds the variables' values. Otherwise those are given
            to `embedded_runtime_start` too, after the `inputs` and oldest first.
    """
    if tf.executing_eagerly() or tracing.inside_program():
        raise UserError(
            "experimental_application_compile_op is built at the top level of a graph. Under eager "
            "execution, use serving.export_single_step."
        )
    likes = [tf.convert_to_tensor(x) for x in inputs or ()]
    given = [tf.placeholder(x.dtype, x.shape, "input") for x in likes]
    tracing.compile_program(func, given)
    program = binding.unplaced()[-1]
    dequeue, enqueue = _feeds(program)
    element = [tf.placeholder(x.dtype, x.shape, "element") for x in dequeue.outputs]
    results = list(enqueue.inputs)
    step = _step.Step(results, [*given, *element], {dequeue: element, **_unchanged(program)})
    _step.require_pure(op for op in program.ops if meaning_of(op) is None)
    reads, own = step.reads(), {x.op for x in element}
    fed = [*given, *(op.outputs[0] for op in step.placeholders if op not in own)]
    starts = {x.name: x for x in fed}
    if not freeze_variables:
        starts |= {f"{op.name}:0": x for op, x in zip(step.variables, reads)}
    signature = _step.signature(
        {f"{ELEMENT}{k}": (x.name, x) for k, x in enumerate(element)}
        | {f"{START}{k}": entry for k, entry in enumerate(starts.items())},
        {f"{RESULT}{k}": x for k, x in enumerate(results)},
    )

    def write(*values: Any) -> bytes:
        graph_def = step.frozen(values) if freeze_variables else _with_open_weights(step, reads)
        path = paths.as_path(output_path or os.path.join(tempfile.mkdtemp(), "application"))
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(path, freezing.saved_model(graph_def, {SIGNATURE: signature}))
        return os.fsencode(str(path))

    with tf.device("cpu"):
        path = tf.py_func(write, reads if freeze_variables else [], tf.string, name=name)
    return tf.ensure_shape(path, [])


def _feeds(program: Program) -> tuple[Any, Any]:
    feeds = [op for op in program.ops if isinstance(meaning_of(op), Feed)]
    dequeues, enqueues = [op for op in feeds if op.outputs], [op for op in feeds if not op.outputs]
    if len(dequeues) != 1 or len(enqueues) != 1:
        raise UserError(
            "An application reads one infeed and writes one outfeed, outside any tf.cond, but "
            f"this one reads {len(dequeues)} and writes {len(enqueues)}. Return the enqueue from "
            "the loop's body."
        )
    return dequeues[0], enqueues[0]


def _unchanged(program: Program) -> dict[Any, list[Tensor]]:
    """The first value of each tensor that a loop only hands on."""
    meanings = (meaning_of(op) for op in program.ops)
    loops = (x.loop if isinstance(x, Pipeline) else x for x in meanings)
    return {
        state.value.op: [state.initial]
        for loop in loops
        if isinstance(loop, Loop)
        for state in loop.states
        if state.initial is not None and state.next is state.value
    }


def _with_open_weights(step: _step.Step, reads: Sequence[Tensor]) -> Any:
    """A graph in which each variable is a placeholder."""
    specs = {op.name: x for op, x in zip(step.variables, reads)}
    graph_def = step.frozen([np.zeros(x.shape, x.dtype.as_numpy_dtype) for x in reads])
    for node in graph_def.node:
        if node.name in specs:
            node.op = "Placeholder"
            del node.attr["value"]
            node.attr["shape"].shape.CopyFrom(specs[node.name].shape.as_proto())
    return graph_def
