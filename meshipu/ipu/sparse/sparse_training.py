"""Prune and grow: RigL (Evci et al., 2020), or growth at random.

The smallest weights go, and as many new ones start at zero where there were none before.
`prune_and_grow` works on the host's triplets; `prune_and_grow_op` does the same inside a step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshipu.errors import UserError
from meshipu.ipu.sparse import _stored, sparse
from meshipu.ipu.sparse._in_graph import check_grow_method, prune_and_grow_op
from meshipu.ipu.sparse.sparse import MatmulSpec, Triplets

__all__ = [
    "cosine_prune_function",
    "join_triplets",
    "prune_and_grow",
    "prune_and_grow_op",
    "prune_bottom_k_weights",
    "regrow_rigl",
    "zero_values_generator",
]


def prune_and_grow(
    name: str,
    triplets: Triplets,
    shape: Sequence[int],
    spec: MatmulSpec,
    max_non_zeros: int,
    slot_triplets: Mapping[str, Triplets],
    prune_schedule: Callable[..., float],
    prune_ratio: float,
    grad_w: Any,
    grow_method: str = "rigl",
    random_gen: np.random.Generator | None = None,
    ipu_pooling_type: str = "NONE",
) -> dict[str, Any] | None:
    """Moves `prune_schedule(max_pruned=ceil(prune_ratio * max_non_zeros))` non-zeros.

    It moves fewer if fewer positions are free.

    Returns:
        None if nothing moves. Otherwise all the triplets as `gt`, those of each slot as `gs`, the
        new ones as `nt`, the remaining ones as `rt`, and `name`.
    """
    check_grow_method(grow_method)
    if not 0 <= prune_ratio <= 1:
        raise UserError(f"prune_ratio is {prune_ratio} for {name!r}; it must be from 0 to 1.")
    if tuple(shape) != (own := (spec.input_size, spec.output_size)):
        raise UserError(f"The shape of {name!r} is given as {tuple(shape)}; its spec has {own}.")
    triplets = sparse.checked(triplets, spec)
    free = math.prod(spec.grid) - len(triplets.values)
    count = min(math.ceil(prune_schedule(max_pruned=math.ceil(prune_ratio * max_non_zeros))), free)
    if count == 0:
        return None
    slots = {
        key: _stored.values_at(sparse.checked(slot, spec), triplets, spec.grid)
        for key, slot in slot_triplets.items()
    }
    kept, kept_slots = prune_bottom_k_weights(*triplets, slots, count, name)
    if grow_method == "random":
        new = _regrow_randomly(triplets, spec, count, random_gen or np.random.default_rng())
    else:
        pool = ipu_pooling_type == "NONE"
        gradient = _checked_gradient(grad_w, own if pool else spec.grid, name)
        new = regrow_rigl(triplets, gradient, zero_values_generator, count, pool, name)
    grown, grown_slots = join_triplets(kept, new, kept_slots, count)
    return {"gt": grown, "gs": grown_slots, "nt": new, "rt": kept, "name": name}


def prune_bottom_k_weights(
    row_indices: Any,
    col_indices: Any,
    nz_values: Any,
    slot_values: Mapping[str, Any],
    k: int,
    debug_name: str,
) -> tuple[Triplets, dict[str, np.ndarray]]:
    """Drops the `k` entries of least magnitude, and their slots. The rest keep their order."""
    values = np.asarray(nz_values)
    if not 0 <= k <= len(values):
        raise UserError(f"Cannot prune {k} of the {len(values)} non-zeros of {debug_name!r}.")
    magnitudes = np.abs(values, dtype=np.float64).sum(axis=tuple(range(1, values.ndim)))
    kept = np.sort(np.argsort(magnitudes, kind="stable")[k:])
    triplets = Triplets(np.asarray(row_indices)[kept], np.asarray(col_indices)[kept], values[kept])
    return triplets, {key: np.asarray(slot)[kept] for key, slot in slot_values.items()}


def regrow_rigl(
    unpruned_triplets: Triplets,
    dense_grad_w: Any,
    new_value_gen: Callable[..., Any],
    grow_count: int,
    pool: bool,
    debug_name: str,
) -> Triplets:
    """The `grow_count` absent positions whose gradients are largest, the largest first.

    With `pool`, the gradient is the whole matrix's and a block counts by the sum of its
    magnitudes. Without, the gradient has one number for each block already.
    """
    rows, columns, values = unpruned_triplets
    size = sparse.block_size_of(values)
    scores = np.abs(dense_grad_w)
    scores = scores.astype(np.promote_types(scores.dtype, np.float32), copy=False)
    if pool and size > 1:
        scores = sparse.as_blocks(scores, size).sum(axis=(2, 3))
    if np.isnan(scores).any():
        raise UserError(f"The dense gradient of {debug_name!r} holds NaN, so nothing was grown.")
    if not 0 <= grow_count <= (free := scores.size - len(rows)):
        raise UserError(f"Cannot grow {grow_count} in the {free} free positions of {debug_name!r}.")
    scores[rows, columns] = -1
    flat = scores.ravel()
    # Sorting only those that reach the threshold is quick, and still breaks ties by position.
    candidates = np.flatnonzero(flat >= np.partition(flat, -grow_count)[-grow_count])
    best = candidates[np.argsort(-flat[candidates], kind="stable")[:grow_count]]
    width = scores.shape[1]
    return Triplets(best // width, best % width, new_value_gen(size=grow_count, block_size=size))


def join_triplets(
    kept_weight_triplets: Triplets,
    new_weight_triplets: Triplets,
    kept_slot_values: Mapping[str, Any],
    pruned_count: int,
) -> tuple[Triplets, dict[str, Triplets]]:
    """Appends the new weights. Returns all the triplets, and each slot's, with zeros appended."""
    if pruned_count != (count := len(new_weight_triplets[0])):
        raise UserError(f"{pruned_count} weights were pruned, but {count} are new.")

    def append(kept: Any, new: Any) -> np.ndarray:
        kept = np.asarray(kept)
        return np.concatenate([kept, np.asarray(new, kept.dtype if kept.size else None)])

    joined = Triplets(*map(append, kept_weight_triplets, new_weight_triplets))
    zeros = np.zeros_like(new_weight_triplets[2])
    return joined, {
        key: joined._replace(values=append(slot, zeros)) for key, slot in kept_slot_values.items()
    }


def zero_values_generator(size: int = 1, block_size: int = 1) -> np.ndarray:
    return np.zeros(size if block_size == 1 else (size, block_size, block_size))


def cosine_prune_function(t: float, T: float, opts: Mapping[str, float]) -> float:
    """The share of the most that may be pruned at time `t` of `T`.

    It is 0 before `opts["zero_steps"]`, and from there to `T` a raised cosine that starts at the
    angle `opts["phase_delay"]` and makes `opts["period"]` turns. Half a turn falls from 1 to 0.
    """
    start = opts["zero_steps"]
    if t < start:
        return 0.0
    if start >= T:
        raise UserError(f"The schedule ends at {T}, which must be after zero_steps ({start}).")
    angle = opts["phase_delay"] + 2 * math.pi * opts["period"] * (t - start) / (T - start)
    return (1 + math.cos(angle)) / 2


def _regrow_randomly(
    triplets: Triplets, spec: MatmulSpec, count: int, generator: np.random.Generator
) -> Triplets:
    taken = np.sort(sparse.positions_of(triplets, spec.grid))
    ranks = generator.choice(math.prod(spec.grid) - len(taken), size=count, replace=False)
    # Turns ranks among the free positions into positions, without listing those.
    positions = ranks + np.searchsorted(taken - np.arange(len(taken)), ranks, side="right")
    width = spec.grid[1]
    zeros = zero_values_generator(count, spec.block_size)
    return Triplets(positions // width, positions % width, zeros)


def _checked_gradient(gradient: Any, shape: tuple[int, int], name: str) -> np.ndarray:
    gradient = np.asarray(gradient)
    if gradient.shape[-2:] == shape and gradient.size == math.prod(shape):
        return gradient.reshape(shape)
    advice = (
        "From an outfeed, take the last entry and the mean over replicas. If the layer pools, "
        "pass its pooling_type."
        if gradient.ndim and gradient.size
        else "It is computed only in steps where the layer's compute_dense_grad_w is true."
    )
    raise UserError(
        f"The dense gradient of {name!r} has the shape {list(gradient.shape)}, not {list(shape)}. "
        f"{advice}"
    )
