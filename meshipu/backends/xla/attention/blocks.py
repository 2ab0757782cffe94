"""Attention from plain operations, a block of queries at a time. It skips what is in the future.

Arrays are `[heads, groups, length, size]` for each query, and `[heads, memory, size]` for each
key. Here `heads` counts those of all examples.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax import numpy as jnp

from meshipu.backends.xla.attention.sizes import block_rows, heads_at_once
from meshipu.backends.xla.kernels import EXACT


class Mask(NamedTuple):
    """`table[owners]` is `[heads, groups, length, memory]`, or has 1 for any of the last three."""

    table: Array
    owners: Array


class Form(NamedTuple):
    scale: float
    causal: bool
    on_cpu: bool


class _Block(NamedTuple):
    """Some queries, and the keys that they see."""

    rows: slice
    keys: slice

    def of(self, mask: Mask) -> Array:
        rows = self.rows if mask.table.shape[2] > 1 else slice(None)
        return mask.table[:, :, rows, self.keys].at[mask.owners].get(mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnums=0)
def forward(form: Form, arrays: Sequence[Array], masks: Sequence[Mask]) -> Sequence[Array]:
    """As `ops.Attention`. A log total has a `size` of 1."""
    return _by_heads(_forward, form, arrays, masks)


@functools.partial(jax.jit, static_argnums=0)
def backward(form: Form, arrays: Sequence[Array], masks: Sequence[Mask]) -> Sequence[Array]:
    """As `ops.AttentionGradient`."""
    # Or else XLA would find the forward pass's scores to be the same, and keep them.
    arrays, masks = lax.optimization_barrier((arrays, masks))
    return _by_heads(_backward, form, arrays, masks)


def peak(x: Array) -> Array:
    """The largest entry of each row, or 0 if that is not finite."""
    largest = x.max(-1, keepdims=True)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _forward(form: Form, arrays: Sequence[Array], masks: Sequence[Mask]) -> list[Array]:
    (q, k, v), mixed, log_totals = arrays, [], []
    for block in _blocks(form, q, k):
        logits = _logits(form, block, q, k, masks)
        shift = peak(logits)
        powers = jnp.exp(logits - shift)
        total = powers.sum(-1, keepdims=True)
        total = jnp.where(total == 0, 1, total)
        mixed.append(_product("hgqm,hmd->hgqd", powers.astype(v.dtype), v[:, block.keys]) / total)
        log_totals.append(shift + jnp.log(total))
    return [jnp.concatenate(mixed, 2).astype(v.dtype), jnp.concatenate(log_totals, 2)]


def _backward(form: Form, arrays: Sequence[Array], masks: Sequence[Mask]) -> list[Array]:
    q, k, v, mixed, log_totals, slope = arrays
    wide = log_totals.dtype
    means = (mixed.astype(wide) * slope.astype(wide)).sum(-1, keepdims=True)

    def over_queries(x: Array, block: _Block, square: Array) -> Array:
        """It is the narrow factor that is transposed, and so is the result."""
        part = _product("hdgq,hgqm->hdm", jnp.moveaxis(x[:, :, block.rows], 3, 1), square)
        return jnp.pad(part, [(0, 0), (0, 0), (0, k.shape[1] - part.shape[2])])

    by_query, by_key, by_value = [], [], []
    for block in _blocks(form, q, k):
        rows, keys = block
        weights = jnp.exp(_logits(form, block, q, k, masks) - log_totals[:, :, rows])
        spread = _product("hgqd,hmd->hgqm", slope[:, :, rows], v[:, keys]) - means[:, :, rows]
        by_score = _where_visible(weights * spread * form.scale, block, masks).astype(q.dtype)
        by_query.append(_product("hgqm,hmd->hgqd", by_score, k[:, keys]))
        by_key.append(over_queries(q, block, by_score))
        by_value.append(over_queries(slope, block, weights.astype(v.dtype)))
    # Or else XLA would keep every block's part, and add them up again for each use.
    sums = lax.optimization_barrier([functools.reduce(jnp.add, x) for x in (by_key, by_value)])
    return [jnp.concatenate(by_query, 2), *(x.swapaxes(1, 2) for x in sums)]


def _logits(form: Form, block: _Block, q: Array, k: Array, masks: Sequence[Mask]) -> Array:
    rows, keys = block
    scores = _product("hgqd,hmd->hgqm", q[:, :, rows], k[:, keys]) * form.scale
    if form.causal and not masks:
        queries, memory = (lax.broadcasted_iota(jnp.int32, scores.shape, i) for i in (2, 3))
        return jnp.where(memory <= queries + rows.start, scores, -jnp.inf)
    logits = _where_visible(scores, block, masks)
    for bias in (block.of(x) for x in masks if x.table.dtype != bool):
        # The sum rounds as the model's did, so a bias of -1e9 absorbs the scores.
        logits = logits + bias - peak(bias)
    return logits


def _where_visible(x: Array, block: _Block, masks: Sequence[Mask]) -> Array:
    visible = [block.of(mask) for mask in masks if mask.table.dtype == bool]
    return jnp.where(visible[0], x, 0) if visible else x


def _product(formula: str, a: Array, b: Array) -> Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    product = functools.partial(jnp.einsum, formula, precision=EXACT, preferred_element_type=wide)
    if a.dtype == wide:
        return product(a, b)
    # On a CPU, XLA lacks some products of 16 bits.
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: product(a.astype(wide), b.astype(wide)), default=product
    )


def _blocks(form: Form, q: Array, k: Array) -> Iterator[_Block]:
    length = q.shape[2]
    size = block_rows(length, form.causal, form.on_cpu)
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield _Block(slice(start, stop), slice(stop if form.causal else k.shape[1]))


def _by_heads(
    kernel: Callable[..., list[Array]], form: Form, arrays: Sequence[Array], masks: Sequence[Mask]
) -> Sequence[Array]:
    q, k = arrays[:2]
    heads, groups = q.shape[:2]
    scores = groups * next(_blocks(form, q, k)).rows.stop * k.shape[1]
    count = heads_at_once(heads, scores, form.on_cpu)
    if count == heads:
        return kernel(form, arrays, masks)

    def of_some(parts: Any) -> list[Array]:
        return kernel(form, parts[0], [x._replace(owners=y) for x, y in zip(masks, parts[1])])

    given = arrays, [x.owners for x in masks]
    parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]), given)
    return [x.reshape(heads, *x.shape[2:]) for x in lax.map(of_some, parts)]
