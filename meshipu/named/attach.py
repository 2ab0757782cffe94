"""The places where other libraries have to know about meshipu. Stock meshes work as before."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.averages import start_averages_at_the_value
from meshipu.compat.mesh_tensorflow import mtf
from meshipu.compat.patching import divert_construction, replace
from meshipu.errors import UserError
from meshipu.history import described
from meshipu.lines import current_line
from meshipu.runtime.variables import SlicedVariable


@functools.cache
def apply() -> None:
    _make_masters_sliceable()
    _note_lines()
    # NumPy would make an array of tensors, one for each of its own entries.
    replace(mtf.Tensor, "__array_ufunc__", None)
    tf.register_tensor_conversion_function(mtf.Tensor, _refuse_conversion)
    divert_construction(mtf.Lowering, _our_lowering)
    start_averages_at_the_value(SlicedVariable)


def _note_lines() -> None:
    """Each operation remembers the model's line that made it, for messages."""
    stock_init = mtf.Operation.__init__

    @functools.wraps(stock_init)
    def init(op: Any, *args: Any, **kwargs: Any) -> None:
        op.source_line = current_line()
        stock_init(op, *args, **kwargs)

    replace(mtf.Operation, "__init__", init)


def _refuse_conversion(x: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise UserError(
        f"A TensorFlow function got the mtf tensor {described(x)}. Use mtf's function of that "
        "name, or wrap an element-wise one: mtf.cwise(function, [x])."
    ).at(current_line())


def _make_masters_sliceable() -> None:
    """`mtf.get_variable` makes a variable before any layout exists, so make one that can move."""
    stock_init = mtf.Variable.__init__

    @functools.wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("partitioner") or tf.get_variable_scope().partitioner:
            raise UserError("A mesh variable takes no partitioner; the layout rules split it.")
        with tf.variable_creator_scope(_create_master):
            stock_init(*args, **kwargs)

    replace(mtf.Variable, "__init__", init)


def _create_master(next_creator: Callable[..., Any], **options: Any) -> SlicedVariable:
    scope = tf.get_default_graph().get_name_scope()
    return SlicedVariable(
        f"{scope}/{options['name']}" if scope else options["name"],
        options["initial_value"],
        options["shape"],
        options["dtype"],
        options["trainable"] is not False,
        options["collections"],
    )


def _our_lowering(
    cls: type, /, graph: Any = None, mesh_to_impl: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`mtf.Lowering` gives a `meshipu.Lowering` when it is handed a `meshipu.MeshImpl`."""
    from meshipu.named.lowering import Lowering
    from meshipu.named.mesh_impl import MeshImpl

    ours = any(isinstance(impl, MeshImpl) for impl in (mesh_to_impl or {}).values())
    return object.__new__(Lowering) if ours and cls is mtf.Lowering else None
