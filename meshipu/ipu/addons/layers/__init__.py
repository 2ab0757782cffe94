"""The recurrent layers for graphs."""

from meshipu.ipu.ops import rnn_ops
from meshipu.ipu.ops.rnn_ops import PopnnGRU, PopnnLSTM

__all__ = ["PopnnGRU", "PopnnLSTM", "rnn_ops"]
