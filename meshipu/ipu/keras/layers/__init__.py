"""The layers of `ipu.keras`, `keras.ipu` and `ipu_tensorflow_addons.keras`."""

import tensorflow.compat.v1 as tf

from meshipu.ipu.keras._classes import refused
from meshipu.ipu.keras.layers.ctc import CTCLoss
from meshipu.ipu.keras.layers.dense import SerialDense
from meshipu.ipu.keras.layers.dropout import Dropout
from meshipu.ipu.keras.layers.embedding_lookup import Embedding
from meshipu.ipu.keras.layers.identities import AssumeEqualAcrossReplicas, RecomputationCheckpoint
from meshipu.ipu.keras.layers.normalization import GroupNormalization, InstanceNormalization
from meshipu.ipu.keras.layers.rnn import GRU, LSTM, PopnnGRU, PopnnLSTM

__all__ = [
    "GRU",
    "LSTM",
    "AssumeEqualAcrossReplicas",
    "CTCLoss",
    "Dense",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "GroupNormalization",
    "InstanceNorm",
    "InstanceNormalization",
    "LayerNorm",
    "LayerNormalization",
    "PopnnGRU",
    "PopnnLSTM",
    "RecomputationCheckpoint",
    "SerialDense",
]

# The IPU's own differs only on 8-bit inputs.
Dense = tf.keras.layers.Dense
LayerNorm = LayerNormalization = tf.keras.layers.LayerNormalization
GroupNorm, InstanceNorm = GroupNormalization, InstanceNormalization

CTCInferenceLayer, CTCPredictionsLayer = (
    refused(name, "Decode with tf.nn.ctc_beam_search_decoder, whose blank is the last class.")
    for name in ("CTCInferenceLayer", "CTCPredictionsLayer")
)
ConvertFromF8, ConvertToF8 = (
    refused(name, "The 8-bit formats are the IPU's own. Use float16.")
    for name in ("ConvertFromF8", "ConvertToF8")
)
CaptureActivationGradients, CaptureUpstreamGradients = (
    refused(name, "It serves ALSOptimizer, which is refused too. Use the layer that it wraps.")
    for name in ("CaptureActivationGradients", "CaptureUpstreamGradients")
)
EffectiveTransformer = refused(
    "EffectiveTransformer", "Build the layer from keras.layers.MultiHeadAttention, with a mask."
)
