"""What `Saver`, `init_from_checkpoint` and `Session.run` expect of a variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.trackable import base as trackable
from tensorflow.python.training.saving import saveable_object
from tensorflow.python.util import object_identity

from meshipu.compat.internals.graphs import Context, create_op, is_at_hand

SaveableObject: Any = saveable_object.SaveableObject
SaveSpec: Any = saveable_object.SaveSpec


class VariableProtocol(trackable.Trackable):
    """The private half of a variable's interface, in terms of a few public members.

    This is no `tf.Variable`, because savers would then read and write its handle directly. As a
    trackable that acts as a resource variable, it is asked for a saveable of its own.
    """

    name: str
    handle: Any
    trainable: bool
    snapshot: Any
    # What an imported meta graph reads. Once there are slices it fails, rather than show one.
    handle_read: Any
    # `init_from_checkpoint` overwrites these two.
    _initializer_op: Any = None
    _initial_value: Any = None

    def saveable(self, name: str) -> Any:
        raise NotImplementedError

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        return {trackable.VARIABLE_VALUE_KEY: lambda name=None: self.saveable(name or self.op.name)}

    def _should_act_as_resource_variable(self) -> None:
        """TensorFlow only looks for this name."""

    def _as_graph_element(self) -> Any:
        return self.snapshot

    _save_slice_info = None

    def _get_save_slice_info(self) -> None:
        """A warm start with a vocabulary asks which partition of a larger variable this is."""

    @property
    def op(self) -> Any:
        return self.handle.op

    @property
    def _shared_name(self) -> str:
        return str(self.name).removesuffix(":0")

    def ref(self) -> Any:
        return object_identity.Reference(self)

    def to_proto(self, export_scope: str | None = None) -> Any:
        prefix = f"{export_scope.rstrip('/')}/" if export_scope else ""
        if not self.handle.name.startswith(prefix):
            return None
        return variable_pb2.VariableDef(
            variable_name=self.handle.name.removeprefix(prefix),
            initializer_name=self._initializer_op.name.removeprefix(prefix),
            snapshot_name=self.handle_read.name.removeprefix(prefix),
            is_resource=True,
            trainable=self.trainable,
        )


def variable_around(handle: Any, shape: Any, dtype: Any) -> Any:
    """A resource variable whose storage is `handle`."""
    return resource_variable_ops.BaseResourceVariable(
        trainable=False, shape=shape, dtype=dtype, handle=handle, in_graph_mode=True
    )


def new_handles(names: Sequence[str], devices: Sequence[str], shape: Any, dtype: Any) -> list[Any]:
    """Variable handles, which have no storage until something is assigned to them.

    A large mesh has tens of thousands, so they are made from node definitions directly. One whose
    device is empty follows the current device scope.
    """
    handles = []
    if tf.executing_eagerly():
        for device in devices:
            with tf.device(device):
                variable = resource_variable_ops.UninitializedVariable(shape=shape, dtype=dtype)
            handles.append(variable.handle)
        return handles
    graph = tf.get_default_graph()
    node = tf.NodeDef(op="VarHandleOp")
    node.attr["dtype"].type = dtype.as_datatype_enum
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
    definition = graph.op_def_for_type(node.op)
    with tf.name_scope(None):
        for name, node.device in zip(names, devices):
            node.name = graph.unique_name(name)
            node.attr["shared_name"].s = node.name.encode()
            op = tf.Operation.from_node_def(node, graph, op_def=definition)
            if not node.device:
                graph._apply_device_functions(op)
            handles.append(op.outputs[0])
    return handles


def shape_held(handle: Any) -> Any:
    """The shape of the variable behind a symbolic handle, as far as that is known."""
    if handle.op.type == "VarHandleOp":
        return tf.TensorShape(handle.op.get_attr("shape"))
    contents = resource_variable_ops.get_resource_handle_data(handle).shape_and_type
    return tf.TensorShape(contents[0].shape if contents else None)


def named_handle(name: str, dtype: Any, shape: Sequence[int] = ()) -> Any:
    """A handle to the variable of this name, which no collection or checkpoint knows."""
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)


def read_missing(message: str) -> Any:
    """A bool whose computation raises a FailedPreconditionError that quotes `message`.

    No op raises that error on request, but reading a variable that does not exist does.
    """
    return tf.raw_ops.ReadVariableOp(resource=named_handle(f"[{message}]", tf.bool), dtype=tf.bool)


def assign_all(handles: Mapping[str, Any], value: Any) -> list[Any]:
    """Assigns one value to the handle on each device, and returns the ops."""
    if not Context().is_plain:
        writes = [tf.raw_ops.AssignVariableOp(resource=x, value=value) for x in handles.values()]
        return [write for write in writes if write is not None]
    return [
        create_op("AssignVariableOp", [handle, value], {}, "write", device)
        for device, handle in handles.items()
    ]


def read(handle: Any, dtype: Any, device: str) -> Any:
    """A variable's value. If `device` is empty, the read follows the current device scope."""
    if not is_at_hand(handle):
        with tf.device(device):
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    attrs = {"dtype": tf.AttrValue(type=dtype.as_datatype_enum)}
    return create_op("ReadVariableOp", [handle], attrs, "ReadVariableOp", device or None).outputs[0]


def has_value(handle: Any) -> Any:
    """Whether anything has been assigned to a variable."""
    if not is_at_hand(handle):
        return tf.raw_ops.VarIsInitializedOp(resource=handle)
    return create_op("VarIsInitializedOp", [handle], {}, "VarIsInitializedOp").outputs[0]


def read_all(handles: Sequence[Any], dtypes: Sequence[Any], device: str) -> list[Any]:
    """Reads many variables with one op, whose error names those that are not initialized."""
    if tf.executing_eagerly():
        return [tf.raw_ops.ReadVariableOp(resource=x, dtype=t) for x, t in zip(handles, dtypes)]
    attrs = {
        "N": tf.AttrValue(i=len(handles)),
        "dtypes": tf.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in dtypes]}),
    }
    return list(create_op("_ReadVariablesOp", handles, attrs, "read", device).outputs)


def initial_accumulator(optimizer: Any) -> float:
    """What the slot of an Adagrad optimizer starts at."""
    return float(optimizer._initial_accumulator_value)
