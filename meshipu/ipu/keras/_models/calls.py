"""The layer calls that a model makes, and the stages that `PipelineStage` has given them."""

import contextvars
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from meshipu.compat.internals.keras import models
from meshipu.errors import UserError, check_count

_LOG = logging.getLogger("meshipu")

# The strategy whose scope is open, if it extends Keras.
strategy: contextvars.ContextVar[Any] = contextvars.ContextVar("strategy", default=None)
# Is told of each stage that opens while a pipeline is traced.
on_stage: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar(
    "on_stage", default=None
)
_open: contextvars.ContextVar[int | None] = contextvars.ContextVar("open", default=None)
_nodes: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("nodes", default=None)
# The stage of each layer, and of each node, that was made in one.
tags: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# The models whose `call` opens stages.
_staging: weakref.WeakSet[Any] = weakref.WeakSet()


class PipelineStage:
    """Assigns a stage to the layers that are made inside, and to the calls. A call's stage wins."""

    def __init__(self, stage: int) -> None:
        if stage is None:
            raise UserError("A pipeline stage is a whole number from 0 up, not None.")
        self._stage = check_count("The pipeline stage", stage, 0)

    def __enter__(self) -> "PipelineStage":
        caller = models.calling_layer()
        # A model is also called to be saved, wherever that is done.
        if strategy.get() is None and caller is None:
            raise RuntimeError(
                "PipelineStage may only be used inside the scope of an IPUStrategy that has "
                "enable_keras_extensions."
            )
        if _open.get() is not None:
            raise RuntimeError(f"Pipeline stages must not be nested. Close stage {_open.get()}.")
        if isinstance(caller, models.Model):
            _staging.add(caller)
        elif caller is not None:
            _LOG.warning(
                "The stages inside %r have no effect, as a layer is never split. Derive it from "
                "keras.Model.",
                caller.name,
            )
        if notify := on_stage.get():
            notify(self._stage or 0)
        self._token = _open.set(self._stage)
        return self

    def __exit__(self, *error: object) -> None:
        _open.reset(self._token)


def note(made: Any) -> None:
    """Has to be told of each new layer and node."""
    if (stage := _open.get()) is not None:
        tags[made] = stage
    if isinstance(made, models.Node) and (nodes := _nodes.get()) is not None:
        nodes.append(made)


def has_tags(model: Any) -> bool:
    """Whether `PipelineStage` was used inside a model. A subclass has to have been called."""
    for layer in model.layers:
        if layer in tags and not isinstance(layer, tf.keras.layers.InputLayer):
            return True
        if isinstance(layer, models.Model) and has_tags(layer):
            return True
    return model in _staging or any(node in tags for node in models.nodes_of(model))


def may_hide_stages(model: Any) -> bool:
    """Whether a model is or holds a subclass that has never been called."""
    if isinstance(model, models.Functional):
        return any(may_hide_stages(x) for x in model.layers if isinstance(x, models.Model))
    return not models.has_been_called(model)


class Call(NamedTuple):
    """Values are known by their identity. A Sequential model that is not built has no nodes."""

    layer: Any
    node: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]

    @classmethod
    def of(cls, node: Any) -> "Call":
        return cls(node.layer, node, node.keras_inputs, tf.nest.flatten(node.outputs))


class Graph(NamedTuple):
    """A model's own calls, in the order in which it makes them."""

    inputs: Sequence[Any]
    calls: Sequence[Call]
    outputs: Sequence[Any]


class Graphs:
    """The graphs of a model and of those inside it. A subclass is traced once."""

    def __init__(self) -> None:
        self._traced: dict[Any, Graph] = {}

    def of(self, model: Any, node: Any = None) -> Graph:
        """`node` is the call of a nested model."""
        if isinstance(model, models.Sequential):
            nodes = {x.layer: x for x in models.nodes_of(model)}
            values = [[object()] for _ in range(len(model.layers) + 1)]
            pairs = zip(model.layers, itertools.pairwise(values))
            return Graph(values[0], [Call(x, nodes.get(x), *v) for x, v in pairs], values[-1])
        if isinstance(model, models.Functional):
            return Graph(model.inputs, list(map(Call.of, models.nodes_of(model))), model.outputs)
        if model not in self._traced:
            self._traced[model] = _trace(model, node)
        return self._traced[model]


def _trace(model: Any, node: Any) -> Graph:
    arguments = models.symbolic_arguments(model, node)
    if arguments is None:
        raise RuntimeError(
            f"The layer calls of {model.name!r} are not known until it is built. Call its build() "
            "with the shape of a batch, or with keras.Input."
        )
    nodes: list[Any] = []
    token = _nodes.set(nodes)
    try:
        with model.distribute_strategy.scope():
            outputs = models.call_symbolically(model, *arguments)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UserError(
            f"To split {model.name!r} into stages, its `call` has to work on keras.Input. Move "
            "what does not into a layer. If the model was loaded, give load_model its class in "
            f"custom_objects. The error was: {error}"
        ) from error
    finally:
        _nodes.reset(token)
    inputs = [x for x in tf.nest.flatten(arguments) if isinstance(x, models.KerasTensor)]
    known, calls = set(map(id, inputs)), []
    # A Sequential model that is built on the way makes nodes too, from inputs of its own.
    for call in map(Call.of, nodes):
        if not known.isdisjoint(map(id, call.inputs)):
            known.update(map(id, call.outputs))
            calls.append(call)
    return Graph(inputs, calls, tf.nest.flatten(outputs))
