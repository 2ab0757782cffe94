"""What stands for `tf.contrib` under TensorFlow 1's names: those that programs use most."""

from meshipu.activation.contrib import compiler, data, framework, layers, rnn
from meshipu.compat.tf1 import lacking_in_contrib

__all__ = ["compiler", "data", "framework", "layers", "rnn"]
__getattr__ = lacking_in_contrib("tf.contrib")
