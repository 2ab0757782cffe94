"""Options and layers that the library accepts, and then does not carry out."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.entry import LazyCorrection

Function = Callable[..., Any]


class _AlwaysDropping:
    """Stands for `mtf` in BERT, whose dropout rates are zero outside of training."""

    def __init__(self, stock: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(mtf, name)

    def dropout(self, x: Any, is_training: Any = True, **options: Any) -> Any:
        return mtf.dropout(x, True, **options)


def _feedforward(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(model: Any, x: Any) -> Any:
        if rate := model.config.feedforward_intermediate_dropout_prob:
            raise UserError(
                f"feedforward_intermediate_dropout_prob is {rate}, but BERT has no such dropout. "
                "Set it to 0."
            )
        return stock(model, x)

    return mended


def _create_optimizer(stock: Function) -> Function:
    """The program runs as `__main__`, so this call is the one place to reach it."""

    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        program = sys._getframe(1).f_globals
        name = getattr(program.get("__spec__"), "name", None)
        if name == "mesh_tensorflow.bert.run_pretraining" and program["FLAGS"].init_checkpoint:
            path, bert = program["FLAGS"].init_checkpoint, program["bert_lib"]
            names, _ = bert.get_assignment_map_from_checkpoint(tf.trainable_variables(), path)
            tf.train.init_from_checkpoint(path, names)
        return stock(*args, **kwargs)

    return mended


def _keys_by_memory_length(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(params: Any, memory: Any) -> Any:
        keys, length = stock(params, memory), params.context.length_dim
        if length not in keys.shape.dims:
            return keys
        return mtf.rename_dimension(keys, length.name, "memory_length")

    return mended


def _refuse_experts_over_an_encoder(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        raise UserError("ExpertsEncDecAttention never reads the encoder. Use EncDecAttention.")

    return mended


CORRECTIONS = (
    LazyCorrection("bert.bert", "mtf", _AlwaysDropping, "Drops attention only if the rate is 0."),
    LazyCorrection(
        "bert.bert", "BertModel.feedforward", _feedforward, "Ignores the rate of its dropout."
    ),
    LazyCorrection(
        "bert.optimization",
        "create_optimizer",
        _create_optimizer,
        "run_pretraining ignores --init_checkpoint.",
    ),
    LazyCorrection(
        "transformer.attention",
        "ExpertsAttentionParams.compute_kv",
        _keys_by_memory_length,
        "Gives each token its own key alone, so that it attends to no other.",
    ),
    LazyCorrection(
        "transformer.transformer_layers",
        "ExpertsEncDecAttention.call",
        _refuse_experts_over_an_encoder,
        "Takes its keys from the decoder.",
    ),
)
