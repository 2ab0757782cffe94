"""Kernels for convolutions and their gradients. `ops.Convolve` defines the terms."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.kernels import onednn_convolution
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.runtime.functions import Tensor

# For two spatial dimensions, and for three.
_OPS = {
    ops.Role.RESPONSE: ("Conv2D", "Conv3D"),
    ops.Role.IMAGE: ("Conv2DBackpropInput", "Conv3DBackpropInputV2"),
    ops.Role.FILTER: ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2"),
}


class _Geometry:
    """Expresses a convolution as SAME padding, or else as VALID padding of a resized image."""

    def __init__(self, instruction: Instruction, op: ops.Convolve) -> None:
        image, self.kernel, response = (
            list(x.shape) for x in op.computes.sorted(instruction.values)
        )
        strides, leads = op.strides, op.leads
        self.rank = rank = len(strides)
        batch = math.prod(image[: -rank - 1])
        self.image, self.response = ([batch, *shape[-rank - 1 :]] for shape in (image, response))
        sizes, counts = self.image[1:-1], self.response[1:-1]
        seen = [(n - 1) * stride + taps for n, stride, taps in zip(counts, strides, self.kernel)]
        # Rows that no stride reaches are cropped: with them, oneDNN gets a filter's gradient wrong.
        same = all(
            count == -(-size // stride) and span >= size and lead == (span - size) // 2
            for count, size, stride, lead, span in zip(counts, sizes, strides, leads, seen)
        )
        self.options: dict[str, Any] = {
            "strides": [1, *strides, 1],
            "padding": "SAME" if same else "VALID",
        }
        self.leads = [0] * rank if same else list(leads)
        self.resized = self.image if same else [batch, *seen, image[-1]]

    def prepare(self, image: Tensor) -> Tensor:
        return _resize(tf.reshape(image, self.image), self.leads, self.resized)


def _resize(x: Tensor, leads: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Shifts each spatial dimension by its lead, then crops it or fills it with zeros."""
    leads, sizes = [0, *leads, 0], x.shape.as_list()
    padding = [
        [max(lead, 0), max(new - old - lead, 0)] for lead, old, new in zip(leads, sizes, shape)
    ]
    if any(map(any, padding)):
        x = tf.pad(x, padding)
    if x.shape.as_list() == list(shape):
        return x
    return tf.slice(x, [max(-lead, 0) for lead in leads], shape)


def convolve(
    instruction: Instruction, op: ops.Convolve, operands: Sequence[Tensor], onednn: bool
) -> Tensor:
    """Computes the response, the image's gradient or the filter's from the other two."""
    geometry, result = _Geometry(instruction, op), instruction.output
    a, b = (tf.cast(x, result.dtype) for x in operands)
    op_type, options = _OPS[op.computes][geometry.rank - 2], geometry.options

    def kernel(**inputs: Any) -> Tensor:
        if onednn and a.dtype == tf.float32:
            return onednn_convolution(op_type, list(inputs.values()), **options)
        return vars(tf.raw_ops)[op_type](**inputs, **options)

    if op.computes == ops.Role.RESPONSE:
        y = kernel(input=geometry.prepare(a), filter=b)
    elif op.computes == ops.Role.IMAGE:
        dy = tf.reshape(a, geometry.response)
        y = kernel(input_sizes=geometry.resized, filter=b, out_backprop=dy)
        y = _resize(y, [-lead for lead in geometry.leads], geometry.image)
    elif options["strides"] == [1] * 5:
        dy, same = tf.reshape(b, geometry.response), options["padding"] == "SAME"
        y = filter_gradient_3d(geometry.prepare(a), tf.constant(geometry.kernel), dy, same)
    else:
        dy = tf.reshape(b, geometry.response)
        y = kernel(input=geometry.prepare(a), filter_sizes=geometry.kernel, out_backprop=dy)
    return tf.reshape(y, result.shape)


def filter_gradient_3d(image: Tensor, sizes: Tensor, response: Tensor, same: bool) -> Tensor:
    """For strides of 1. oneDNN's own kernel takes 10 to 40 times as long as this convolution."""
    if same:
        extra = tf.pad(sizes[:3] - 1, [[1, 1]])
        image = tf.pad(image, tf.stack([extra // 2, extra - extra // 2], 1))
    # The batch is what is summed over, so it trades places with the channels.
    image, response = tf.transpose(image, [4, 1, 2, 3, 0]), tf.transpose(response, [1, 2, 3, 0, 4])
    return tf.transpose(tf.nn.conv3d(image, response, [1] * 5, "VALID"), [1, 2, 3, 0, 4])
