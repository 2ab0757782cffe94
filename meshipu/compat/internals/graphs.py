"""Graph surgery that TensorFlow has no public names for."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph
from tensorflow.python.framework.ops import _create_c_op
from tensorflow.python.training import training_util

# An opaque function stays whole and as written. Inlining it would make start-up grow with the
# mesh. The graph optimizer leaves dataset functions alone; let in, it would merge additions into
# `AddN`, whose order of summation varies from run to run.
FUNCTION_ATTRIBUTES = {
    "opaque": ("_noinline", "_disable_call_shape_inference", "_tf_data_function"),
    "compiled": ("_noinline", "_XlaMustCompile"),
    "inlined": (),
}
CALL_ATTRIBUTES = {
    "opaque": (),
    "compiled": ("_XlaMustCompile",),
    "inlined": ("_lower_as_multi_device_function",),
}

_PLACEMENT_ATTRIBUTES = frozenset({"_XlaSharding", "_class"})
_function_numbers = itertools.count()


def trace(
    body: Callable[..., Sequence[Any]], specs: Sequence[Any], name: str, effects: bool = True
) -> Any:
    """The graph of `body`, which takes a tensor for each spec. Any `effects` run, and in order."""
    with tf.device(None):
        graph = func_graph.FuncGraph(name)
        with graph.as_default():
            arguments = tuple(_placeholder(f"args_{i}", spec) for i, spec in enumerate(specs))
        options = {"add_control_dependencies": effects, "create_placeholders": False}
        return func_graph.func_graph_from_py_func(
            name, body, arguments, {}, func_graph=graph, **options
        )


def _placeholder(name: str, spec: Any) -> Any:
    attrs = {
        "dtype": tf.AttrValue(type=spec.dtype.as_datatype_enum),
        "shape": tf.AttrValue(shape=spec.shape.as_proto()),
    }
    return create_op("Placeholder", [], attrs, name, "").outputs[0]


def define(graph: Any, attributes: Iterable[str]) -> Any:
    """Makes a function of a traced graph. `tf.function` admits few attributes, and is slower."""
    name = f"meshipu_{graph.name}_{next(_function_numbers)}"
    function = atomic_function.from_func_graph(name, graph, dict.fromkeys(attributes, True))
    # The graph is several times as large as the function, which can rebuild it if it has to.
    function._cached_graph = None
    return function


def add_function(function: Any) -> None:
    tf.get_default_graph()._add_function_recursive(function)


def find_function(graph: Any, name: str) -> Any:
    """The function of this name, in `graph` or a graph around it."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def nodes_within(op: Any) -> Iterator[Any]:
    """The `NodeDef` of an op, and those in the functions that would run on its device.

    A function that is never inlined chooses devices for its own ops.
    """
    pending = [op.node_def]
    while pending:
        yield (node := pending.pop())
        for x in node.attr.values():
            for name in filter(None, (x.func.name, *(function.name for function in x.list.func))):
                definition = find_function(op.graph, name).cached_definition
                pending += () if "_noinline" in definition.attr else definition.node_def


def create_op(
    op_type: str, inputs: Sequence[Any], attrs: Any, name: str, device: str | None = None
) -> Any:
    """Adds an op to the default graph, at a fifth of the cost of the generated wrappers.

    It converts no input, and mostly records no Python stack. Without a `device` it follows the
    current device scope.
    """
    graph, inputs = tf.get_default_graph(), list(inputs)
    if type(graph) in (tf.Graph, func_graph.FuncGraph) and all(map(is_at_hand, inputs)):
        graph._check_not_finalized()
        node = tf.NodeDef(op=op_type, name=graph.unique_name(name), attr=attrs)
        waits = graph._control_dependencies_for_inputs({x.op for x in inputs})
        if context := graph._get_control_flow_context():
            # Left to itself, a loop or branch brings in one input at a time and lists them all
            # again after each, which is quadratic for an op that takes every variable. The waits
            # are found first, since TensorFlow takes what it brings in to have waited already.
            inputs = [context.AddValue(x) for x in inputs]
        with graph._mutation_lock():
            made = _create_c_op(graph, node, inputs, waits, extract_traceback=False)
            op = tf.Operation._from_c_op(made, graph)
            op._control_flow_post_processing(inputs)
            graph._create_op_helper(op, compute_device=device is None)
    else:  # The graph has inputs to capture, or ways of its own.
        op = graph._create_op_internal(
            op_type, inputs, name=name, attrs=attrs, compute_device=device is None
        )
    if device is not None:
        op._set_device_from_string(device)
    return op


def is_at_hand(tensor: Any) -> bool:
    """Whether `tensor` belongs to the graph that is being built."""
    return tf.is_symbolic_tensor(tensor) and tensor.graph is tf.get_default_graph()


def no_op(name: str, after: Sequence[Any]) -> Any:
    """An op that runs once others have. Under eager execution they already have."""
    if tf.executing_eagerly():
        return None
    with tf.get_default_graph().control_dependencies(after):
        return create_op("NoOp", [], {}, name)


def ensure_shape(tensor: Any, shape: Sequence[int], name: str) -> Any:
    """A quicker `tf.ensure_shape`."""
    if not is_at_hand(tensor):
        return tf.ensure_shape(tensor, shape, name)
    attrs = {"shape": tf.AttrValue(shape=tf.TensorShape(shape).as_proto())}
    return create_op("EnsureShape", [tensor], attrs, name).outputs[0]


def copy_op(op: Any, inputs: Sequence[Any], device: str) -> Any:
    """Adds an op like `op`, which may belong to any graph, with the functions that it names."""
    attrs = {name: x for name, x in op.node_def.attr.items() if name not in _PLACEMENT_ATTRIBUTES}
    for x in attrs.values():
        for name in filter(None, (x.func.name, *(function.name for function in x.list.func))):
            add_function(find_function(op.graph, name))
    name = op.name.rpartition("/")[2] or op.type
    return create_op(op.type, inputs, attrs, name, device)


def copy_ops(
    ops: Sequence[Any], swaps: Mapping[str, Any], wanted: Sequence[Any], scope: str
) -> list[Any]:
    """Copies ops, with any loops among them, and returns the copies of some tensors.

    A copy reads from outside `ops` what the original does, unless `swaps` has another tensor under
    that name. It waits for nothing outside. Its random ops draw other numbers.
    """
    graph, names = tf.get_default_graph(), {op.name for op in ops}
    outside = {x.name: x for op in ops for x in op.inputs if x.op.name not in names}
    outside = {name: swaps.get(name, x) for name, x in outside.items()}
    definition = tf.GraphDef(versions=graph.graph_def_versions, node=[op.node_def for op in ops])
    for op, node in zip(ops, definition.node):
        node.attr.pop("_class", None)
        if "frame_name" in node.attr:
            node.attr["frame_name"].s = f"{scope}/".encode() + node.attr["frame_name"].s
        waits = [f"^{other.name}" for other in op.control_inputs if other.name in names]
        node.input[:] = [*(x.name for x in op.inputs), *waits]
    found = tf.import_graph_def(definition, outside, [op.name for op in ops], scope)
    copies = dict(zip(ops, found or ()))
    for op, copy in copies.items():
        copy._set_control_flow_context(op._get_control_flow_context())
        if has_seeds(copy) and is_in_control_flow(copy):
            reseed(copy, serial_number(copy) << 16)
    return [
        copies[x.op].outputs[x.value_index] if x.op in copies else swaps.get(x.name, x)
        for x in wanted
    ]


def set_device(op: Any, device: str) -> None:
    op._set_device_from_string(device)


def colocated_with(op: Any) -> list[Any]:
    """The other ops with which `op` has to share a device."""
    names = (group.decode().removeprefix("loc:@") for group in op.colocation_groups())
    with contextlib.suppress(KeyError):  # An op in a function may name one outside.
        return [op.graph.get_operation_by_name(name) for name in names if name != op.name]
    return []


def stop_colocating(op: Any) -> None:
    op._clear_attr("_class")


class Context:
    """The graph, loop or branch, and control dependencies that were current when this was made."""

    def __init__(self) -> None:
        self._state = self._current()

    @staticmethod
    def _current() -> tuple[Any, Any, list[Any]] | None:
        if tf.executing_eagerly():
            return None
        graph = tf.get_default_graph()
        waits = [op for scope in graph._control_dependencies_stack for op in scope.control_inputs]
        return graph, graph._get_control_flow_context(), waits

    @property
    def is_current(self) -> bool:
        return self._state == self._current()

    @property
    def is_in_function(self) -> bool:
        return self._state is not None and bool(self._state[0].building_function)

    @property
    def is_in_control_flow(self) -> bool:
        """Whether it is inside a loop or branch that is made of small ops."""
        return self._state is not None and self._state[1] is not None

    @property
    def is_plain(self) -> bool:
        """Whether it is the top level of a graph, with no control dependencies."""
        return self._state is not None and not (
            self._state[0].building_function or any(self._state[1:])
        )

    @contextlib.contextmanager
    def reenter(self) -> Iterator[None]:
        if self._state is None:
            yield
            return
        graph, control_flow, waits = self._state
        with graph.as_default(), graph.control_dependencies(None):
            graph._set_control_flow_context(control_flow)
            with graph.control_dependencies(waits):
                yield


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Leaves every graph, even in a program that has switched eager execution off."""
    return context.eager_mode()


def every_op(graph: Any) -> Iterator[Any]:
    """Those of a graph, and of the functions that it calls."""
    yield from graph.get_operations()
    for function in graph._functions.values():
        yield from every_op(function.graph)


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


def remove_control_inputs(op: Any, unwanted: Container[Any]) -> None:
    kept = [other for other in op.control_inputs if other not in unwanted]
    if len(kept) < len(op.control_inputs):
        op._remove_all_control_inputs()
        op._add_control_inputs(kept)


def seed_if_unseeded(op: Any, first: int, second: int) -> None:
    """Gives an existing random op a seed, unless it has one."""
    attrs = op.node_def.attr
    if "seed2" in attrs and attrs["seed"].i == attrs["seed2"].i == 0:
        op._set_attr("seed", tf.AttrValue(i=first))
        op._set_attr("seed2", tf.AttrValue(i=second))


def has_seeds(op: Any) -> bool:
    """Whether `op` draws from a stream that starts anew in each session."""
    return is_stateful(op) and any(attr.name == "seed2" for attr in op.op_def.attr)


def initial_values(variable: Any) -> list[Any]:
    """What was built to initialize a variable, whether or not it still does."""
    names = "_initializer_op", "_initial_value", "_first_initial_value"
    return [x for name in names if (x := getattr(variable, name, None)) is not None]


def reseed(op: Any, offset: int) -> None:
    """Moves a seeded random op to another stream."""
    op._set_attr("seed2", tf.AttrValue(i=op.get_attr("seed2") + offset))


def is_in_control_flow(op: Any) -> bool:
    """Whether `op` is inside a loop or branch that is made of small ops."""
    return op._get_control_flow_context() is not None


def redirect(old: Any, new: Any) -> None:
    """Makes every op that reads `old` read `new`."""
    new.set_shape(old.shape)
    for consumer in old.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                consumer._update_input(index, new)


def substitute(swaps: Mapping[Any, Any]) -> None:
    """Has each new tensor stand for an old one: for the ops that read it, a fetch and a feed.

    A graph that is written out still reads the old one.
    """
    graph = tf.get_default_graph()
    find = graph.as_graph_element
    for old, new in swaps.items():
        redirect(old, new)
    graph.as_graph_element = lambda *args, **kwargs: swaps.get(x := find(*args, **kwargs), x)
    _write_inputs_as({_input_name(new): _input_name(old) for old, new in swaps.items()})


def hide_waits_for(op: Any) -> None:
    """In a graph that is written out, nothing waits for `op`."""
    _write_inputs_as({f"^{op.name}": ""})


def _input_name(tensor: Any) -> str:
    return tensor.name.removesuffix(":0")


def _write_inputs_as(names: Mapping[str, str]) -> None:
    graph = tf.get_default_graph()
    describe = graph.as_graph_def

    def as_graph_def(*args: Any, **kwargs: Any) -> Any:
        definition = describe(*args, **kwargs)
        for node in definition.node:
            if not names.keys().isdisjoint(node.input):
                node.input[:] = [new for x in node.input if (new := names.get(x, x))]
        return definition

    graph.as_graph_def = as_graph_def


def serial_number(op: Any) -> int:
    """A number that is higher for each op that is added to a graph."""
    return int(op._id)


def fence() -> Any:
    """An op that nothing needs, with which to tell the ops before it from those after it."""
    with tf.control_dependencies(None):
        return tf.no_op("fence")


def is_newer(op: Any, other: Any) -> bool:
    return op.graph is other.graph and serial_number(op) > serial_number(other)


def replace_input(op: Any, position: int, new: Any) -> None:
    op._update_input(position, new)


def global_step_reads() -> list[Any]:
    """The read that Estimator's hooks fetch beside a step, expecting the value before it."""
    return list(tf.get_collection(training_util.GLOBAL_STEP_READ_KEY))
