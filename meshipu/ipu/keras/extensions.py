"""Makes the Keras models of an IPUStrategy's scope run on IPUs. Other models stay as they are.

Keras's own `fit`, `evaluate` and `predict` still do the looping. They are given other batches to
go through, and another function to call for each execution.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from meshipu.compat.internals.keras import models, optimizers, saving
from meshipu.compat.internals.keras.models import around
from meshipu.compat.patching import replace
from meshipu.errors import UserError
from meshipu.ipu.keras._models import calls, extension, refusals, running, staging
from meshipu.ipu.keras._models.batches import Batches
from meshipu.ipu.keras._models.extension import is_extended
from meshipu.ipu.keras._models.setup import PREDICT, TEST, TRAIN

__all__ = ["scope"]

Stock = Callable[..., Any]


@contextlib.contextmanager
def scope(strategy: Any) -> Iterator[None]:
    """Extends the models that are constructed or loaded inside. They stay so afterwards."""
    _install()
    is_outermost = calls.strategy.get() is None
    token = calls.strategy.set(strategy)
    try:
        with refusals.other_keras_refused() if is_outermost else contextlib.nullcontext():
            yield
    finally:
        calls.strategy.reset(token)


@functools.cache
def _install() -> None:
    for name, method in inspect.getmembers(extension.Methods, inspect.isfunction):
        replace(models.Model, name, _Method(method))
    around(models.Model, "__init__", _initialize)
    around(models.Functional, "__init__", _initialize_graph)
    for kind in (models.Layer, models.Node):
        around(kind, "__init__", _note)
    around(models.Layer, "__call__", staging.call_layer)
    _extend(models.Model, "build", _build)
    _extend(models.Model, "compile", _compile)
    _extend(models.Model, "fit", _fit)
    for name in ("add", "pop"):
        _extend(models.Sequential, name, _change_layers)
    for mode in (TRAIN, TEST, PREDICT):
        _extend(models.Model, f"make_{mode}_function", functools.partial(_make_function, mode))
    models.divert_data(_batches)
    models.divert_final_logs(lambda stock, x, logs: logs if is_extended(x) else stock(x, logs))
    models.divert_batch_hooks(_call_batch_hook)
    models.allow_backups(is_extended)
    optimizers.keep_state_in_archives()
    saving.restore_optimizers(is_extended)
    saving.keep("ipu", extension.write, extension.read)


def _extend(owner: type, name: str, hook: Callable[..., Any]) -> None:
    def choose(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(hook, stock) if is_extended(model) else stock
        return own(model, *args, **kwargs)

    around(owner, name, choose)


class _Method:
    """A method that only extended models have."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, model: Any, owner: type) -> Any:
        if model is not None and not is_extended(model):
            raise AttributeError(
                f"{owner.__name__!r} object has no attribute {self._function.__name__!r}. Only a "
                "model that is constructed or loaded in an IPUStrategy's scope has it."
            )
        return self._function.__get__(model, owner)


def _initialize(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    if tf.distribute.get_strategy() is calls.strategy.get():
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise UserError(
                "Keras's `fit` needs eager execution to run on IPUs. Leave that on, and leave out "
                "--tf1. For a model in a graph, use IPUStrategy(enable_keras_extensions=False)."
            )
        extension.extend(model)


def _initialize_graph(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    if is_extended(model) and any(node in calls.tags for node in models.nodes_of(model)):
        extension.of(model).assignment.steps(model)  # It checks them.


def _note(stock: Stock, made: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(made, *args, **kwargs)
    calls.note(made)


def _build(stock: Stock, model: Any, input_shape: Any) -> None:
    is_symbolic = any(isinstance(x, models.KerasTensor) for x in tf.nest.flatten(input_shape))
    with model.distribute_strategy.scope():
        if is_symbolic:
            models.build_on(model, input_shape)
        else:
            with models.rehearsing(model):
                stock(model, input_shape)


def _compile(
    stock: Stock, model: Any, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("steps_per_execution") == "auto":
        raise UserError("On an IPU, steps_per_execution has to be a number, not 'auto'.")
    if kwargs.get("from_serialized"):
        kwargs.setdefault("steps_per_execution", extension.of(model).saved_steps)
    if isinstance(optimizer, str):
        with model.distribute_strategy.scope():
            optimizer = models.earlier_optimizer(optimizer)
    return stock(model, optimizer, *args, **kwargs)


def _change_layers(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(model, *args, **kwargs)
    assignment = extension.of(model).assignment
    assignment.is_stale = bool(assignment.stages)
    return result


def _fit(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses unfit validation data before the first epoch, and not after it."""
    bound = inspect.signature(stock).bind(model, *args, **kwargs)
    bound.apply_defaults()
    given, fields = bound.arguments, ("x", "y", "sample_weight")
    if given["validation_split"] and given["validation_data"] is None:
        whole = tuple(given[name] for name in fields)
        rest, given["validation_data"] = models.split_validation(whole, given["validation_split"])
        given.update(zip(fields, rest))
    try:
        if given["validation_data"]:
            models.prepare_validation(
                model,
                **dict(zip(fields, models.unpack(given["validation_data"]))),
                batch_size=given["validation_batch_size"] or given["batch_size"],
                steps_per_epoch=given["validation_steps"],
            )
        return stock(*bound.args, **bound.kwargs)
    finally:
        models.forget_validation(model)


def _batches(stock: Stock, *args: Any, **arguments: Any) -> Any:
    if not is_extended(arguments["model"]):
        return stock(*args, **arguments)
    # Only `fit` may shuffle, and only `predict` has no targets.
    mode = TRAIN if "shuffle" in arguments else TEST if "y" in arguments else PREDICT
    return Batches(mode, **arguments)


def _make_function(mode: str, stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    made = stock(model, *args, **kwargs)
    if not isinstance(made, running.Function):
        setattr(model, f"{mode}_function", made := running.Function(model, made))
        model.train_tf_function = None  # TensorBoard would ask it for a graph that it never traced.
    return made


def _call_batch_hook(
    stock: Stock, callbacks: Any, mode: str, hook: str, step: int, logs: Any = None
) -> None:
    """Asynchronous hooks are left to the execution that follows."""
    model = getattr(callbacks, "model", None)
    if not (is_extended(model) and extension.of(model).asynchronous.get(mode)):
        stock(callbacks, mode, hook, step, logs)
    elif hook == "begin":
        running.hooks.set(
            lambda hook, offset, logs: stock(callbacks, mode, hook, step + offset, logs)
        )
