"""The places where the model library counts on zeros for an index out of range."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.named.corrections import indices
from meshipu.named.corrections.entry import LazyCorrection

Function = Callable[..., Any]


def _unchecked(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(*args: Any, **kwargs: Any) -> Any:
        with indices.unchecked():
            return stock(*args, **kwargs)

    return mended


def _over_clusters(stock: Function) -> Function:
    """An id lies outside all clusters but one, so it is held to the whole vocabulary."""

    @functools.wraps(stock)
    def mended(embedding: Any, ids: Any, context: Any) -> Any:
        vocab = embedding._vocab_dim
        successors = mtf.gather(mtf.range(ids.mesh, vocab, tf.int32) + 1, ids, vocab)
        indices.check(successors.operation.inputs[0].operation, type(embedding).__name__, "the id")
        return _unchecked(stock)(embedding, mtf.cast(successors - 1, ids.dtype), context)

    return mended


def _unchecked_in_decoding(stock: Function) -> Function:
    @functools.wraps(stock)
    def mended(model: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        call = _unchecked(stock) if context.mode == "incremental" else stock
        return call(model, context, *args, **kwargs)

    return mended


_CLUSTERS = "Looks every id up in every cluster's table."

CORRECTIONS = (
    LazyCorrection(
        "transformer.vocab_embeddings",
        "AdaptiveVocabEmbedding.ids_to_embedding",
        _over_clusters,
        _CLUSTERS,
    ),
    LazyCorrection(
        "transformer.adaptive_softmax",
        "AdaptiveSoftmaxVocabEmbedding.ids_to_embedding",
        _over_clusters,
        _CLUSTERS,
    ),
    LazyCorrection(
        "transformer.adaptive_softmax",
        "_Cluster.compute_loss",
        _unchecked,
        "Gives the tokens of other clusters a label below zero.",
    ),
    LazyCorrection(
        "transformer.universal_transformer",
        "UTLayerStack.get_layer_timing_signal_learned_1d",
        _unchecked,
        "With halting, takes one more step than it has signals for.",
    ),
    LazyCorrection(
        "transformer.transformer",
        "Unitransformer._call_internal",
        _unchecked_in_decoding,
        "Moves a finished text past its last position while the others are decoded.",
    ),
)
