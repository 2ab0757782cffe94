"""Dimensions and shapes that stock refuses without need, or accepts by mistake."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.ir.layout import read_axes
from meshipu.lines import current_line
from meshipu.named.corrections.common import stock
from meshipu.named.corrections.dimensions import require_dimensions, require_output
from meshipu.named.corrections.indices import check_lookups


def convert_to_dimension(d: Any) -> Any:
    """Returns a Dimension for a (name, size) pair, whose size may be NumPy's or TensorFlow's."""
    if type(d) is mtf.Dimension and type(d.size) is int and type(d.name) is str:
        return d  # Nearly always, and many times for each operation.
    if isinstance(d, str | int):
        example = f"{d!r}, size" if isinstance(d, str) else f"name, {d}"
        message = f"A dimension has a name and a size, not just {d!r}: mtf.Dimension({example})."
        raise UserError(message).at(current_line())
    if d is not None:
        name, size = d
        if not isinstance(size, int):
            if not _is_whole_number(size):
                raise UserError(
                    f"Dimension {name!r} has the size {size!r}. It needs a whole number that is "
                    "known when the model is built, such as a // b or features.shape[0]."
                ).at(current_line())
            d = mtf.Dimension(name, int(size))
    return stock.convert_to_dimension(d)


def _is_whole_number(size: Any) -> bool:
    return isinstance(size.value if isinstance(size, tf.Dimension) else size, int | np.integer)


def shape_init(shape: Any, dims: Any) -> None:
    dims = [mtf.convert_to_dimension(d) for d in dims]
    if len(set(dims)) < len(dims):
        name = next(dim.name for dim in dims if dims.count(dim) > 1)
        raise UserError(
            f"Dimension {name!r} is repeated in [{', '.join(dim.name for dim in dims)}]. A tensor "
            f"has each only once, so give the second another name, as attention does for its keys "
            f"and values: mtf.rename_dimension(x, {name!r}, 'other_{name}')."
        ).at(current_line())
    shape._dims = dims


def shape_without(shape: Any, other: Any) -> Any:
    """Returns `shape` less some dimensions, or names. One that is not in a list must be there."""
    if isinstance(other, str | mtf.Dimension):
        if other not in shape.dims and other not in shape.dimension_names:
            message = f"Cannot take {other!r} from {shape}, which lacks it."
            raise UserError(message).at(current_line())
        other = [other]
    gone = list(other or ())
    return mtf.Shape([dim for dim in shape if dim not in gone and dim.name not in gone])


def _refuse_two_sizes(shapes: Sequence[Any]) -> None:
    """Refuses one name with two sizes, unless some shape holds both, as a dense kernel may."""
    dims = sorted({dim for shape in shapes for dim in shape})
    for one, other in itertools.pairwise(dims):
        if one.name == other.name and not any(one in shape and other in shape for shape in shapes):
            raise UserError(
                f"Dimension {one.name!r} has two sizes, {one.size} and {other.size}, in "
                f"{' and '.join(map(str, shapes))}. Make the sizes equal, or rename one of the two."
            )


def binary_broadcast_shape(shape1: Any, shape2: Any, given_output_shape: Any = None) -> Any:
    """Returns the output shape of a binary operation."""
    given = [shape for shape in (shape1, shape2, given_output_shape) if shape is not None]
    shapes = [mtf.convert_to_shape(shape) for shape in given]
    _refuse_two_sizes(shapes)
    return stock._infer_binary_broadcast_shape(*shapes)


def einsum(
    xs: Sequence[Any], output_shape: Any = None, reduced_dims: Any = None, name: str | None = None
) -> Any:
    """Multiplies `xs` and sums over the dimensions that the output lacks.

    Without `output_shape` those are `reduced_dims`, by default all that two inputs share.
    """
    given = [] if output_shape is None else [mtf.convert_to_shape(output_shape)]
    _refuse_two_sizes([x.shape for x in xs] + given)
    require_dimensions("einsum", list(xs), reduced_dims=reduced_dims)
    if reduced_dims is None:
        require_output("einsum", xs, output_shape)
    product = stock.einsum(list(xs), output_shape, reduced_dims, name)
    check_lookups(product.operation, product.operation.name)
    return product


def get_variable(mesh: Any, name: str, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """Creates a variable, or returns the one that this graph already has under that name."""
    value = stock.get_variable(mesh, name, shape, *args, **kwargs)
    if shape is not None and set(mtf.convert_to_shape(shape)) != set(value.shape):
        scope = tf.get_variable_scope().name
        raise UserError(
            f"Variable {f'{scope}/{name}'.lstrip('/')!r} exists with {value.shape}, so it cannot "
            f"be used with {mtf.convert_to_shape(shape)}. Give each layer its own name or scope."
        )
    return value


def count_parts(layout: Any, mesh_shape: Any, tensor_dim: Any) -> int:
    """Returns the number of ways in which a dimension is split, over one axis or several."""
    sizes = dict(mtf.convert_to_shape(mesh_shape).dims)
    rules = mtf.convert_to_layout_rules(layout)._pairs
    axes = {axis for name, text in rules if name == tensor_dim.name for axis in read_axes(text)}
    return math.prod(sizes.get(axis, 1) for axis in axes)
