"""What it takes to run a graph of several devices from eager execution."""

import contextvars
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.core.function import trace_type
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.core.ag_ctx import control_status_ctx
from tensorflow.python.autograph.impl.api import tf_convert
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import c_api_util, composite_tensor
from tensorflow.python.ops import gen_resource_variable_ops, handle_data_util, resource_variable_ops

from meshipu.compat.internals.sessions import CPU_DEVICES
from meshipu.compat.patching import replace

CompositeTensor: Any = composite_tensor.CompositeTensor
UpdateContext: Any = distribute_lib.UpdateContext
# Equal for the arguments for which a `tf.function` has one trace.
trace_type_of: Any = trace_type.from_value
# What a thread calls before it touches a variable that a running program may have.
wait_for_run: contextvars.ContextVar[Callable[[], object] | None] = contextvars.ContextVar(
    "wait_for_run", default=None
)

_AS_WRITTEN = tf.ConfigProto(
    allow_soft_placement=True,
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}},
).SerializeToString()
_numbers = itertools.count()
_capsule_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GraphFunction:
    """Runs part of a `tf.Graph` on eager tensors and resources, with each op on its own device.

    Unlike a `tf.function`, the graph may hold loops and branches that are made of small ops.

    Args:
        inputs: Placeholders.
        outputs: At least one tensor. Only what these depend on runs.
    """

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.graph = outputs[0].graph  # It keeps the functions that it calls alive.
        self.name, self._count = f"meshipu_graph_{next(_numbers)}", len(outputs)
        given = {x.op for x in inputs}
        needed, pending = set(given), [x.op for x in outputs]
        while pending:
            if (op := pending.pop()) not in needed:
                needed.add(op)
                pending += [*(x.op for x in op.inputs), *op.control_inputs]
        body = [op._c_op for op in self.graph.get_operations() if op in needed and op not in given]
        ends = ([x._as_tf_output() for x in tensors] for tensors in (inputs, outputs))
        with self.graph._c_graph.get() as graph:
            function = pywrap_tf_session.TF_GraphToFunction_wrapper(
                graph, self.name, False, body, *ends, [], [], [], None, ""
            )
        self._owned = c_api_util.ScopedTFFunction(function, self.name)
        self._context = context.context()
        self._context.add_c_function(function)

    def __call__(self, arguments: Sequence[Any] = ()) -> list[Any]:
        attrs = ("executor_type", "", "config_proto", _AS_WRITTEN)
        return list(execute.execute(self.name, self._count, list(arguments), attrs, self._context))

    def __del__(self) -> None:
        if hasattr(self, "_context") and self._context.has_function(self.name):
            self._context.remove_function(self.name)


def graph_function(build: Callable[..., Sequence[Any]], like: Sequence[Any] = ()) -> GraphFunction:
    """A function of arguments like some eager tensors. `build` makes its ops."""
    with tf.Graph().as_default():
        inputs = [placeholder_like(x) for x in like]
        return GraphFunction(inputs, build(*inputs))


def placeholder_like(tensor: Any) -> Any:
    """One that stands for a resource is on that resource's device, and knows what it holds."""
    if tensor.dtype != tf.resource:
        return tf.placeholder(tensor.dtype, tensor.shape)
    with tf.device(getattr(tensor, "device", "")):
        placeholder = tf.placeholder(tf.resource, tensor.shape)
    if isinstance(tensor, tf.Tensor):
        handle_data_util.copy_handle_data(tensor, placeholder)
    return placeholder


def call_with(concrete: Any, inputs: Sequence[Any]) -> list[Any]:
    """Adds a call of a concrete function, given tensors for its arguments and its captures."""
    return list(concrete._inference_function.call_flat(*inputs) or ())


def pack_results(concrete: Any, flat: Sequence[Any]) -> Any:
    """Nests what `call_with` returns as the function's own results are."""
    return concrete.function_type.pack_output(flat)


def variable_spec(handle: Any) -> Any:
    """The type of the variable behind an eager handle, or None for another kind of resource."""
    if not tf.raw_ops.VarIsInitializedOp(resource=handle):
        return None
    content = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type[0]
    return tf.TensorSpec(tf.TensorShape(content.shape), content.dtype)


def address_of(tensor: Any) -> int | None:
    """Where an eager tensor's numbers are in its device's memory."""
    capsule = pywrap_tfe.TFE_ToDlpackCapsule(tensor)
    return ctypes.c_void_p.from_address(_capsule_contents(capsule, b"dltensor")).value


def watch_variables(before: Callable[[Any, bool], None]) -> None:
    """Calls `before(handle, writes)` whenever Python reads or assigns a whole variable eagerly."""

    def watch(stock: Callable[..., Any], writes: bool) -> None:
        @functools.wraps(stock)
        def watched(resource: Any, *args: Any, **kwargs: Any) -> Any:
            if context.executing_eagerly():
                before(resource, writes)
            return stock(resource, *args, **kwargs)

        replace(gen_resource_variable_ops, stock.__name__, watched)

    for verb in ("read", "assign", "assign_add", "assign_sub"):
        watch(getattr(gen_resource_variable_ops, f"{verb}_variable_op"), verb != "read")


def cpu_devices() -> int:
    """Adds logical CPU devices, unless the user has chosen how many. Returns their number."""
    chosen = tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0])
    if not chosen and len(tf.config.list_logical_devices("CPU")) == 1:
        context.context().set_logical_cpu_devices(CPU_DEVICES)
    return len(tf.config.list_logical_devices("CPU"))


def runs_every_effect(graph: Any) -> bool:
    """Whether a function runs its stateful ops though nothing needs them, as `tf.function` does."""
    return bool(graph.building_function and graph._add_control_dependencies)


def trainable_variables_used() -> list[Any]:
    """Those that the function being traced has read so far, oldest first."""
    used = (x for x in tf.get_default_graph()._watched_variables if x.trainable)
    return sorted(used, key=lambda x: x.handle._id)


def allow_loss_scaling(strategy_class: type) -> None:
    """Keras 2 has a fixed list of the strategies under which float16 may be used."""
    from tf_keras.src.mixed_precision import loss_scale_optimizer

    stock = loss_scale_optimizer.strategy_supports_loss_scaling
    replace(
        loss_scale_optimizer,
        stock.__name__,
        lambda: isinstance(tf.distribute.get_strategy(), strategy_class) or stock(),
    )


def with_autograph(function: Callable[..., Any]) -> Any:
    """Converts a function if its caller is being converted."""
    return tf_convert(function, control_status_ctx(), convert_by_default=False)


def keep_from_autograph(package: str) -> None:
    """Has AutoGraph call a package's functions as they are, like TensorFlow's own."""
    rule = autograph_config.DoNotConvert(package)
    autograph_config.CONVERSION_RULES = (rule, *autograph_config.CONVERSION_RULES)
