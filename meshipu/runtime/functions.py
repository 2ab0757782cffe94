"""Functions that are traced once and then called on any number of devices."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.ir.types import DType, Value

Tensor = Any
# One tensor for each device of the mesh.
Slices = Sequence[Tensor]
Style = Literal["opaque", "compiled", "inlined"]

_AS_WRITTEN = tf.ConfigProto(
    allow_soft_placement=True,
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}},
).SerializeToString()

HANDLE = tf.TensorSpec([], tf.resource)


def spec(value: Value) -> Any:
    """The type of one device's slice of `value`."""
    dtype = DType.BOOL if value.dtype == DType.TOKEN else value.dtype
    return tf.TensorSpec(value.shape if value.static else None, dtype)


class DeviceFunction:
    """A traced function that adds a single op to the graph for each call.

    Args:
        body: Takes a tensor for each spec and returns a list of tensors.
        specs: The types of the arguments.
        name: The name of the calls.
        style: Whether the runtime calls the function as it is, has XLA compile it for each
            device, or copies its ops into the graph.
        effects: Whether the body has side effects, which must run though no result needs them.
    """

    def __init__(
        self,
        body: Callable[..., Sequence[Tensor]],
        specs: Sequence[Any],
        name: str,
        style: Style = "opaque",
        effects: bool = False,
    ) -> None:
        graph = graphs.trace(body, specs, name, effects)
        attributes = graphs.FUNCTION_ATTRIBUTES[style]
        self._name, self._function = name, graphs.define(graph, attributes)
        self._inlined = style == "inlined"
        self.captures: Sequence[Tensor] = list(graph.external_captures)
        self._attrs = {
            "f": tf.AttrValue(func={"name": self._function.name}),
            "Tin": tf.AttrValue(list={"type": [x.dtype.as_datatype_enum for x in graph.inputs]}),
            "Tout": tf.AttrValue(list={"type": [x.dtype.as_datatype_enum for x in graph.outputs]}),
            "config_proto": tf.AttrValue(s=_AS_WRITTEN),
        }
        self._call = (
            "PartitionedCall" if style == "compiled" and not effects else "StatefulPartitionedCall"
        )
        self._attrs |= {name: tf.AttrValue(b=True) for name in graphs.CALL_ATTRIBUTES[style]}

    def __call__(self, device: str, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Calls the function on `device`. The arguments end with those for its `captures`."""
        if tf.executing_eagerly():
            with tf.device(device):
                return list(self._function.call_flat(*arguments) or ())
        graphs.add_function(self._function)
        op = graphs.create_op(self._call, arguments, self._attrs, self._name, device)
        if self._inlined and graphs.Context().is_in_control_flow:
            # The function's constants join a loop or branch only if the call has a control input.
            with tf.device(device):
                graphs.add_control_inputs(op, [tf.constant(True).op])
        return list(op.outputs)
