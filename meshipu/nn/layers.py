"""Weights, and the layers that treat each token by itself."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf

STDDEV = 0.02

Dim: TypeAlias = mtf.Dimension | str  # A name stands for that dimension of the input.
Dims: TypeAlias = Dim | Sequence[Dim]


def weight(
    mesh: mtf.Mesh,
    name: str,
    dims: Dims,
    stddev: float = STDDEV,
    dtype: tf.DType = tf.float32,
) -> mtf.Tensor:
    """A float32 variable, read as `dtype`. It starts normal, or at zero if `stddev` is 0."""
    initializer = tf.random_normal_initializer(stddev=stddev) if stddev else tf.zeros_initializer()
    return _variable(mesh, name, _listed(dims), dtype, initializer)


def linear(
    x: mtf.Tensor,
    name: str,
    inputs: Dims,
    outputs: Dims,
    bias: bool = False,
    stddev: float = STDDEV,
) -> mtf.Tensor:
    """Maps the dimensions `inputs` of `x` to `outputs`, by `name/kernel` and any `name/bias`.

    Splitting one of `inputs` costs an all-reduce going forward, and one of `outputs` going back.
    """
    inputs, outputs = _listed(inputs, x), _listed(outputs)
    kept = [dim for dim in x.shape.dims if dim not in inputs]
    if len(kept) + len(inputs) != x.shape.ndims:
        raise UserError(f"Layer {name!r} sums over {mtf.Shape(inputs)}, but is given {x.shape}.")
    if twice := {dim.name for dim in outputs} & set(x.shape.dimension_names):
        raise UserError(
            f"Layer {name!r} makes dimension {min(twice)!r}, which its input, {x.shape}, already "
            "has. Give the new one another name; mtf.rename_dimension can change it back."
        )
    kernel = weight(x.mesh, f"{name}/kernel", inputs + outputs, stddev, x.dtype)
    offsets = weight(x.mesh, f"{name}/bias", outputs, 0, x.dtype) if bias else None
    y = mtf.einsum([x, kernel], kept + outputs)
    return y if offsets is None else y + offsets


def rms_norm(x: mtf.Tensor, name: str, dim: Dim, epsilon: float = 1e-6) -> mtf.Tensor:
    """Divides `x` by its root mean square over `dim`, in float32, and applies `name/scale`."""
    wide = widen(x)
    with tf.variable_scope(name):
        factor = mtf.rsqrt(mtf.reduce_mean(mtf.square(wide), reduced_dim=dim) + epsilon)
        scale = _variable(x.mesh, "scale", _listed(dim, x), wide.dtype, tf.ones_initializer())
        return mtf.cast(wide * factor * scale, x.dtype)


def gated_feed_forward(
    x: mtf.Tensor,
    embed: Dim,
    d_ff: mtf.Dimension,
    activation: Callable[[mtf.Tensor], mtf.Tensor] = mtf.swish,
    bias: bool = False,
    output_stddev: float = STDDEV,
) -> mtf.Tensor:
    """Returns `contract(activation(gate(x)) * expand(x))`, which by default is SwiGLU.

    Splitting `d_ff` costs one all-reduce going forward, and one going back.
    """
    outputs = _listed(embed, x)
    gate, hidden = (linear(x, name, embed, d_ff, bias) for name in ("gate", "expand"))
    return linear(activation(gate) * hidden, "contract", d_ff, outputs, bias, output_stddev)


def wide_dtype(dtype: tf.DType) -> tf.DType:
    """float32 for a 16-bit type."""
    return tf.float32 if dtype.size == 2 else dtype


def widen(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.cast(x, wide_dtype(x.dtype))


def _listed(dims: Dims, x: mtf.Tensor | None = None) -> list[mtf.Dimension]:
    """Names are looked up in `x`."""
    listed = [dims] if isinstance(dims, mtf.Dimension | str) else list(dims)
    if x is None:
        return list(mtf.Shape(listed).dims)
    return [x.shape.get_dim_by_name(dim) if isinstance(dim, str) else dim for dim in listed]


def _variable(
    mesh: mtf.Mesh,
    name: str,
    dims: list[mtf.Dimension],
    dtype: tf.DType,
    initializer: Callable[..., tf.Tensor],
) -> mtf.Tensor:
    """Mesh TensorFlow would hand out an earlier variable of that name without a word."""
    scope = tf.get_variable_scope()
    whole = f"{scope.name}/{name}".lstrip("/")
    if whole in mesh.graph.name_to_variable and not scope.reuse:
        raise UserError(
            f"There is a weight {whole!r} already. Put each layer in a tf.variable_scope of its "
            "own, or share the weight with reuse=True."
        )
    return mtf.get_variable(mesh, name, dims, activation_dtype=dtype, initializer=initializer)
