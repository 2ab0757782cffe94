"""Runs a file that `application_compile_op` wrote, one element for each call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError

from meshipu import paths
from meshipu.compat.internals import freezing
from meshipu.errors import UserError
from meshipu.ipu.serving import _step
from meshipu.runtime.functions import Tensor

__all__ = [
    "RuntimeContext",
    "embedded_runtime_call",
    "embedded_runtime_start",
    "embedded_runtime_stop",
]

# The file is a `saved_model.pb` with this signature, whose keys are these words and a number.
SIGNATURE = "meshipu_application_1"
ELEMENT, RESULT, START = "element_", "result_", "start_"


@dataclass(frozen=True)
class RuntimeContext:
    """A loaded application, with the values that it was started with."""

    _name: str
    _function: Any
    _starts: Mapping[str, Tensor]
    _element: Mapping[str, Any]
    _results: Mapping[str, Any]

    def name(self) -> str:
        return self._name

    def output_types(self) -> list[Any]:
        return [spec.dtype for spec in self._results.values()]

    def start_output(self) -> Any:
        """What to wait for before a call. It is ready at once."""
        return tf.constant(self._name)


def embedded_runtime_start(
    executable_file: paths.PathLike,
    inputs: Sequence[Any] | Mapping[str, Any],
    name: str,
    timeout: int | None = None,
) -> RuntimeContext:
    """Loads an application.

    Args:
        executable_file: From `experimental_application_compile_op`. It is read at once.
        inputs: The application's inputs and then its variables, unless those are frozen: a list, or
            a dict by their names. Tensors and variables among them are read at each call.
        name: The context's name.
        timeout: How long the hardware waits to fill its pipeline. It changes nothing.
    """
    contents = paths.as_path(executable_file).read_bytes()
    signature = _signature_in(contents, executable_file)
    starts = _specs(signature.inputs, START)
    names = [signature.inputs[key].name.removesuffix(":0") for key in starts]
    if isinstance(inputs, Mapping):
        by_name = {key.removeprefix("XLA_Args/").removesuffix(":0"): x for key, x in inputs.items()}
        fits, values = by_name.keys() == set(names), [by_name.get(key) for key in names]
    else:
        fits, values = len(inputs) == len(names), list(inputs)
    if not fits:
        found = list(inputs) if isinstance(inputs, Mapping) else f"{len(inputs)} values"
        raise UserError(f"The application starts with the inputs {names}, but it is given {found}.")
    tensors = _step.converted(dict(zip(names, values)), dict(zip(names, starts.values())))
    return RuntimeContext(
        name,
        _step.load(contents, SIGNATURE),
        {key: x if tf.is_tensor(x) else y for key, x, y in zip(starts, values, tensors.values())},
        _specs(signature.inputs, ELEMENT),
        _specs(signature.outputs, RESULT),
    )


def embedded_runtime_call(inputs: Sequence[Any], context: RuntimeContext) -> list[Tensor]:
    """The outfeed's entry for one element of the infeed. Both are flat lists of tensors."""
    if not isinstance(inputs, list | tuple) or len(inputs) != len(context._element):
        raise UserError(
            f"The application takes a list of {len(context._element)} tensors, like an element of "
            f"its infeed, but it is given {inputs!r}."
        )
    element = _step.converted(dict(zip(context._element, inputs)), context._element)
    starts = {key: tf.convert_to_tensor(x) for key, x in context._starts.items()}
    results = context._function(**element, **starts)
    return [results[key] for key in context._results]


def embedded_runtime_stop(context: RuntimeContext) -> Any:
    """An op with nothing to wait for: no loop runs between calls."""
    return tf.no_op()


def _signature_in(contents: bytes, path: paths.PathLike) -> Any:
    try:
        graphs = freezing.SavedModel.FromString(contents).meta_graphs
    except DecodeError:
        graphs = []
    if not graphs or SIGNATURE not in graphs[0].signature_def:
        raise UserError(
            f"'{path!s}' is no application that this version of meshipu can run. An executable "
            "from Poplar needs Poplar. Write the file with experimental_application_compile_op."
        )
    return graphs[0].signature_def[SIGNATURE]


def _specs(tensors: Mapping[str, Any], word: str) -> dict[str, Any]:
    """Those whose keys start with `word`, by their numbers."""
    keys = [f"{word}{k}" for k in range(sum(key.startswith(word) for key in tensors))]
    return {key: tf.TensorSpec(tensors[key].tensor_shape, tensors[key].dtype) for key in keys}
