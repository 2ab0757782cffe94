"""What `Saver`, `init_from_checkpoint` and `Session.run` expect of a variable."""

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.python.trackable import base as trackable
from tensorflow.python.training.saving import saveable_object

SaveableObject: Any = saveable_object.SaveableObject
SaveSpec: Any = saveable_object.SaveSpec


class VariableProtocol(trackable.Trackable):
    """The private half of a variable's interface, in terms of a few public members.

    This is no `tf.Variable`, because savers would then read and write its handle directly. As a
    trackable that acts as a resource variable, it is asked for a saveable of its own.
    """

    handle: Any
    trainable: bool
    snapshot: Any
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

    @property
    def op(self) -> Any:
        return self.handle.op

    def to_proto(self, export_scope: str | None = None) -> Any:
        prefix = f"{export_scope.rstrip('/')}/" if export_scope else ""
        if not self.handle.name.startswith(prefix):
            return None
        return variable_pb2.VariableDef(
            variable_name=self.handle.name.removeprefix(prefix),
            initializer_name=self._initializer_op.name.removeprefix(prefix),
            snapshot_name=self.snapshot.name.removeprefix(prefix),
            is_resource=True,
            trainable=self.trainable,
        )


def variable_around(handle: Any, shape: Any, dtype: Any) -> Any:
    """A resource variable whose storage is `handle`."""
    from tensorflow.python.ops import resource_variable_ops

    return resource_variable_ops.BaseResourceVariable(
        trainable=False, shape=shape, dtype=dtype, handle=handle, in_graph_mode=True
    )


def new_handle(name: str, shape: Any, dtype: Any) -> Any:
    """A variable handle. It has no storage until something is assigned to it."""
    if tf.executing_eagerly():
        from tensorflow.python.ops import resource_variable_ops

        return resource_variable_ops.UninitializedVariable(shape=shape, dtype=dtype).handle
    with tf.name_scope(None), tf.name_scope(name) as scope:
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=scope[:-1], name=scope)
