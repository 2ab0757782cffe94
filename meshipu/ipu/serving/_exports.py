"""Traces a step with what comes before and after it, and writes the export."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import durable, paths
from meshipu.compat.internals import control_flow, freezing
from meshipu.errors import UserError, check_count
from meshipu.ipu._tracing import arguments, tracing
from meshipu.ipu.serving import _step
from meshipu.runtime.functions import Tensor

Function = Callable[..., Any]
_KEY = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def export_single_step(
    predict_step: Function,
    export_dir: paths.PathLike,
    iterations: int,
    predict_step_signature: Any = None,
    input_dataset: Any = None,
    variable_initializer: Callable[[Any], object] | None = None,
    output_names: str | Sequence[str] | None = None,
    preprocessing_step: Function | None = None,
    preprocessing_step_signature: Any = None,
    postprocessing_step: Function | None = None,
    postprocessing_step_signature: Any = None,
    purge_export_dir: bool = False,
    *,
    input_signature: Any = None,
) -> Function:
    """Writes a SavedModel whose signature `serving_default` runs the steps once.

    Args:
        predict_step: A function of tensors. It may create and read variables.
        export_dir: A folder that is empty, or absent.
        iterations: The length of the hardware's loop. It changes nothing.
        predict_step_signature: A `TensorSpec` for each argument. Without it they come from a
            `tf.function`'s own signature, from the step before, or from `input_dataset`.
        input_dataset: Its elements are like the first step's arguments. It is not read.
        variable_initializer: In graph mode, takes a session and gives the variables their values.
        output_names: A name for each result. By default a dict's keys, or `output_0` and so on.
        preprocessing_step: Its results are the arguments of `predict_step`.
        postprocessing_step: Its arguments are the results of `predict_step`.
        purge_export_dir: Whether to delete what is in `export_dir`, once the export is ready.
        input_signature: The older name of `predict_step_signature`.

    Returns:
        A function that runs what was exported. It gives a list, or a dict if the results are named.
    """
    check_count("iterations", iterations)
    folder = paths.as_path(export_dir)
    if folder.is_file():
        raise UserError(f"The export_dir '{folder}' is a file. Name a folder.")
    if not purge_export_dir and any(folder.glob("*")):
        raise UserError(
            f"The directory '{folder}' is not empty. Name a new one, or set purge_export_dir."
        )
    if input_signature is not None and predict_step_signature is not None:
        raise UserError("input_signature is the older name of predict_step_signature. Give one.")
    if input_signature is not None:
        predict_step_signature = input_signature
    chain = _Chain(
        {
            "preprocessing_step": (preprocessing_step, preprocessing_step_signature),
            "predict_step": (predict_step, predict_step_signature),
            "postprocessing_step": (postprocessing_step, postprocessing_step_signature),
        },
        input_dataset,
        output_names,
    )
    contents = _stored(chain, variable_initializer)
    if purge_export_dir:
        for name in [old.name for old in folder.glob("*")]:
            paths.remove(folder / name)
    folder.mkdir(parents=True, exist_ok=True)
    durable.replace(folder / _step.FILE, contents)
    return chain.caller(_step.load(contents, _KEY))


def export_pipeline(
    computational_stages: Sequence[Function],
    export_dir: paths.PathLike,
    iterations: int,
    inputs: Any = None,
    device_mapping: Sequence[int] | None = None,
    pipeline_schedule: Any = None,
    poplar_options: Any = None,
    name: str | None = None,
    predict_step_signature: Any = None,
    input_dataset: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Function:
    """`export_single_step` for stages that run one after another, on one device.

    The first stage takes `inputs`, which are stored in the export, and then the arguments.
    `device_mapping`, `pipeline_schedule`, `poplar_options` and `name` change nothing.
    """
    stages, fixed = arguments.as_list(computational_stages), arguments.as_list(inputs)
    if not stages or not all(map(callable, stages)):
        raise UserError(f"computational_stages must be a list of functions, not {stages!r}.")

    def predict_step(*given: Tensor) -> Any:
        results = [*map(tf.convert_to_tensor, fixed), *given]
        for number, stage in enumerate(stages):
            results = arguments.call(stage, arguments.as_list(results), {}, f"stage {number}")
        return results

    parameters = list(inspect.signature(stages[0]).parameters.values())
    variadic = [x for x in parameters[: len(fixed)] if x.kind is x.VAR_POSITIONAL]
    own_signature = getattr(stages[0], "input_signature", None)
    vars(predict_step).update(
        __signature__=inspect.Signature(variadic or parameters[len(fixed) :]),
        input_signature=own_signature and own_signature[len(fixed) :],
    )
    return export_single_step(
        predict_step, export_dir, iterations, predict_step_signature, input_dataset, *args, **kwargs
    )


def export_keras(
    model: Any,
    export_dir: paths.PathLike,
    batch_size: int | None = None,
    output_names: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Function:
    """`export_single_step` for a built Keras model. `batch_size` replaces that of its inputs."""
    if not tf.executing_eagerly():
        raise UserError("export_keras needs eager execution. In a graph, use export_single_step.")
    if (saved := model.save_spec(dynamic_batch=False)) is None:
        raise UserError("The model's inputs are not known yet. Call it, or fit it, first.")
    inputs = saved[0][0]
    specs = tf.nest.flatten(inputs)
    if check_count("batch_size", batch_size):
        specs = [tf.TensorSpec([batch_size, *x.shape[1:]], x.dtype, x.name) for x in specs]

    def predict_step(*given: Tensor) -> Any:
        return model(tf.nest.pack_sequence_as(inputs, given), training=False)

    return export_single_step(
        predict_step, export_dir, 1, specs, output_names=output_names, **kwargs
    )


class _Chain:
    """The steps as one function.

    Attributes:
        inputs: The spec of each argument, by its name in the signature.
        outputs: The name of each result, once the function has been called.
    """

    def __init__(
        self, steps: Mapping[str, tuple[Function | None, Any]], dataset: Any, names: Any
    ) -> None:
        self._steps = {}
        for role, (step, specs) in steps.items():
            if step is not None:
                own = getattr(step, "input_signature", None)
                self._steps[role] = step, _specs(role, own if specs is None else specs)
            elif specs is not None:
                raise UserError(f"There is a {role}_signature, but no {role}.")
        role, (first, specs) = next(iter(self._steps.items()))
        if specs is None and dataset is None:
            raise UserError(f"The arguments of {role} are unknown. Give {role}_signature.")
        specs = _specs(role, dataset.element_spec) if specs is None else specs
        self.inputs = dict(zip(_argument_names(first, specs or ()), specs or ()))
        self.outputs: list[str] = arguments.as_list(names)
        self._is_named = names is not None

    def __call__(self, *given: Tensor) -> list[Tensor]:
        results: Any = given
        for role, (step, specs) in self._steps.items():
            values = [tf.convert_to_tensor(x) for x in tf.nest.flatten(results)]
            fits = (spec.is_compatible_with(x) for spec, x in zip(specs or (), values))
            if specs is not None and not (len(specs) == len(values) and all(fits)):
                raise UserError(f"{role} is given {values}, but its signature is {specs}.")
            results = arguments.call(step, values, {}, role)
        flat = tf.nest.flatten(results)
        if not flat or any(x is None or isinstance(x, tf.Operation) for x in flat):
            raise UserError(f"The last step must return tensors, but it returned {results!r}.")
        if not self._is_named:
            self._is_named = isinstance(results, Mapping)
            numbered = [f"output_{k}" for k in range(len(flat))]
            self.outputs = sorted(results) if self._is_named else numbered
        if not len(set(self.outputs)) == len(self.outputs) == len(flat):
            raise UserError(
                f"The step has {len(flat)} results, and each needs a name of its own, but the "
                f"output_names are {self.outputs}."
            )
        return [tf.identity(x) for x in flat]

    def caller(self, function: Function) -> Function:
        """Gives a loaded signature the arguments and results of the steps."""

        def run(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(self.inputs, args), **kwargs)
            if len(args) + len(kwargs) != len(self.inputs) or given.keys() != self.inputs.keys():
                raise TypeError(f"The exported step takes the arguments {list(self.inputs)}.")
            results = function(**_step.converted(given, self.inputs))
            return results if self._is_named else [results[name] for name in self.outputs]

        return run


def _specs(role: str, signature: Any) -> list[Any] | None:
    specs = None if signature is None else arguments.as_list(signature)
    if not all(isinstance(x, tf.TensorSpec) for x in specs or ()):
        raise UserError(
            f"The signature of {role} must have a tf.TensorSpec for each argument, but it is "
            f"{signature!r}."
        )
    return specs


def _argument_names(function: Function, specs: Sequence[Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    own = dict(enumerate(x.name for x in parameters if x.kind < x.VAR_POSITIONAL))
    names = [spec.name or own.get(k, f"input_{k}") for k, spec in enumerate(specs)]
    if len(set(names)) < len(names):
        raise UserError(f"Each argument needs a name of its own, but they are {names}.")
    return names


def _stored(chain: _Chain, initializer: Callable[[Any], object] | None) -> bytes:
    if initializer is not None and (tf.executing_eagerly() or not callable(initializer)):
        raise UserError(
            "variable_initializer is a function of a session, for graph mode only, but it is "
            f"{initializer!r}. Under eager execution, variables are exported as they are."
        )
    specs = list(chain.inputs.values())
    if tf.executing_eagerly():
        traced = tf.function(lambda *given: chain(*given), specs).get_concrete_function()
        _step.require_pure(traced.graph.get_operations())
        frozen = freezing.freeze_function(traced)
        inputs, outputs = frozen.inputs, frozen.outputs
    else:
        with control_flow.functional(True), tracing.resource_variables():
            inputs = [tf.placeholder(x.dtype, x.shape) for x in specs]
            outputs = chain(*inputs)
    step = _step.Step(outputs, keep=inputs)
    if unfed := [op.name for op in step.placeholders if op not in {x.op for x in inputs}]:
        raise UserError(f"The step uses the placeholders {unfed}. Make them its arguments.")
    signature = _step.signature(
        {key: (x.name, x) for key, x in zip(chain.inputs, inputs, strict=True)},
        dict(zip(chain.outputs, outputs)),
    )
    return freezing.saved_model(step.frozen(_values(step, initializer)), {_KEY: signature})


def _values(step: _step.Step, initializer: Callable[[Any], object] | None) -> list[Any]:
    if initializer is None and not step.variables:
        return []
    reads = step.reads()
    with tf.Session() as session:
        if initializer:
            initializer(session)
        try:
            return list(session.run(reads))
        except tf.errors.FailedPreconditionError as error:
            raise UserError(
                "Some of the step's variables have no value. Give a variable_initializer: a "
                "function that initializes or restores them all in the session that it is given. "
                f"They are {', '.join(op.name for op in step.variables)}."
            ) from error
