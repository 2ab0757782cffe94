"""cuDNN's flash attention.

Arrays are `[batch, length or memory, heads, size]`. Log totals are `[batch, heads, length]`, and a
bias is `[batch or 1, heads or 1, length, memory]`.

JAX's public function cannot go backward from log totals that another program has made, so this
calls the two rules behind it. They are private: whoever calls this must be ready for any error.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax import numpy as jnp

from meshipu.backends.xla.attention.blocks import peak
from meshipu.ir import ops

# Adding a bias below this leaves nothing of a score, in float32.
_ABSORBS = -(2.0**29)
# It hides a key, and float16 has room for it.
_LOWEST = -(2.0**15)


def attend(op: ops.Attending, arrays: Sequence[Array], bias: Array | None) -> Sequence[Array]:
    from jax._src.cudnn import fused_attention_stablehlo as library

    q, k, v, *later = arrays
    unused = jnp.zeros(0, q.dtype)
    is_empty: Any = False
    if bias is not None:
        largest = bias.max(-1, keepdims=True).swapaxes(1, 2)
        # Where a bias hides every key, the model's weights are all alike, or else all zero.
        q, is_empty = jnp.where(largest < _ABSORBS, 0, q), largest == -jnp.inf
        bias = jnp.maximum(bias - peak(bias), _LOWEST).astype(q.dtype)
        bias = jnp.where(is_empty.swapaxes(1, 2), 0, bias)
    operands: Any = q, k, v, unused if bias is None else bias, *[unused] * 6
    options: dict[str, Any] = {
        "scale": op.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),  # The bias needs no gradient.
        "mask_type": library.MaskType.CAUSAL if op.causal else library.MaskType.NO_MASK,
        "layout": library.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }
    if isinstance(op, ops.Attention):
        options |= {"cudnn_version": library.check_cudnn_version(), "return_residual": True}
        (mixed, log_totals), _ = library._dot_product_attention_fwd_rule(*operands, **options)
        return jnp.where(is_empty, 0, mixed), log_totals
    mixed, log_totals, slope = later
    gradients = library._dot_product_attention_bwd_rule(
        **options,
        is_training=True,
        return_residual=False,
        res=(*operands, log_totals, mixed),
        grad_output=jnp.where(is_empty, 0, slope),
    )
    return [x.astype(log_totals.dtype) for x in gradients[:3]]
