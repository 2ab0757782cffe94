"""Ops that stand, in a traced program, for what only the engine can do.

A marker is a `PyFunc` that never runs: that op takes and gives any types, and TensorFlow neither
folds it nor looks through it. What it means hangs on the Python object.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import control_flow, graphs
from meshipu.errors import UserError
from meshipu.runtime.functions import Slices, Tensor

_GRADIENT = "MeshipuMarker"


class Region:
    """The ops that are added to the default graph from now until `close`."""

    def __init__(self) -> None:
        self.graph, self._start, self._end = tf.get_default_graph(), graphs.fence(), None

    def close(self) -> None:
        self._end = graphs.fence()

    def __contains__(self, op: Any) -> bool:
        return graphs.is_newer(op, self._start) and not (
            self._end and graphs.is_newer(op, self._end)
        )


@dataclass(frozen=True)
class Given:
    """A value that the engine supplies: "replica", "replicas", "key" or a loop's "parameter"."""

    name: str


@dataclass(frozen=True)
class Collective:
    """Sums, or else `gathers`, over each run of `group_size` replicas (None: all)."""

    gathers: bool
    group_size: int | None


@dataclass(frozen=True)
class Feed:
    """A transfer between the host and all replicas at once. Those of one `queue` keep their order.

    Attributes:
        queue: None stands for the resource that is the op's first input.
        emit: Takes the slices of the marker's inputs and the number of replicas. Returns the slices
            of its outputs, and the op that ends the transfer.
        gates: Whether the rest of the iteration waits for it, so that nothing happens if it fails.
    """

    queue: object
    emit: Callable[[list[Slices], int], tuple[list[Slices], Any]]
    gates: bool = False


@dataclass(frozen=True)
class Requirement:
    """Ends the run with `message` unless the marker's input is true."""

    message: str


@dataclass(frozen=True)
class Results:
    """Ends a program. Its inputs come out at the same positions."""


@dataclass(frozen=True)
class Keep:
    """Hangs on an identity whose value a pipeline stores rather than computes again."""


@dataclass(frozen=True)
class Initializer:
    """Hangs on the initializer of a variable that a program makes. Only the host runs it."""


@dataclass(eq=False)
class State:
    """A tensor that a loop carries. It starts as `initial`, or as zeros."""

    value: Tensor
    initial: Tensor = None
    next: Tensor = None

    def set(self, tensor: Tensor) -> None:
        self.next = tensor


@dataclass(eq=False)
class Loop:
    """A loop, or the micro-batches of a pipeline.

    Attributes:
        index: The iteration's number, from 0.
        count: The number of iterations, if no `condition` ends the loop.
        effects: Ops that run in each iteration, whether or not the state needs them.
        is_round: Whether the iterations are a pipeline's micro-batches, which overlap.
        last_touches: Functions to call once the iteration's ops have all been made.
    """

    region: Region
    index: Tensor
    count: Tensor | None
    condition: Tensor = None
    states: list[State] = field(default_factory=list)
    effects: list[Any] = field(default_factory=list)
    is_round: bool = False
    last_touches: list[Callable[[], None]] = field(default_factory=list)

    def carry(self, shape: Any, dtype: Any, initial: Tensor = None) -> State:
        """Adds a tensor to what the loop carries."""
        if tf.get_default_graph() is not self.region.graph:
            raise UserError(
                "Gradients cannot be accumulated inside a tf.cond, tf.while_loop or tf.function. "
                "Call the optimizer directly in the body of loops.repeat."
            )
        inputs = [] if initial is None else [initial]
        value = mark(Given("parameter"), inputs, [tf.TensorSpec(shape, dtype)]).outputs[0]
        self.states.append(State(value, initial, value))
        return self.states[-1]


@dataclass(frozen=True)
class Pipeline:
    """Runs the iterations of `loop` as micro-batches. Later ops see the last one's tensors.

    Attributes:
        stages: The ops of each stage's forward pass. The loop's other ops go backward.
        shards: The shard of each stage.
    """

    loop: Loop
    stages: Sequence[Container[Any]]
    shards: Sequence[int]
    schedule: str
    training: bool


def mark(meaning: object, inputs: Sequence[Tensor], specs: Sequence[Any], name: str = "") -> Any:
    """Adds a marker op with an output for each spec."""
    with tf.get_default_graph().gradient_override_map({"PyFunc": _GRADIENT}):
        made = tf.raw_ops.PyFunc(
            input=list(inputs),
            token="an op for an IPU program ran outside ipu_compiler.compile and IPUStrategy.run",
            Tout=[x.dtype for x in specs],
            name=name or type(meaning).__name__.lower(),
        )
    op = made[0].op if specs else made
    for output, spec in zip(op.outputs, specs):
        output.set_shape(spec.shape)
    label(op, meaning)
    settle(op)
    return op


def settle(op: Any) -> None:
    """Fixes what `op` waits for, before its `tf.function` chains all stateful ops together."""
    if op.graph.building_function and not hasattr(op, "meshipu_waits"):
        op.meshipu_waits = op.control_inputs


def waits_of(op: Any) -> list[Any]:
    return op.meshipu_waits if hasattr(op, "meshipu_waits") else op.control_inputs


def label(op: Any, meaning: object) -> None:
    op.meshipu_meaning = meaning


def meaning_of(op: Any) -> object:
    return getattr(op, "meshipu_meaning", None)


def region_of(op: Any) -> Region | None:
    """The ops that a loop's or a pipeline's marker stands for."""
    meaning = meaning_of(op)
    loop = meaning.loop if isinstance(meaning, Pipeline) else meaning
    return loop.region if isinstance(loop, Loop) else None


def walk(ops: Iterable[Any]) -> Iterator[Any]:
    """The ops, and those inside their branches, loops and calls."""
    for op in ops:
        yield op
        for graph in control_flow.inner_graphs(op):
            yield from walk(graph.get_operations())


def meets_replicas(ops: Iterable[Any]) -> bool:
    """Whether a cross-replica op is among the ops, or inside one."""
    return any(isinstance(meaning_of(op), Collective) for op in walk(ops))


@tf.RegisterGradient(_GRADIENT)
def _refuse_gradient(op: Any, *_: Tensor) -> list[None]:
    if isinstance(meaning_of(op), Given):
        return [None] * len(op.inputs)
    raise UserError(
        f"A gradient cannot pass through {op.name!r}. Take it inside the compiled function or the "
        "loop's body. For a loop that has to be differentiated, use tf.while_loop."
    )
