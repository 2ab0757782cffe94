"""Convolutions whose sizes, and whose results over blocks of an image, match TensorFlow's."""

from collections.abc import Callable, Sequence
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.dimensions import require_dimensions


def _output_size(size: int, window: int, stride: int, padding: str, transposed: bool) -> int:
    if transposed:
        return size * stride + (max(window - stride, 0) if padding == "VALID" else 0)
    return -(-(size - window + 1 if padding == "VALID" else size) // stride)


def with_true_sizes(operation: type, axes: str, transposed: bool) -> Callable[..., None]:
    """Returns a constructor for a convolution class over the spatial `axes`, "hw" or "dhw"."""
    stock_init = vars(operation)["__init__"]

    def __init__(
        op: Any, conv_input: Any, conv_filter: Any, strides: Any, padding: str, name: Any = None
    ) -> None:
        stock_init(op, conv_input, conv_filter, strides, padding, name)
        dims = op.outputs[0].shape.dims
        for i, axis in enumerate(axes):
            position = i - len(axes) - 1
            dim, window = conv_input.shape[position], conv_filter.shape[i].size
            stride = 1 if strides is None else strides[i + 1]
            size = _output_size(dim.size, window, stride, padding, transposed)
            if size < 1:
                raise UserError(
                    f"A filter of size {window} does not fit in dimension {dim.name!r} "
                    f"(size {dim.size}) of {op.name!r}. Use a smaller filter, or padding 'SAME'."
                )
            dims[position] = mtf.Dimension(dim.name, size)
            setattr(op, f"_out_{axis}_dim", dims[position])
        op._outputs = [mtf.Tensor(op, mtf.Shape(dims), conv_input.dtype)]

    return __init__


def _extend(x: Any, blocks_dim: Any, dim: Any, before: int, after: int) -> Any:
    """Adds rows to each block along `dim`: its neighbours' if it has any, else zeros."""
    if before == after == 0:
        return x
    if blocks_dim is None:
        return mtf.pad(x, [before, after], dim.name)
    x = mtf.halo_exchange(x, blocks_dim, dim, after)
    if before == after:
        return x
    return mtf.slice(x, after - before, before + dim.size + after, dim.name)


def _same_padding(size: int, window: int, stride: int) -> tuple[int, int]:
    total = max(window - (size % stride or stride), 0)
    return total // 2, total - total // 2


def _over_blocks(
    layer: Callable[..., Any],
    transposed: bool,
    x: Any,
    output_dim: Any,
    windows: Sequence[int],
    strides: Sequence[int],
    padding: str,
    blocks_dims: Sequence[Any],
    *rest: Any,
) -> Any:
    """Applies `layer` to the image that the blocks form, and returns the result in blocks."""
    require_dimensions(f"{layer.__name__}_with_blocks", x, blocks_dim=blocks_dims)
    if all(blocks_dim is None for blocks_dim in blocks_dims):
        return layer(x, output_dim, windows, strides, padding, *rest)
    if padding != "SAME":
        raise NotImplementedError(
            f"A convolution over blocks needs padding 'SAME', not {padding!r}."
        )
    crops = []
    spatial_dims = x.shape.dims[-len(windows) - 1 : -1]
    for blocks_dim, dim, window, stride in zip(blocks_dims, spatial_dims, windows, strides):
        if transposed:
            before, after = _same_padding(dim.size * stride, window, stride)
            halo = -(-after // stride)
            x = _extend(x, blocks_dim, dim, halo, halo)
            if halo:
                crops.append((halo * stride + before, dim.size * stride, dim.name))
        elif blocks_dim is not None and blocks_dim.size > 1 and dim.size % stride:
            raise UserError(
                f"A stride of {stride} does not divide the blocks along {dim.name!r} (size "
                f"{dim.size}), so they would give unequal results. Make the size a multiple of it."
            )
        else:
            x = _extend(x, blocks_dim, dim, *_same_padding(dim.size, window, stride))
    y = layer(x, output_dim, windows, strides, "VALID", *rest)
    for crop in crops:
        y = mtf.slice(y, *crop)
    return y


def blocks_2d(layer: Callable[..., Any], transposed: bool) -> Callable[..., Any]:
    """Returns `layer` for images that are cut into blocks along height and width."""
    default_size, default_strides = ((2, 2), (2, 2)) if transposed else ((3, 3), (1, 1))

    def with_blocks(
        x: Any,
        output_dim: Any,
        filter_size: Sequence[int] = default_size,
        strides: Sequence[int] = default_strides,
        padding: str = "SAME",
        h_blocks_dim: Any = None,
        w_blocks_dim: Any = None,
        filter_initializer: Any = None,
        variable_dtype: Any = None,
        name: str | None = None,
    ) -> Any:
        arguments = (x, output_dim, filter_size, strides, padding, [h_blocks_dim, w_blocks_dim])
        return _over_blocks(layer, transposed, *arguments, filter_initializer, variable_dtype, name)

    return with_blocks


def blocks_3d(layer: Callable[..., Any], transposed: bool) -> Callable[..., Any]:
    """Returns `layer` for volumes that are cut into blocks along depth and height."""
    default_size, default_strides = ((2,) * 3, (2,) * 3) if transposed else ((3,) * 3, (1,) * 3)

    def with_blocks(
        x: Any,
        output_dim: Any,
        filter_size: Sequence[int] = default_size,
        strides: Sequence[int] = default_strides,
        padding: str = "SAME",
        d_blocks_dim: Any = None,
        h_blocks_dim: Any = None,
        filter_initializer: Any = None,
        variable_dtype: Any = None,
        name: str | None = None,
    ) -> Any:
        blocks_dims = [d_blocks_dim, h_blocks_dim, None]
        arguments = (x, output_dim, filter_size, strides, padding, blocks_dims)
        return _over_blocks(layer, transposed, *arguments, filter_initializer, variable_dtype, name)

    return with_blocks
