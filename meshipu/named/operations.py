"""Operations that the corrected Mesh TensorFlow functions need and stock lacks.

Each also has a `lower` method, so that a corrected graph still runs on a stock mesh.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf

Gradient = Callable[[Sequence[Any], Any, Any], Sequence[Any]]


class WithGradient(mtf.Operation):
    """Passes on `value`, as a function of `arguments` with the given gradient.

    `gradient(arguments, value, dy)` returns one gradient, or None, for each argument. Nothing
    flows back through the operations that computed `value`.
    """

    def __init__(self, value: Any, arguments: Sequence[Any], gradient: Gradient, name: str) -> None:
        super().__init__([value, *arguments], name=name)
        self._gradient = gradient
        self._outputs = [mtf.Tensor(self, value.shape, value.dtype)]

    def gradient(self, grad_ys: Sequence[Any]) -> list[Any]:
        return [None, *self._gradient(self.inputs[1:], self.outputs[0], grad_ys[0])]

    def lower(self, lowering: Any) -> None:
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


class Cumsum(mtf.Operation):
    """Running sums along one dimension."""

    def __init__(self, x: Any, dim: Any, exclusive: bool, reverse: bool = False) -> None:
        super().__init__([x], name="cumsum")
        self.dim, self.exclusive, self.reverse = dim, exclusive, reverse
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

    def gradient(self, grad_ys: Sequence[Any]) -> list[Any]:
        return Cumsum(grad_ys[0], self.dim, self.exclusive, not self.reverse).outputs

    def lower(self, lowering: Any) -> None:
        impl, x = lowering.mesh_impl(self), self.inputs[0]
        position = x.shape.dims.index(self.dim)
        mesh_axis = impl.tensor_dimension_to_mesh_axis(self.dim)
        slices = lowering.tensors[x]
        if mesh_axis is not None:
            slices = impl.allconcat(slices, mesh_axis, position)
        slices = impl.slicewise(tf.cumsum, slices, position, self.exclusive, self.reverse)
        if mesh_axis is not None:
            slices = impl.allsplit(slices, mesh_axis, position)
        lowering.set_tensor_lowering(self.outputs[0], slices)
