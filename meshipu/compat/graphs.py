"""Graph surgery that TensorFlow has no public names for."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph

# An opaque function stays whole and as written. Inlining or specializing it would make start-up
# grow with the mesh. The graph optimizer leaves dataset functions alone; let in, it would merge
# additions into `AddN`, whose order of summation varies from run to run.
FUNCTION_ATTRIBUTES = {
    "opaque": ("_noinline", "_nospecialize", "_disable_call_shape_inference", "_tf_data_function"),
    "compiled": ("_noinline", "_XlaMustCompile"),
    "inlined": (),
}
CALL_ATTRIBUTES = {
    "opaque": (),
    "compiled": ("_XlaMustCompile",),
    "inlined": ("_lower_as_multi_device_function",),
}

_function_numbers = itertools.count()


def trace(
    body: Callable[..., Sequence[Any]], specs: Sequence[Any], name: str, effects: bool = True
) -> Any:
    """The graph of `body`, which takes a tensor for each spec. Any `effects` run, and in order."""
    with tf.device(None):
        return func_graph.func_graph_from_py_func(
            name, body, tuple(specs), {}, add_control_dependencies=effects
        )


def define(graph: Any, attributes: Iterable[str]) -> Any:
    """Makes a function of a traced graph. `tf.function` admits few attributes, and is slower."""
    name = f"meshipu_{graph.name}_{next(_function_numbers)}"
    function = atomic_function.from_func_graph(name, graph, {})
    definition = function.definition
    for attribute in attributes:
        definition.attr[attribute].b = True
    context.context().remove_function(name)
    context.context().add_function_def(definition)
    return function


def add_function(function: Any) -> None:
    tf.get_default_graph()._add_function_recursive(function)


def create_op(
    op_type: str, inputs: Sequence[Any], dtypes: Sequence[Any], attrs: Any, name: str, device: str
) -> Any:
    """Adds an op to the default graph, without the cost of the generated wrappers."""
    graph = tf.get_default_graph()
    op = graph._create_op_internal(
        op_type, list(inputs), list(dtypes), name=name, attrs=attrs, compute_device=False
    )
    op._set_device_from_string(device)
    return op


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def is_reference(tensor: Any) -> bool:
    """Whether `tensor` is a reference variable itself, as opposed to its value."""
    return bool(tensor.dtype._is_ref_dtype)


def control_outputs(op: Any) -> list[Any]:
    return list(op._control_outputs)


def add_control_inputs(op: Any, others: Iterable[Any]) -> None:
    present = {op, *op.control_inputs}
    if new := [other for other in others if other not in present]:
        op._add_control_inputs(new)


def seed_if_unseeded(op: Any, first: int, second: int) -> None:
    """Gives an existing random op a seed, unless it has one."""
    attrs = op.node_def.attr
    if "seed2" in attrs and attrs["seed"].i == attrs["seed2"].i == 0:
        op._set_attr("seed", tf.AttrValue(i=first))
        op._set_attr("seed2", tf.AttrValue(i=second))


def eager_seed() -> int | None:
    seed: int | None = context.global_seed()
    return seed
