"""Mixtures of experts."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.named.corrections.common import by_name
from meshipu.named.library.renamed import update_hparams

Function = Callable[..., Any]


def gating(stock: Function) -> Function:
    """Without a padding mask, every token counts."""

    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        given = by_name(stock, args, kwargs)
        if given.get("importance") is None:
            x = given["inputs"]
            given["importance"] = mtf.ones(x.mesh, x.shape.dims[:-1], x.dtype)
        if name := getattr(given["hparams"], "moe_gate_name", None):
            given.setdefault("name", name)
        return stock(**given)

    return mended


def layer(stock: Function) -> Function:
    """Tokens compete for an expert within their group, so the groups must ignore the layout."""

    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        given = by_name(stock, args, kwargs)
        layout, mesh_shape = given.get("layout") or "", given.get("mesh_shape") or ""
        given |= {"layout": "", "mesh_shape": "", "hparams": _completed(given["hparams"])}
        given["num_microbatches"] = given.get("num_microbatches") or 1

        batch, groups = _groups(given["inputs"], given["hparams"].moe_group_size)
        if groups % mtf.tensor_dim_to_mesh_dim_size(layout, mesh_shape, batch) == 0:
            return stock(**given)
        # The groups take the batch's name. A stock mesh cannot split them unevenly.
        whole = mtf.Dimension(f"{batch.name}_whole", batch.size)
        output, loss = stock(**{name: _renamed(x, batch, whole) for name, x in given.items()})
        return _renamed(output, whole, batch), loss

    return mended


def _completed(hparams: Any) -> Any:
    """The hyperparameters, with the default of `MoE1D`'s argument for each that they lack."""
    hparams = copy.copy(hparams)
    update_hparams(hparams)
    for name, parameter in inspect.signature(mtf.transformer.moe.MoE1D).parameters.items():
        if parameter.kind != parameter.KEYWORD_ONLY and not hasattr(hparams, f"moe_{name}"):
            setattr(hparams, f"moe_{name}", parameter.default)
    return hparams


def _groups(x: Any, group_size: int) -> tuple[Any, int]:
    """The batch dimension of `x`, and the number of groups that its tokens form."""
    dims = [dim for dim in x.shape.dims[:-1] if dim.name != "outer_batch"]
    count, _ = mtf.transformer.moe._split_into_groups(mtf.Shape(dims).size, group_size, 1)
    return dims[0], count


def _renamed(x: Any, old: Any, new: Any) -> Any:
    if isinstance(x, list) and all(isinstance(part, mtf.Tensor) for part in x):
        return [_renamed(part, old, new) for part in x]
    has_it = isinstance(x, mtf.Tensor) and old in x.shape.dims
    return mtf.replace_dimensions(x, old, new) if has_it else x
