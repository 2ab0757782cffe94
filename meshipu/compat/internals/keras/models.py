"""The places at which a Keras model can be watched, and given another way to run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tf_keras.src import callbacks, optimizers
from tf_keras.src.engine import base_layer, base_layer_utils, data_adapter, functional, node
from tf_keras.src.engine.input_layer import Input
from tf_keras.src.engine.keras_tensor import KerasTensor
from tf_keras.src.engine.sequential import Sequential
from tf_keras.src.engine.training import Model
from tf_keras.src.layers.core import tf_op_layer
from tf_keras.src.optimizers import utils as optimizer_utils
from tf_keras.src.optimizers.legacy.optimizer_v2 import OptimizerV2
from tf_keras.src.utils import tf_utils

from meshipu.compat.patching import Undo, replace

__all__ = ["Functional", "Input", "KerasTensor", "Layer", "Model", "Node", "Sequential"]

Functional: Any = functional.Functional
Layer: Any = base_layer.Layer
Node: Any = node.Node
unpack = data_adapter.unpack_x_y_sample_weight
without_empty_gradients = optimizer_utils.filter_empty_gradients
split_validation = data_adapter.train_validation_split


def around(owner: Any, name: str, hook: Callable[..., Any]) -> Undo:
    """Replaces a function or method with `hook(stock, *args, **kwargs)`.

    The result passes for the stock one, so AutoGraph leaves it and the hook alone.
    """
    found = next(vars(x)[name] for x in getattr(owner, "__mro__", [owner]) if name in vars(x))
    stock = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(stock, *args, **kwargs)

    return replace(owner, name, classmethod(hooked) if isinstance(found, classmethod) else hooked)


def overrides(instance: Any, method: str) -> bool:
    """Whether a method is another than Keras's own."""
    return not getattr(instance, method).__module__.startswith("tf_keras.")


def calling_layer() -> Any:
    """The innermost layer whose `call` is running, or None."""
    return base_layer_utils.call_context().layer


def is_op(layer: Any) -> bool:
    """Whether Keras made the layer for an op on its symbolic tensors."""
    return type(layer).__module__ == tf_op_layer.__name__


def steps_per_execution(model: Any) -> int:
    return 1 if model.steps_per_execution is None else int(model.steps_per_execution.numpy())


def count_steps(model: Any, mode: str, steps: int) -> None:
    """Callbacks read these counters."""
    getattr(model, f"_{mode}_counter").assign_add(steps, read_value=False)


def nodes_of(model: Any) -> list[Any]:
    """The layer calls in a model's graph, if it has one, in the order in which it makes them."""
    depths = sorted(getattr(model, "_nodes_by_depth", {}).items(), reverse=True)
    return [x for _, nodes in depths for x in nodes if not x.is_input]


def node_index(call: Any) -> int:
    return int(call.layer._inbound_nodes.index(call))


def inbound_layers(layer: Any, index: int) -> list[Any]:
    return list(tf.nest.flatten(layer._inbound_nodes[index].inbound_layers))


def has_been_called(model: Any) -> bool:
    return bool(getattr(model, "_called", False))


def symbolic_arguments(model: Any, call: Any) -> tuple[Any, Any] | None:
    """New Keras inputs like those of the node `call`, or else those that built the model."""

    def new(x: Any) -> Any:
        spec = x.type_spec if isinstance(x, KerasTensor) else x
        return Input(type_spec=spec, name="input") if isinstance(spec, tf.TypeSpec) else x

    if call is not None:
        arguments = call.call_args, call.call_kwargs
    elif (arguments := model.save_spec()) is None:
        if model._build_input_shape is None:
            return None
        shapes = tf_utils.convert_shapes(model._build_input_shape, to_tuples=False)
        arguments = [tf.nest.map_structure(tf.TensorSpec, shapes)], {}
    return tf.nest.map_structure(new, tuple(arguments))


@contextlib.contextmanager
def rehearsing(model: Any) -> Iterator[None]:
    """Lets a model's `call` be called directly. It adds no losses and no metrics then."""
    vars(model).update(dict.fromkeys(("add_loss", "add_metric"), lambda *args, **kwargs: None))
    try:
        with base_layer_utils.call_context().enter(model, None, True, {}):
            yield
    finally:
        del vars(model)["add_loss"], vars(model)["add_metric"]


def call_symbolically(model: Any, args: Any, kwargs: Any) -> Any:
    """Runs the `call` of a subclass on Keras tensors."""
    if "training" in model._call_spec.arg_names[len(args) :]:
        kwargs = {"training": False} | kwargs
    # An op on the model's own weight draws a warning that training would miss the weight.
    with rehearsing(model), contextlib.ExitStack() as stack:
        stack.callback(replace(tf_op_layer.TFOpLambda, "_warn", lambda *_: None))
        return model.call(*args, **kwargs)


def build_on(model: Any, inputs: Any) -> None:
    """Builds a subclass for Keras inputs, whose types need not be float."""
    call_symbolically(model, [inputs], {})
    model._set_save_spec(inputs)
    Layer.build(model, tf.nest.map_structure(lambda x: x.shape, inputs))


def earlier_optimizer(name: str) -> Any:
    """The optimizer that a name meant up to Keras 2.10, or the name if it meant none."""
    if name.lower() in ("adadelta", "adagrad", "adam", "adamax", "ftrl", "nadam", "rmsprop", "sgd"):
        return optimizers.get(name, use_legacy_optimizer=True)
    return name


class _Tape:
    """Differentiates as graphs do. Each op of a gradient then knows its forward op."""

    def __enter__(self) -> "_Tape":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        return tf.gradients(target, sources, output_gradients)


def training_loss(model: Any, data: Any) -> tuple[Any, Any]:
    """The loss of a batch and its logs."""
    x, y, weights = unpack(data)
    predictions = model(x, training=True)
    loss = model.compute_loss(x, y, predictions, weights)
    model._validate_target_and_loss(y, loss)
    return loss, model.compute_metrics(x, y, predictions, weights)


def gradients(optimizer: Any, loss: Any, variables: Any) -> list[tuple[Any, Any]]:
    """The first half of `minimize`, which may scale the loss."""
    if isinstance(optimizer, OptimizerV2):
        return list(optimizer._compute_gradients(loss, variables, tape=_Tape()))
    if isinstance(optimizer, optimizers.TFOptimizer):
        return list(zip(_Tape().gradient(loss, variables), variables))
    return list(optimizer.compute_gradients(loss, variables, tape=_Tape()))


class Source(NamedTuple):
    """What Keras makes of the data that `fit`, `evaluate` or `predict` is given.

    Attributes:
        dataset: The batches. Those of arrays follow each other for all epochs.
        steps: How many make an epoch, if that is known.
        size: How many the data holds, if that is known.
        partial: The examples in a last batch of arrays that is not full.
        repeats: Whether `dataset` goes through the data once for each epoch.
        restarts: Whether each epoch starts `dataset` again.
    """

    dataset: Any
    steps: int | None
    size: int | None
    partial: int | None
    repeats: bool
    restarts: bool


def is_python_iterable(x: Any, y: Any) -> bool:
    kinds = data_adapter.TensorLikeDataAdapter, data_adapter.DatasetAdapter
    adapter = data_adapter.select_data_adapter(x, y)
    return not issubclass(adapter, (*kinds, data_adapter.ListsOfScalarsDataAdapter))


class Epochs(data_adapter.DataHandler):
    """Reads Keras's arguments. A subclass supplies `enumerate_epochs` and `steps`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, distribute=False)
        adapter, steps = self._adapter, self._inferred_steps
        size = adapter.get_size() or int(self._dataset.cardinality())
        self.source = Source(
            self._dataset,
            steps and int(steps),
            size if size >= 0 else None,
            adapter.partial_batch_size(),
            adapter.get_size() is not None,
            bool(adapter.should_recreate_iterator()),
        )

    def _validate_data_handler(self) -> None:
        pass

    def divide(self, steps: int, steps_per_execution: int) -> None:
        """Sets the numbers that callbacks see."""
        self._inferred_steps, self._step_increment = steps, steps_per_execution - 1

    def remaining_epochs(self) -> range:
        return range(self._initial_epoch, self._epochs)

    @property
    def steps_done(self) -> int:
        """Those of the first remaining epoch, if `BackupAndRestore` has saved in its middle."""
        return int(self._initial_step)

    @property
    def ran_out(self) -> bool:
        return bool(self._insufficient_data)


def divert_data(divert: Callable[..., Any]) -> Undo:
    """`divert(stock, model=, x=, ...)` makes the object that Keras's loops go through."""
    return around(data_adapter, "get_data_handler", divert)


def prepare_validation(model: Any, **arguments: Any) -> None:
    """Does before the first epoch what `fit` would do after it."""
    with model.distribute_strategy.scope():
        model._eval_data_handler = data_adapter.get_data_handler(model=model, **arguments)


def forget_validation(model: Any) -> None:
    if getattr(model, "_eval_data_handler", None) is not None:
        del model._eval_data_handler


def divert_final_logs(divert: Callable[..., Any]) -> Undo:
    """`divert(stock, model, logs)` gives an epoch's logs. Stock reads the metrics again."""
    return around(Model, "_validate_and_get_metrics_result", divert)


def divert_batch_hooks(divert: Callable[..., Any]) -> Undo:
    """`divert(stock, callbacks, mode, "begin" or "end", step, logs=)` calls the batch hooks."""
    return around(callbacks.CallbackList, "_call_batch_hook", divert)


def allow_backups(is_allowed: Callable[[Any], bool]) -> Undo:
    """`BackupAndRestore` refuses a model under any strategy that it does not list."""

    def begin(stock: Callable[..., Any], callback: Any, logs: Any = None) -> Any:
        if is_allowed(callback.model):
            callback._supported_strategies += (type(callback.model.distribute_strategy),)
        return stock(callback, logs)

    return around(callbacks.BackupAndRestore, "on_train_begin", begin)
