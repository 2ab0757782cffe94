"""`tf.contrib.compiler`."""

from meshipu.activation.contrib.compiler import jit, xla

__all__ = ["jit", "xla"]
