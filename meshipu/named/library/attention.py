"""Attention, called as Mesh TensorFlow 0.1.18 and the library's own layers call it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.common import as_tensor, by_name
from meshipu.named.corrections.dimensions import require_dimensions

Function = Callable[..., Any]

# A model without a layout, whose attention is not reshaped to use an idle axis of the mesh.
_NO_LAYOUT = SimpleNamespace(layout=None, mesh_shape=None)


def attention(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        given = by_name(stock, args, kwargs)
        for tensor, name in (("q", "key_dim"), ("k", "memory_length_dim"), ("v", "value_dim")):
            if tensor in given:
                require_dimensions("attention", given[tensor], **{name: given.get(name)})
        context, has_z_loss = given.get("context"), given.get("z_loss_coeff") is not None
        if context is None:
            if has_z_loss:
                raise UserError("attention needs a context, to which it adds its z-loss.")
            # Such callers pass a dropout rate only in training.
            given["context"] = SimpleNamespace(train=True, model=_NO_LAYOUT)
        elif has_z_loss:
            nonpadding = 1 if context.nonpadding is None else context.nonpadding
            given["context"] = SimpleNamespace(
                train=context.train,
                model=_NO_LAYOUT,  # The mask would not fit the reshaped logits.
                nonpadding=as_tensor(nonpadding, given["q"]),
                num_microbatches=context.num_microbatches,
                losses=[] if context.losses is None else context.losses,
            )
        return stock(**given)

    return mended


def hybrid_attention(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(*args: Any, z_loss_coeff: float | None = None, **kwargs: Any) -> Any:
        if z_loss_coeff is not None:
            raise UserError("Hybrid attention has no z-loss. Leave z_loss_coeff out.")
        return stock(*args, **kwargs)

    return mended


def local_attention_1d(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        if "autoregressive" in kwargs:
            kwargs["fully_autoregressive"] = kwargs.pop("autoregressive")
        given = by_name(stock, args, kwargs)
        return stock(**given | {"attention_kwargs": given.get("attention_kwargs") or {}})

    return mended


def reshape_for_idle_axis(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(context: Any, q: Any, k: Any, v: Any, bias: Any, unsplittable_dims: Any) -> Any:
        if context and _is_beyond_stock(context.model, [q, k, v, bias]):
            return q, k, v, bias
        if bias is not None:
            return stock(context, q, k, v, bias, unsplittable_dims)
        return *stock(context, q, k, v, mtf.zeros(q.mesh, []), unsplittable_dims)[:3], None

    return mended


def _is_beyond_stock(model: Any, tensors: list[Any]) -> bool:
    """Whether a dimension has several axes, or two in one tensor share one."""
    rules = dict(mtf.convert_to_layout_rules(model.layout or "")._pairs)
    shapes = (x.shape.dimension_names for x in tensors if x is not None)
    axes = [[rules[name] for name in names if name in rules] for names in shapes]
    return any(len(set(own)) < len(own) or "+" in "".join(own) for own in axes)
