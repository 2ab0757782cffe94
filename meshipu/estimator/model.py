"""Calls a named model function, checks what it returns, and adds its training step."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, suggest
from meshipu.estimator.batching.examples import Examples
from meshipu.estimator.batching.padding import Padded, labels_of
from meshipu.history import line_at
from meshipu.lines import line_of
from meshipu.named import mtf
from meshipu.named.graph import all_operations

logger = logging.getLogger("meshipu")

TRAIN = tf.estimator.ModeKeys.TRAIN
EVAL = tf.estimator.ModeKeys.EVAL
PREDICT = tf.estimator.ModeKeys.PREDICT

_ARGUMENTS = ("mesh", "features", "labels", "mode", "params")
_RESERVED_METRICS = ("examples", "global_step", "loss")

Model = Callable[..., Any]


@dataclass(frozen=True)
class ModelOutput:
    """What a named model function returns. Every tensor is a Mesh TensorFlow tensor.

    Attributes:
        loss: Per-example losses, whose mean is minimized, or their mean as a scalar.
            Needed to train and to evaluate. If it is a softmax cross-entropy, entries whose label
            is -1 count neither in its mean nor in that of a metric of the same shape.
        predictions: Tensors with a batch dimension, by name. Needed to predict and to export.
        metrics: Per-example values or their means, by name. Evaluation averages them.
        optimizer: A Mesh TensorFlow optimizer; Adafactor by default. If it has a method
            `gradients(loss, variables)`, that computes the gradients.
        updates: More assignments for each training step, such as those of batch norm.
    """

    loss: Any = None
    predictions: Mapping[str, Any] | None = None
    metrics: Mapping[str, Any] | None = None
    optimizer: Any = None
    updates: Sequence[Any] = ()


@dataclass(frozen=True)
class BuiltModel:
    """A model's graph, ready to be lowered.

    Attributes:
        mesh: The mesh that the model was given.
        output: What the model returned.
        variables: The model's own variables, without the optimizer's.
        loss: The scalar loss, or None when predicting.
        gradients: By variable name, when training.
        updates: Every assignment of one training step.
        padded: The model's losses with their labels, if it has any. `output.loss` is then the
            mean of those that are not padding.
    """

    mesh: Any
    output: ModelOutput
    variables: Sequence[Any]
    loss: Any = None
    gradients: Mapping[str, Any] = field(default_factory=dict)
    updates: Sequence[Any] = ()
    padded: Padded | None = None

    @property
    def graph(self) -> Any:
        return self.mesh.graph


def build_model(
    model: Model, features: Any, labels: Any, mode: str, params: Any = None
) -> BuiltModel:
    """Builds `model` in a new Mesh TensorFlow graph, with all that `mode` needs."""
    built = call_model(model, features, labels, mode, params)
    if mode == PREDICT:
        return built
    built = replace(built, loss=mtf.reduce_mean(widen(built.output.loss)))
    return add_training(built) if mode == TRAIN else built


def call_model(model: Model, features: Any, labels: Any, mode: str, params: Any) -> BuiltModel:
    """Builds the forward pass alone."""
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    offered = dict(zip(_ARGUMENTS, (mesh, features, labels, mode, params or {})))
    try:
        output = model(**{name: offered[name] for name in model_arguments(model)})
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(error, UserError):
            error.at(line_of(error))
        if labels is None and "None" in str(error):
            error.add_note(
                "`labels` is None here, as it always is when predicting or exporting. "
                "Return the predictions before using it."
            )
        elif "float64" in str(error) and "float32" in str(error):
            error.add_note(
                "NumPy makes float64 by default, and weights are float32. If the features or "
                "labels are float64, cast them with .astype('float32')."
            )
        elif "shape" in str(error).lower() and (
            not isinstance(error, UserError) or "import_tf_tensor failed" in str(error)
        ):
            shapes = tf.nest.map_structure(
                lambda x: str(getattr(x, "shape", None)), (features, labels)
            )
            error.add_note(
                "The model was given features of shape {} and labels of shape {}. The first "
                "dimension must be the batch, as after dataset.batch(n).".format(*shapes)
            )
        raise
    output, padded = _checked(output, mode), None
    _warn_of_idle_prints(mesh.graph, output)
    if mode != PREDICT and (loss_labels := labels_of(output.loss)):
        padded = Padded(widen(output.loss), loss_labels)
        output = replace(output, loss=padded.mean())
    return BuiltModel(mesh, output, tuple(mesh.graph.all_variables), padded=padded)


def _warn_of_idle_prints(graph: Any, output: ModelOutput) -> None:
    if prints := [op for op in graph.operations if isinstance(op, mtf.PrintOperation)]:
        used = {x for op in all_operations(graph.operations) for x in op.inputs}
        used.update(
            [output.loss], *((x or {}).values() for x in (output.predictions, output.metrics))
        )
        for op in (op for op in prints if op.outputs[0] not in used):
            logger.warning("%s: mtf.Print prints only if its result is used.", line_at(op))


def add_training(built: BuiltModel) -> BuiltModel:
    """Adds the gradients of `built.loss`, and the optimizer's assignments."""
    variables = list(built.graph.trainable_variables)
    optimizer = optimizer_of(built.output)
    if hasattr(optimizer, "gradients"):
        gradients = optimizer.gradients(built.loss, variables)
    else:
        gradients = mtf.gradients([built.loss], [variable.value for variable in variables])
    reached = {v: gradient for v, gradient in zip(variables, gradients) if gradient is not None}
    if not reached:
        raise UserError(
            "The loss depends on no trainable variable, so there is nothing to train. "
            "Make weights with mtf.get_variable or mtf.layers, on the mesh that the model is given."
        )
    if idle := [variable.name for variable in variables if variable not in reached]:
        logger.warning("The loss does not depend on %s; training leaves them be.", ", ".join(idle))
    masters = {variable.get_master().name for variable in built.graph.all_variables}
    if outside := [v.op.name for v in tf.trainable_variables() if v.name not in masters]:
        raise UserError(
            "Gradients stop at mtf.import_tf_tensor, so these TensorFlow variables would not be "
            f"trained: {', '.join(outside)}. Make them with mtf.get_variable, or with "
            "trainable=False if they are meant to stay as they are."
        )
    updates = optimizer.apply_grads(list(reached.values()), list(reached))
    return replace(
        built,
        gradients={variable.name: gradient for variable, gradient in reached.items()},
        updates=(*updates, *built.output.updates),
    )


def gradient_norm(built: BuiltModel) -> Any:
    """The norm of all gradients as one vector. `nn.Clipped` has the same sums, and shares them."""
    squares = [mtf.reduce_sum(mtf.square(widen(x))) for x in built.gradients.values()]
    return mtf.sqrt(mtf.add_n([mtf.to_float(x) for x in squares]))


def examples_first(output: ModelOutput, examples: Examples, size: int) -> dict[str, Any]:
    """The predictions, each with a row for each of the `size` examples."""
    predictions = dict(output.predictions or {})
    for name, x in predictions.items():
        if axis := examples.axis(x):
            dims = x.shape.dims
            predictions[name] = mtf.transpose(x, [dims[axis], *dims[:axis], *dims[axis + 1 :]])
        elif not examples.leads(x):
            raise UserError(
                f"The prediction {name!r} has shape {x.shape}, with no batch dimension of "
                f"size {size}. Predictions need a row for each example."
            )
    return predictions


def optimizer_of(output: ModelOutput) -> Any:
    return output.optimizer or mtf.optimize.AdafactorOptimizer()


def widen(x: Any) -> Any:
    """Casts to a type that can be averaged: float32, unless `x` is float64."""
    return x if x.dtype in (tf.float32, tf.float64) else mtf.cast(x, tf.float32)


def model_arguments(model: Model) -> list[str]:
    """Returns the arguments to pass to `model`, or explains what is wrong with its signature."""
    form = f"A model is a function of `mesh` and any of {', '.join(_ARGUMENTS[1:])}."
    if not callable(model):
        raise UserError(f"The model is {model!r}, which cannot be called. {form}")
    parameters = inspect.signature(model).parameters
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in _ARGUMENTS and parameter.default is parameter.empty and not variadic:
            raise UserError(
                f"The model takes an unknown argument {name!r}.{suggest(name, _ARGUMENTS)} {form}"
            )
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_all and "mesh" not in parameters:
        raise UserError(
            f"The model does not take `mesh`. {form} For a function that returns its own "
            "EstimatorSpec, use meshipu.SafeEstimator."
        )
    bound = model.keywords if isinstance(model, functools.partial) else ()
    return [name for name in _ARGUMENTS if (takes_all or name in parameters) and name not in bound]


def _checked(output: Any, mode: str) -> ModelOutput:
    if isinstance(output, mtf.Tensor):
        output = ModelOutput(loss=output)
    if not isinstance(output, ModelOutput):
        raise UserError(
            f"The model returned {_kind(output)}. Return a meshipu.ModelOutput, or the loss as a "
            "Mesh TensorFlow tensor."
        )
    if mode == PREDICT and not output.predictions:
        raise UserError(
            "The model has nothing to predict. Return "
            "meshipu.ModelOutput(predictions={'name': tensor}) when `labels` is None."
        )
    if mode != PREDICT and output.loss is None:
        raise UserError(
            f"The model returned no loss in mode {mode!r}. Return meshipu.ModelOutput(loss=...), "
            "and check that the input function gives (features, labels) pairs."
        )
    tensors = {} if output.loss is None else {"loss": output.loss}
    for what, table in (("predictions", output.predictions), ("metrics", output.metrics)):
        if table is not None and not isinstance(table, Mapping):
            raise UserError(f"The model's {what} are {_kind(table)}. Use a dict, {{name: tensor}}.")
        tensors.update({f"{what}[{name!r}]": x for name, x in (table or {}).items()})
    for what, x in tensors.items():
        if not isinstance(x, mtf.Tensor):
            raise UserError(
                f"The model's {what} is {_kind(x)}, not a Mesh TensorFlow tensor. Compute it with "
                "mtf operations, or bring it in with mtf.import_tf_tensor."
            )
    for name in set(output.metrics or ()).intersection(_RESERVED_METRICS):
        raise UserError(f"Evaluation reports {name!r} itself. Give the metric another name.")
    if output.optimizer is not None and (
        isinstance(output.optimizer, type) or not hasattr(output.optimizer, "apply_grads")
    ):
        raise UserError(
            f"The model's optimizer is {output.optimizer!r}. Use a Mesh TensorFlow optimizer, "
            "such as mtf.optimize.SgdOptimizer(0.1)."
        )
    updates = tf.nest.flatten(output.updates)
    for update in updates:
        if not isinstance(update, mtf.Operation):
            raise UserError(f"The model's updates hold {_kind(update)}. Use mtf.assign's result.")
    return replace(output, updates=tuple(updates))


def _kind(value: Any) -> str:
    if value is None:
        return "None"
    return "a TensorFlow tensor" if tf.is_tensor(value) else f"a {type(value).__name__}"
