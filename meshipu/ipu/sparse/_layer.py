"""What dense and sparse layers share: variables made once for each graph, a bias and a ReLU."""

import abc
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.runtime.functions import Tensor


class FcLayer(abc.ABC):
    """A fully connected layer. Without a name, its variables lie in the caller's scope."""

    def __init__(
        self, hidden_size: int, name: str | None, dtype: Any, use_bias: bool, relu: bool
    ) -> None:
        self.hidden_size, self.name, self.dtype = hidden_size, name, tf.as_dtype(dtype)
        self.use_bias, self.relu = use_bias, relu
        self._graph: Any = None
        self._variables: dict[str, Any] = {}

    def __call__(self, inputs: Any, compute_dense_grad_w: Any = False) -> Tensor:
        """Maps `[..., input_size]` to `[..., hidden_size]`.

        Args:
            inputs: Their leading axes may have any size, known or not.
            compute_dense_grad_w: A bool or a scalar tensor: whether a sparse layer's backward
                pass also computes the gradient of the whole matrix in this step.
        """
        x = tf.convert_to_tensor(inputs, dtype_hint=self.dtype)
        shape = x.shape.as_list() if x.shape.rank else [None]
        if shape[-1] is None or x.dtype != self.dtype:
            raise UserError(
                f"{self} takes {self.dtype.name} inputs whose last axis has a known size, and was "
                f"given {x.dtype.name} of the shape {x.shape}."
            )
        self.build(shape[-1])
        with tf.name_scope(self.name or "fc"):
            if len(shape) == 2:
                y = self._multiply(x, compute_dense_grad_w)
            else:
                y = self._multiply(tf.reshape(x, [-1, shape[-1]]), compute_dense_grad_w)
                y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], [self.hidden_size]], 0))
                y.set_shape([*shape[:-1], self.hidden_size])
            y = y + self._variables["bias"] if self.use_bias else y
            return tf.nn.relu(y) if self.relu else y

    def __str__(self) -> str:
        return f"Layer {self.name!r}" if self.name else "The layer"

    def build(self, input_size: int) -> None:
        """Makes the variables, unless the layer has them in this graph."""
        self._follow_graph()
        if self._variables:
            return
        with tf.variable_scope(
            self.name or tf.get_variable_scope(),
            reuse=tf.AUTO_REUSE if self.name else None,
            use_resource=True,
            auxiliary_name_scope=False,
        ):
            variables = self._make_variables(input_size)
            if self.use_bias:
                zeros = tf.zeros_initializer()
                variables["bias"] = tf.get_variable("bias", [self.hidden_size], self.dtype, zeros)
        self._variables = variables

    def _follow_graph(self) -> None:
        """An Estimator builds each mode in a new graph, where the last one's ops are of no use."""
        with tf.init_scope():
            graph = tf.get_default_graph()
        if graph is not self._graph:
            self._graph = graph
            self._forget_ops()

    def _forget_ops(self) -> None:
        self._variables = {}

    @abc.abstractmethod
    def _make_variables(self, input_size: int) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _multiply(self, x: Tensor, flag: Any) -> Tensor: ...
