"""An optimizer that hands the host what it needs to prune and grow."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu.sparse import _products
from meshipu.runtime.functions import Tensor

__all__ = ["SparseOptimizer"]


def SparseOptimizer(cls: type) -> type:
    """Returns a subclass of the optimizer class `cls`, with three more keyword arguments.

    `sparse_layers` are the layers to follow. In steps where `dense_gradient_condition` holds,
    `prune_and_grow_outfeed` receives one dict: their values and slots after the update, by
    variable name, and each dense gradient, as `<scope>/grad_w`.
    """
    if not (isinstance(cls, type) and issubclass(cls, tf.train.Optimizer)):
        raise TypeError(
            f"SparseOptimizer takes a subclass of tf.compat.v1.train.Optimizer, not {cls!r}. "
            "Write SparseOptimizer(tf.train.AdamOptimizer)(learning_rate, sparse_layers=...)."
        )
    return type(f"Sparse{cls.__name__}", (_Sparse, cls), {})


class _Sparse(tf.train.Optimizer):
    def __init__(
        self,
        *args: Any,
        sparse_layers: Iterable[Any] | None = None,
        dense_gradient_condition: Any = None,
        prune_and_grow_outfeed: Any = None,
        **kwargs: Any,
    ) -> None:
        if dense_gradient_condition is not None and prune_and_grow_outfeed is None:
            raise UserError(
                "With a dense_gradient_condition, a prune_and_grow_outfeed queue must be provided."
            )
        super().__init__(*args, **kwargs)
        layers = sparse_layers.values() if isinstance(sparse_layers, Mapping) else sparse_layers
        self.sparse_layers = [layer for layer in layers or () if layer.is_sparse()]
        self.dense_gradient_condition = dense_gradient_condition
        self.prune_and_grow_outfeed = prune_and_grow_outfeed
        self._dense_gradients: dict[str, Tensor | None] = {}

    def compute_gradients(
        self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any
    ) -> list[tuple[Tensor, Any]]:
        """Also finds the dense gradients, in the same backward pass.

        They are kept out of the result, so whatever clips, averages or accumulates it never
        handles a whole matrix.
        """
        asked = tf.trainable_variables() if var_list is None else tf.nest.flatten(var_list)
        dummies = [layer.get_dense_dummy_var() for layer in self.sparse_layers]
        pairs = super().compute_gradients(loss, [*asked, *dummies], *args, **kwargs)
        self._dense_gradients = {v.name: gradient for gradient, v in pairs[len(asked) :]}
        return pairs[: len(asked)]

    def dense_gradient(self, layer: Any) -> Tensor:
        """As `layer.get_dense_grad_w`, for the last loss, without a second backward pass."""
        name = layer.get_dense_dummy_var().name
        if name not in self._dense_gradients:
            raise UserError(
                f"{layer} has no dense gradient in this optimizer. List it in sparse_layers, and "
                "call compute_gradients or pass on the gradient of its get_dense_dummy_var()."
            )
        gradient = self._dense_gradients[name]
        return _products.nothing(layer.weights.spec) if gradient is None else gradient

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        dummies = {layer.get_dense_dummy_var().name for layer in self.sparse_layers}
        pairs = list(grads_and_vars)
        self._dense_gradients |= {v.name: gradient for gradient, v in pairs if v.name in dummies}
        ordinary = [(gradient, v) for gradient, v in pairs if v.name not in dummies]
        update = super().apply_gradients(ordinary, *args, **kwargs)
        for layer in self.sparse_layers:
            for name in self.get_slot_names():
                if self.get_slot(layer.get_values_var(), name) is not None:
                    layer.record_slot_var(name, self)
        if self.dense_gradient_condition is None:
            return update
        with tf.control_dependencies([update]):
            condition = tf.identity(self.dense_gradient_condition)
            return tf.group(update, tf.cond(condition, self._enqueue, tf.no_op))

    def _enqueue(self) -> Any:
        entry = {}
        for layer in self.sparse_layers:
            for variable in (layer.get_values_var(), *layer.sparse_slots.values()):
                entry[variable.name] = variable.read_value()
            key = layer.get_dense_dummy_var().name.replace("dummy_dense_weights:0", "grad_w")
            entry[key] = self.dense_gradient(layer)
        return self.prune_and_grow_outfeed.enqueue(entry)
