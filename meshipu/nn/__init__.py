"""The parts of today's decoders, on named dimensions.

They take `mtf` from the top of the package, never from `meshipu.named`, so that the benchmarks can
run them on stock Mesh TensorFlow.
"""

from meshipu.nn.attention import attend, self_attention
from meshipu.nn.language import PARAMS, language_model, masked_loss
from meshipu.nn.layers import gated_feed_forward, linear, rms_norm, weight
from meshipu.nn.optimizers import AdamW, Clipped, warmup_cosine, warmup_linear
from meshipu.nn.positions import Rotary, learned_positions, llama3_frequencies
from meshipu.nn.tokens import Tokens

__all__ = [
    "PARAMS",
    "AdamW",
    "Clipped",
    "Rotary",
    "Tokens",
    "attend",
    "gated_feed_forward",
    "language_model",
    "learned_positions",
    "linear",
    "llama3_frequencies",
    "masked_loss",
    "rms_norm",
    "self_attention",
    "warmup_cosine",
    "warmup_linear",
    "weight",
]
