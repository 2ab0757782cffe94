"""Records a program by calling the user's function once, in the user's own graph.

Variables, collections and names therefore behave as they do anywhere else. The ops are only a
template: `binding` translates them, and reconnects the results, just before the first run.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import control_flow, eager, graphs
from meshipu.errors import UserError
from meshipu.ipu._core import randomness, template
from meshipu.ipu._core.markers import (
    Given,
    Initializer,
    Loop,
    Region,
    Requirement,
    Results,
    label,
    mark,
    meaning_of,
    settle,
)
from meshipu.ipu._core.program import READS, Program, own_ops
from meshipu.ipu._tracing import binding
from meshipu.runtime.functions import Tensor

eager.keep_from_autograph("meshipu.ipu")

# A graph collection. Its entry, if any, is the `first_iteration` of programs that are given none.
FIRST_ITERATION = ("meshipu_first_iteration",)

# The open programs and loops, outermost first.
_frames: contextvars.ContextVar[tuple[Region | Loop, ...]] = contextvars.ContextVar(
    "frames", default=()
)


def inside_program() -> bool:
    """Whether ops that are made now belong to a program, and not to a variable's initializer."""
    frames, graph = _frames.get(), tf.get_default_graph()
    if not frames or tf.executing_eagerly():
        return False
    assert isinstance(frames[0], Region)
    while graph is not frames[0].graph and graph.building_function:
        graph = graph.outer_graph
    return graph is frames[0].graph


def within_program() -> contextlib.AbstractContextManager[None]:
    """Makes the function that is being traced a program, for `IPUStrategy.run`."""
    return _frame(Region())


def innermost_loop() -> Loop | None:
    frame = _frames.get()[-1] if inside_program() else None
    return frame if isinstance(frame, Loop) else None


def compile_program(
    computation: Callable[..., Any],
    inputs: Sequence[Any] | None = None,
    first_iteration: Any = None,
) -> Any:
    """Traces `computation(*inputs)`, and returns what `ipu_compiler.compile` does.

    Args:
        computation: The program.
        inputs: Its arguments.
        first_iteration: An integer tensor. If given, random numbers depend on it plus the index of
            the outermost loop, and not on the number of runs. A resumed run then repeats them.
    """
    if inside_program():
        tensors, effects, rebuild = _results_of(computation, inputs)
        with tf.control_dependencies(effects):
            return rebuild([tf.identity(x) for x in tensors]) if tensors else tf.no_op()
    _require_top_level()
    if first_iteration is None:
        first_iteration = next(iter(tf.get_collection(FIRST_ITERATION)), None)
    start, region = tf.no_op("ipu_program"), Region()
    with (
        _frame(region),
        control_flow.functional(True),
        resource_variables(),
        tf.variable_creator_scope(_make_variable),
        template.without_summaries(),
    ):
        tensors, effects, rebuild = _results_of(computation, inputs)
    region.close()
    with tf.control_dependencies(effects):
        end = mark(Results(), tensors, [*tensors, tf.TensorSpec([], tf.bool)], "ipu_results")
    outputs = [tf.identity(x, name="ipu_output") for x in end.outputs]
    binding.add_program(Program(region, start, tensors, effects, outputs, first_iteration))
    return rebuild(outputs[:-1]) if tensors else tf.group(outputs[-1])


def on_device(function: Callable[[], Any]) -> Any:
    """Calls a function that needs the engine. Outside a program, it becomes one of its own."""
    if inside_program():
        return function()
    if tf.executing_eagerly_outside_functions() and not tf.executing_eagerly():
        with within_program():  # The function may yet be given to `IPUStrategy.run`.
            return function()
    made = []

    def computation() -> list[Any]:
        made.append(function())
        return tf.nest.flatten(made)

    results = compile_program(computation)
    if isinstance(results, tf.Operation):
        return results
    return tf.nest.pack_sequence_as(made[0], results)


def returnable(op: Any) -> Any:
    """A `tf.function` cannot return an op, so an eager program gets a tensor that follows it."""
    if not tf.executing_eagerly_outside_functions() or innermost_loop():
        return op
    with tf.control_dependencies([op]):
        return tf.constant(True, name="done")


@contextlib.contextmanager
def open_loop(count: Tensor | None) -> Iterator[Loop]:
    """Collects the ops of a loop's iteration. `close_loop` then makes the loop itself."""
    region = Region()
    index = mark(Given("parameter"), [], [tf.TensorSpec([], tf.int32)], "iteration").outputs[0]
    loop = Loop(region, index, count)
    with _frame(loop):
        yield loop
        for touch in loop.last_touches:
            touch()
    region.close()


def close_loop(loop: Loop, meaning: object) -> Any:
    """Returns the marker op that runs a loop. Its outputs are the final states."""
    if eager.runs_every_effect(graph := loop.region.graph):
        ops = [op for op in graph.get_operations() if op in loop.region]
        loop.effects += [op for op in own_ops(ops) if has_effect(op) and op not in loop.effects]
        for op in ops:
            settle(op)
    inputs = [x for x in (loop.count, loop.condition) if x is not None]
    with tf.control_dependencies(loop.effects):
        inputs += [x for state in loop.states for x in (state.value, state.next)]
        return mark(meaning, inputs, [state.value for state in loop.states])


def has_effect(op: Any) -> bool:
    is_passive = op.type in READS or isinstance(meaning_of(op), Given | Initializer)
    if is_passive or randomness.is_random(op):
        return False
    return graphs.is_stateful(op) and not any(x.dtype == tf.resource for x in op.outputs[:1])


def given(name: str, dtype: Any) -> Tensor:
    return mark(Given(name), [], [tf.TensorSpec([], dtype)], name).outputs[0]


def random_key() -> Tensor:
    """A key for `meshipu.runtime.random`, new for each call, iteration, run and replica."""
    if not inside_program():
        _require_top_level()
    return on_device(lambda: given("key", tf.uint64))


def fail_unless(condition: Any, message: str) -> Any:
    """An op that ends the run with a FailedPreconditionError unless `condition` holds."""
    condition = tf.convert_to_tensor(condition, tf.bool)
    if tf.get_static_value(condition):
        return tf.no_op()
    return on_device(lambda: mark(Requirement(message), [condition], []))


@contextlib.contextmanager
def resource_variables() -> Iterator[None]:
    """Unlike a new variable scope, this leaves names as they are."""
    scope = tf.get_variable_scope()
    before = scope.use_resource
    scope.set_use_resource(True)
    try:
        yield
    finally:
        scope.set_use_resource(before)


def split_results(results: Any, who: str) -> tuple[list[Tensor], list[Any]]:
    """The tensors and the ops among what a function returned, which come in that order."""
    if not isinstance(results, list | tuple):
        results = [] if results is None else [results]
    effects = [x for x in results if isinstance(x, tf.Operation)]
    values = results[: len(results) - len(effects)]
    if any(x is None or isinstance(x, tf.Operation) for x in values):
        kinds = ", ".join(type(x).__name__ for x in results)
        raise UserError(
            f"{who} must return zero or more Tensor values followed by zero or more Operations, "
            f"but it returned ({kinds})."
        )
    return [tf.convert_to_tensor(x) for x in values], effects


def _results_of(
    computation: Callable[..., Any], inputs: Sequence[Any] | None
) -> tuple[list[Tensor], list[Any], Callable[[list[Tensor]], Any]]:
    """The tensors and ops that a computation returns, and how to restore their structure."""
    if inputs is not None and not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list of the computation's arguments, not {inputs!r}.")
    results = computation(*tf.nest.map_structure(tf.identity, list(inputs or ())))
    members = results if isinstance(results, list | tuple) else ()
    if any(map(_is_estimator_spec, (results, *members))):
        raise UserError(
            "What the computation returns contains an EstimatorSpec or IPUEstimatorSpec object. "
            "Give the model function to an IPUEstimator, which compiles it itself."
        )
    if not isinstance(results, Mapping) and not any(map(tf.nest.is_nested, members)):
        return *split_results(results, "A compiled function"), list
    flat = tf.nest.flatten(results)
    if any(isinstance(x, tf.Operation) for x in flat):
        raise UserError(
            "A compiled function cannot return an Operation inside a nested structure. Return a "
            "flat list, or make the tensors depend on it with tf.control_dependencies."
        )
    tensors, _ = split_results(flat, "A compiled function")
    return tensors, [], lambda outputs: tf.nest.pack_sequence_as(results, outputs)


def _make_variable(make: Callable[..., Any], **options: Any) -> Any:
    # `dynamic_rnn` asks for one cached read, which later loops and programs would be left with.
    variable = make(**options | {"caching_device": None})
    if isinstance(variable.initializer, tf.Operation):
        label(variable.initializer, Initializer())
    return variable


def _is_estimator_spec(x: object) -> bool:
    return any(kind.__name__.endswith("EstimatorSpec") for kind in type(x).__mro__)


def _require_top_level() -> None:
    context = graphs.Context()
    if tf.executing_eagerly() or context.is_in_function or context.is_in_control_flow:
        raise UserError(
            "An IPU program is built at the top level of a graph: not eagerly, and not inside "
            "tf.function, tf.cond or tf.while_loop. Call tf.compat.v1.disable_eager_execution() or "
            "build it under tf.Graph().as_default(), and move control flow into the program. "
            "An eager program gives a tf.function to IPUStrategy.run instead."
        )


@contextlib.contextmanager
def _frame(frame: Region | Loop) -> Iterator[None]:
    token = _frames.set((*(_frames.get() if inside_program() else ()), frame))
    try:
        yield
    finally:
        _frames.reset(token)
