"""Picks the fastest of TensorFlow's kernels for each matrix product on a CPU."""

import math
from collections.abc import Hashable

import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.compat.internals.kernels import onednn_batched_product
from meshipu.cores import has_avx512
from meshipu.runtime.functions import DeviceFunction, Tensor

# Compiling pays only for a product of at least this many multiplications. With fewer rows than
# `_THIN`, as in sampling, XLA spends longer rearranging the right matrix than multiplying it.
_LARGE, _THIN = 2**24, 64


class Products:
    """Matrix products, with the help of oneDNN if `onednn`, and of XLA as `rewrites` allow.

    With AVX2, XLA is the fastest on plain matrices, unless the left one is transposed, as in every
    weight gradient. There, and on attention's stacks of small matrices, oneDNN's batched kernel is
    up to twice as fast as any other, its own plain one included. But it slows down on a wide right
    matrix, and then transposing the narrow one for XLA is faster. With AVX-512, for which oneDNN is
    tuned, it gets every large product. Nothing is timed, so every run on a machine chooses alike.
    """

    def __init__(self, rewrites: Rewrites, onednn: bool) -> None:
        self.onednn, self._prefers_onednn = onednn, onednn and has_avx512()
        compiles = rewrites.fuse and not self._prefers_onednn
        self._compiles_from = _LARGE * rewrites.crowding if compiles else math.inf
        self._functions: dict[Hashable, DeviceFunction] = {}

    def multiply(self, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
        """As `tf.matmul`, but the result may have one more leading dimension, of size 1."""
        is_stack = a.shape.rank > 2
        work = math.prod(a.shape) * b.shape[-2 if flip_b else -1]
        compiles = work >= self._compiles_from
        if a.dtype == tf.float32:
            if self.onednn and is_stack:
                return onednn_batched_product(a, b, flip_a, flip_b)
            if compiles and flip_a and 2 * a.shape[-1] <= b.shape[-1]:
                a, flip_a = tf.linalg.matrix_transpose(a), False
            if self.onednn and (flip_a or self._prefers_onednn) and work >= _LARGE:
                a, b = tf.expand_dims(a, 0), tf.expand_dims(b, 0)
                return onednn_batched_product(a, b, flip_a, flip_b)
            if compiles and not (is_stack or flip_a) and a.shape[0] >= _THIN:
                return self._compile(a, b, flip_b)
        if flip_a and not is_stack:
            # Once oneDNN is on it takes over MatMul, but leaves this op alone.
            return tf.raw_ops.BatchMatMulV3(x=a, y=b, Tout=a.dtype, adj_x=True, adj_y=flip_b)
        return tf.matmul(a, b, flip_a, flip_b)

    def _compile(self, a: Tensor, b: Tensor, flip_b: bool) -> Tensor:
        key = *a.shape, *b.shape, flip_b
        if key not in self._functions:
            self._functions[key] = DeviceFunction(
                lambda a, b: [tf.matmul(a, b, transpose_b=flip_b)],
                [tf.TensorSpec(a.shape), tf.TensorSpec(b.shape)],
                "product",
                "compiled",
            )
        return self._functions[key]("", [a, b])[0]
