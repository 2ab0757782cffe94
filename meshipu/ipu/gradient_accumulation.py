"""How the gradients of several micro-batches are combined, by optimizers and pipelines alike."""

import enum
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = ["GradientAccumulationReductionMethod"]

DTypeChoice: TypeAlias = tf.DType | Callable[[Any], tf.DType] | None


class Method(enum.Enum):
    """A choice that may be given by name."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Takes a member, or its name in any letter case."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise UserError(
            f"Cannot parse {value} as one of {cls.__name__}. "
            f"Use one of {', '.join(cls.__members__)}."
        )


class GradientAccumulationReductionMethod(Method):
    """SUM adds. MEAN scales, then adds. RUNNING_MEAN keeps the mean so far, which is never tiny."""

    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2


def accumulator_dtype(choice: DTypeChoice, variable: Any) -> tf.DType:
    """Resolves an option that is None (the variable's type), a type, or a function of it."""
    if choice is None:
        return variable.dtype.base_dtype
    # NumPy's types are callable too.
    is_function = callable(choice) and not isinstance(choice, type)
    return tf.as_dtype(choice(variable) if is_function else choice)


def accumulate(
    total: tf.Tensor,
    gradient: Any,
    method: GradientAccumulationReductionMethod,
    index: Any,
    count: Any,
) -> tf.Tensor:
    """Returns `total` with one more gradient in it. The result has the type of `total`.

    Args:
        total: What has been accumulated so far; zeros at first.
        gradient: A tensor or `IndexedSlices`, of any floating-point type.
        method: How to combine them.
        index: How many gradients `total` holds, as an int or an integer tensor.
        count: How many it will hold in the end, likewise.
    """
    gradient = tf.cast(tf.convert_to_tensor(gradient), total.dtype)
    if method is GradientAccumulationReductionMethod.SUM:
        return total + gradient
    # Half precision cannot count far, so the weights are worked out in a wide type.
    if method is GradientAccumulationReductionMethod.MEAN:
        return total + gradient * tf.cast(1 / tf.cast(count, tf.float64), total.dtype)
    share = 1 / tf.cast(index + 1, tf.float64)
    return total * tf.cast(1 - share, total.dtype) + gradient * tf.cast(share, total.dtype)
