"""Prune and grow as part of a step, for programs whose host does nothing between runs."""

import math
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu.sparse import _products, _stored
from meshipu.ipu.sparse.layers import SparseFcLayer
from meshipu.ipu.sparse.sparse import MatmulSpec
from meshipu.runtime import random
from meshipu.runtime.functions import Tensor


def check_grow_method(method: str) -> None:
    if method not in ("rigl", "random"):
        raise UserError(f"grow_method is {method!r}; it must be 'rigl' or 'random'.")


def prune_and_grow_op(
    layer: SparseFcLayer,
    count: Any,
    grad_w: Tensor | None = None,
    grow_method: str = "rigl",
    seed: Any = None,
) -> Any:
    """An op that moves `count` of a layer's non-zeros, in its variables and their slots.

    Build it after the optimizer's update, under a `tf.cond` on the layer's flag. Replicas keep
    one pattern if they have the same weights and pass the same arguments.

    Args:
        layer: The layer. The host's copy of it stays as it was.
        count: An integer or a tensor. Fewer move if the layer has fewer, or fewer free positions.
        grad_w: For "rigl", the layer's dense gradient, summed over any replicas.
        grow_method: "rigl" or "random".
        seed: For "random", an integer or a tensor, such as the step. It decides the positions.
    """
    check_grow_method(grow_method)
    if (grad_w if grow_method == "rigl" else seed) is None:
        needed = "grad_w" if grow_method == "rigl" else "a seed"
        raise UserError(f"{layer} needs {needed} to grow by {grow_method!r}.")
    if layer.disable_updating:
        raise UserError(f"{layer} was made with disable_updating=True, so its pattern is fixed.")
    spec, metainfo = layer.weights.spec, layer.get_metainfo_var()
    held, width = spec.max_non_zeros, spec.grid[1]
    count = tf.clip_by_value(tf.cast(count, tf.int32), 0, min(held, math.prod(spec.grid) - held))
    variables = [layer.get_values_var(), *_slots(layer)]
    contents = [tf.reshape(variable.read_value(), [held, -1]) for variable in variables]
    rows, columns = tf.unstack(metainfo.read_value()[_stored.HEADER_ROWS :], axis=1)
    positions = rows * width + columns

    if grow_method == "rigl":
        scores = _gradient_scores(layer, grad_w)
    else:
        key = random.fold(tf.constant(random.key_from(layer.name, spec.grid), tf.uint64), seed)
        size = math.prod(spec.grid)
        scores = random.draw("uniform", key, [tf.range(size)], [size], "float32")
    scores = tf.tensor_scatter_nd_update(scores, positions[:, None], -tf.ones(held, scores.dtype))
    grown = tf.math.top_k(scores, count).indices
    magnitudes = tf.reduce_sum(tf.abs(tf.cast(contents[0], tf.float64)), 1)
    kept = tf.argsort(_without_nan(magnitudes), stable=True)[count:]

    positions = tf.concat([tf.gather(positions, kept), grown], 0)
    order = tf.argsort(positions)
    positions = tf.gather(positions, order)
    pattern = tf.stack([positions // width, positions % width], 1)
    # Grown weights and their slots take the row that is appended to the old ones.
    sources = tf.gather(tf.pad(kept, [[0, count]], constant_values=held), order)
    starts = [0, *(_start(layer, slot) for slot in variables[1:])]
    new = [
        tf.gather(tf.pad(old, [[0, 1], [0, 0]], constant_values=start), sources)
        for old, start in zip(contents, starts)
    ]
    new.append(tf.concat([_stored.header(spec), pattern], 0))
    return tf.group(
        [
            variable.assign(tf.reshape(value, variable.shape), read_value=False)
            for variable, value in zip([*variables, metainfo], new)
        ]
    )


def _slots(layer: SparseFcLayer) -> list[Any]:
    """The recorded slots, and any others. An optimizer names each slot after its variable."""
    values = layer.get_values_var()
    found = {
        v.name: v
        for v in tf.global_variables()
        if f"/{v.name}".rpartition("/")[0].endswith(f"/{values.op.name}")
        and v.shape == values.shape
    }
    return list((layer.sparse_slots | found).values())


def _start(layer: SparseFcLayer, slot: Any) -> Any:
    """What a grown weight's slot holds. One of an unknown optimizer starts as it first did."""
    if slot.name in layer.sparse_slots:
        return layer._slot_starts.get(slot.name, 0)
    initial = tf.get_static_value(slot.initial_value)
    return 0 if initial is None else initial.flat[0]


def _gradient_scores(layer: SparseFcLayer, gradient: Any) -> Tensor:
    spec: MatmulSpec = layer.weights.spec
    gradient = tf.convert_to_tensor(gradient)
    gradient = tf.cast(gradient, tf.float64 if gradient.dtype == tf.float64 else tf.float32)
    # The first release gives a list of one matrix.
    gradient = tf.squeeze(gradient, 0) if gradient.shape.rank == 3 else gradient
    shape = layer.get_shape() if spec.pooling_type == "NONE" else spec.grid
    message = (
        f"{layer} needs a grad_w of the shape {list(shape)}. It is empty in steps where its "
        "compute_dense_grad_w is false. The shape given is:"
    )
    if not gradient.shape.is_compatible_with(shape):
        raise UserError(f"{message} {gradient.shape.as_list()}.")
    found = tf.shape(gradient)
    fits = tf.reduce_all(tf.equal(found, shape))
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[message, found])]):
        gradient = tf.identity(gradient)
    pooled = _products.pool(spec, gradient, "SUM") if spec.pooling_type == "NONE" else gradient
    return _without_nan(tf.reshape(pooled, [math.prod(spec.grid)]))


def _without_nan(x: Tensor) -> Tensor:
    """NaN has no place in an order, and could leave a position in the pattern twice."""
    return tf.where_v2(tf.math.is_nan(x), tf.zeros_like(x), x)
