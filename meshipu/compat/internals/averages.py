"""Moving averages of variables that are not of TensorFlow's class."""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.training import slot_creator

from meshipu.compat.patching import replace


def start_averages_at_the_value(kind: type[Any]) -> None:
    """`ExponentialMovingAverage` takes a `kind` for a tensor, whose average starts at zero."""
    stock_apply = tf.train.ExponentialMovingAverage.apply

    @functools.wraps(stock_apply)
    def apply(average: Any, var_list: Iterable[Any] | None = None) -> Any:
        variables = list(tf.trainable_variables() if var_list is None else var_list)
        for x in variables:
            if isinstance(x, kind) and x.dtype.is_floating and x.ref() not in average._averages:
                with tf.init_scope():
                    average._averages[x.ref()] = _shadow(x, average.name)
        return stock_apply(average, variables)

    replace(tf.train.ExponentialMovingAverage, "apply", apply)


def _shadow(variable: Any, name: str) -> Any:
    if tf.executing_eagerly():
        return tf.Variable(variable.read_value(), trainable=False, name=name)
    tf.add_to_collection(tf.GraphKeys.MOVING_AVERAGE_VARIABLES, variable)
    first = tf.ensure_shape(variable.initialized_value(), variable.shape)
    return slot_creator.create_slot(variable, first, name, colocate_with_primary=False)
