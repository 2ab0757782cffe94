"""Spares sampling most of its first pass, in which stock computes every position of the text."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf

# Shapes are fixed, so the pass covers this part of the length, or else all of it.
_PART = 4
# A shorter text gains less than it takes to build the layers once more.
_SHORTEST = 32


def sample(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def mended(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _ignores_later_tokens(model):
            stack, model = model.layer_stack, copy.copy(model)
            model.layer_stack = copy.copy(stack)
            model.layer_stack.call = functools.partial(_call, stack)
        return stock(model, *args, **kwargs)

    return mended


def _ignores_later_tokens(model: Any) -> bool:
    """Other layers, such as experts and local attention, group the tokens by the whole length."""
    from mesh_tensorflow.transformer import transformer
    from mesh_tensorflow.transformer import transformer_layers as layers

    known = layers.SelfAttention, layers.EncDecAttention, layers.DenseReluDense
    stack = model.layer_stack
    if type(stack) is not transformer.LayerStack or model.input_full_attention:
        return False
    # A user's own code may keep states of any shape, or make them of the stack's output.
    sublayers = *stack._sublayers_initial, *stack._sublayers_per_layer, *stack._sublayers_final
    others = model._call_internal, transformer.get_vocab_embedding_cls(), *sublayers
    is_stock = all(x.__module__.startswith("mesh_tensorflow.") for x in others)
    return is_stock and all(type(layer) in known for layer in stack.layers)


def _call(stack: Any, context: Any, x: Any) -> Any:
    """Sampling keeps only the states of its first pass."""
    length = context.length_dim
    if context.mode != "first_part" or length.size < _SHORTEST:
        return stack.call(context, x)
    size = length.size // _PART
    opening = _states(stack, context, x, size)
    context.constant_states += opening.constant_states

    def whole(is_due: Any, *_: Any) -> list[Any]:
        # What does not depend on the loop's variables would be computed before it, due or not.
        states = _states(stack, context, mtf.where(is_due, x, 0, x.shape), length.size).new_states
        return [mtf.logical_not(is_due), *states]

    is_long = mtf.greater(mtf.reduce_max(context.initial_position), size)
    padded = [mtf.pad(y, [0, length.size - size], "memory_length") for y in opening.new_states]
    context.record_new_states(mtf.while_loop(lambda due, *_: due, whole, [is_long, *padded])[1:])
    return x


def _states(stack: Any, context: Any, x: Any, size: int) -> Any:
    """Runs the layers on the first `size` positions, in a context of their own, and returns it."""
    own, length = copy.copy(context), context.length_dim

    def cut(y: Any) -> Any:
        return mtf.slice(y, 0, size, length.name) if size < length.size else y

    for name in ("position", "read_priority", "write_priority", "inputs", "input_embeddings"):
        setattr(own, name, cut(getattr(context, name)))
    own.length_dim, own.cache = mtf.Dimension(length.name, size), {}
    own.new_states, own.constant_states, own.layer_outputs = [], [], []
    with tf.variable_scope(tf.get_variable_scope()):  # It forgets the default names that were used.
        stack.call(own, cut(x))
    return own
