"""Operations that pick entries. Stock multiplies the others by zero, which infinity survives."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.common import as_tensor, joint_shape, stock
from meshipu.named.corrections.dimensions import require_dimensions, require_output
from meshipu.named.corrections.indices import unchecked
from meshipu.named.operations import Cumsum


def where(condition: Any, if_true: Any, if_false: Any, output_shape: Any = None) -> Any:
    """Picks from `if_true` where `condition` holds, else from `if_false`; one may be a number."""
    like = if_true if isinstance(if_true, mtf.Tensor) else if_false
    if not isinstance(like, mtf.Tensor):
        raise UserError("mtf.where needs an mtf tensor in at least one branch, for its dtype.")
    if_true, if_false = as_tensor(if_true, like), as_tensor(if_false, like)
    if condition.dtype != tf.bool or if_true.dtype != if_false.dtype:
        raise UserError(
            f"mtf.where needs a bool condition and branches of one dtype, not "
            f"{condition.dtype.name}, {if_true.dtype.name} and {if_false.dtype.name}."
        )
    shape = joint_shape(
        joint_shape(if_true.shape, condition.shape), joint_shape(if_false.shape, condition.shape)
    )
    require_output("where", [shape], output_shape)
    wanted = shape if output_shape is None else mtf.convert_to_shape(output_shape)
    shape = wanted + (shape - wanted)

    def gradient(op: Any, dy: Any) -> list[Any]:
        return [None, where(op.inputs[0], dy, 0), where(op.inputs[0], 0, dy)]

    operands = [mtf.broadcast(x, shape) for x in (condition, if_true, if_false)]
    picked = mtf.cwise(tf.where_v2, operands, like.dtype, gradient, name="where")
    return mtf.reduce_sum(picked, output_shape=wanted)  # As stock does, for dimensions left out.


def cumsum(x: Any, dim: Any, exclusive: bool = False) -> Any:
    """Returns running sums along `dim`; if `exclusive`, each leaves out its own entry."""
    dim = mtf.convert_to_dimension(dim)
    if dim not in x.shape.dims:
        raise UserError(f"Cannot take running sums along {dim}: the tensor has {x.shape}.")
    return Cumsum(x, dim, exclusive).outputs[0]


def top_k(x: Any, reduced_dim: Any, k_dim: Any, name: str | None = None) -> tuple[Any, Any]:
    """Returns the largest values along `reduced_dim` and their indices, with `k_dim` last."""
    reduced_dim, k_dim = mtf.convert_to_dimension(reduced_dim), mtf.convert_to_dimension(k_dim)
    require_dimensions("top_k", x, reduced_dim=reduced_dim)
    values, indices = mtf.TopKOperation(x, reduced_dim, k_dim, name=name).outputs
    return values, indices


def dynamic_shift(x: Any, offset: Any, dim: Any, wrap: bool) -> Any:
    """Moves `x` up along `dim` by `offset`, an integer tensor over some of its other dimensions."""
    if dim not in x.shape.dims or not set(offset.shape.dims) <= set((x.shape - dim).dims):
        raise UserError(
            f"Cannot shift a tensor of {x.shape} along {dim} by offsets of {offset.shape}. The "
            "tensor must have that dimension, and the offsets only its other dimensions."
        )
    source_dim = mtf.Dimension("dynamic_shift_source", dim.size)
    sources = mtf.range(x.mesh, dim, tf.int32) - mtf.to_int32(offset)
    if wrap:
        sources %= dim.size
    renamed = mtf.replace_dimensions(x, dim, source_dim)
    with unchecked():
        return stock.gather(renamed, sources, source_dim, x.shape)


def reduce_first(tensor: Any, reduced_dim: Any) -> Any:
    """Returns the first entry along `reduced_dim`."""
    require_dimensions("reduce_first", tensor, reduced_dim=reduced_dim)
    return stock.gather(tensor, 0, reduced_dim)
