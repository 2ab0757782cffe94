"""Kernels for convolutions and their gradients. `plan.rules.convolution` defines the terms."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.plan.program import Instruction
from meshipu.plan.rules.convolution import ROLES
from meshipu.runtime.functions import Tensor


class _Geometry:
    """Expresses a convolution as SAME padding, or else as VALID padding of a resized image."""

    def __init__(self, instruction: Instruction) -> None:
        values = (*instruction.inputs, instruction.output)
        image, self.kernel, response = (list(values[i].shape) for i in ROLES[instruction.kind])
        strides, leads = instruction.attrs["strides"], instruction.attrs["leads"]
        self.rank = rank = len(strides)
        batch = math.prod(image[: -rank - 1])
        self.image, self.response = ([batch, *shape[-rank - 1 :]] for shape in (image, response))
        sizes, counts = self.image[1:-1], self.response[1:-1]
        seen = [(n - 1) * stride + taps for n, stride, taps in zip(counts, strides, self.kernel)]
        same = all(
            count == -(-size // stride) and lead == max(span - size, 0) // 2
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


def response(instruction: Instruction, image: Tensor, kernel: Tensor) -> Tensor:
    geometry = _Geometry(instruction)
    op = tf.raw_ops.Conv2D if geometry.rank == 2 else tf.raw_ops.Conv3D
    y = op(input=geometry.prepare(image), filter=kernel, **geometry.options)
    return tf.reshape(y, instruction.output.shape)


def image_gradient(instruction: Instruction, dy: Tensor, kernel: Tensor) -> Tensor:
    geometry = _Geometry(instruction)
    op = tf.raw_ops.Conv2DBackpropInput if geometry.rank == 2 else tf.raw_ops.Conv3DBackpropInputV2
    dy = tf.reshape(dy, geometry.response)
    dx = op(input_sizes=geometry.resized, filter=kernel, out_backprop=dy, **geometry.options)
    dx = _resize(dx, [-lead for lead in geometry.leads], geometry.image)
    return tf.reshape(dx, instruction.output.shape)


def filter_gradient(instruction: Instruction, image: Tensor, dy: Tensor) -> Tensor:
    geometry = _Geometry(instruction)
    op = (
        tf.raw_ops.Conv2DBackpropFilter if geometry.rank == 2 else tf.raw_ops.Conv3DBackpropFilterV2
    )
    image, dy = geometry.prepare(image), tf.reshape(dy, geometry.response)
    return op(input=image, filter_sizes=geometry.kernel, out_backprop=dy, **geometry.options)
