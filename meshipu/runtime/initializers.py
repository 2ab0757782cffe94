"""Recognizes TensorFlow's and Keras's initializers, so that a device can draw its slice alone."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.runtime import random
from meshipu.runtime.functions import DeviceFunction, Tensor

_LIBRARIES = ("tensorflow.", "tf_keras.", "keras.")
# The standard deviation of a unit normal that is cut off at two of its own.
_TRUNCATED_STDDEV = 0.87962566103423978


class Recipe(NamedTuple):
    """Initial values `shift + scale * x`, with x from a distribution of `random.draw`, or zero."""

    distribution: str | None
    shift: float
    scale: float = 0.0
    seed: int | None = None


def recognize(initializer: Any, shape: Sequence[int], dtype: Any) -> Recipe | None:
    """The recipe of a library initializer, or None for one that must be given the whole shape."""
    kind = type(initializer)
    if not kind.__module__.startswith(_LIBRARIES):
        return None
    families = {base.__name__ for base in kind.__mro__}
    recipe = None
    if "Zeros" in families or "Ones" in families:
        recipe = Recipe(None, float("Ones" in families))
    elif not dtype.is_floating:
        return None
    elif "Constant" in families:
        recipe = Recipe(None, initializer.value)
    elif "RandomUniform" in families:
        low, high = initializer.minval, 1 if initializer.maxval is None else initializer.maxval
        if _are_numbers(low, high):
            recipe = Recipe("uniform", low, high - low)
    elif "RandomNormal" in families:
        recipe = Recipe("normal", initializer.mean, initializer.stddev)
    elif "TruncatedNormal" in families:
        recipe = Recipe("truncated_normal", initializer.mean, initializer.stddev)
    elif "VarianceScaling" in families:
        recipe = _variance_scaling(initializer, shape)
    if recipe is None or not _are_numbers(recipe.shift, recipe.scale):
        return None
    # Keras makes up a seed when it is given none; its configuration tells the two apart.
    seed = initializer.get_config().get("seed")
    return recipe._replace(seed=seed if isinstance(seed, int) else None)


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, numbers.Real) for value in values)


def _variance_scaling(initializer: Any, shape: Sequence[int]) -> Recipe:
    *window, inputs, outputs = shape if len(shape) > 1 else [math.prod(shape)] * 2
    fan = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
    stddev = math.sqrt(initializer.scale / max(1, fan[initializer.mode] * math.prod(window)))
    if initializer.distribution == "uniform":
        return Recipe("uniform", -math.sqrt(3) * stddev, 2 * math.sqrt(3) * stddev)
    if initializer.distribution == "untruncated_normal":
        return Recipe("normal", 0, stddev)
    return Recipe("truncated_normal", 0, stddev / _TRUNCATED_STDDEV)


def draw_slice(
    recipe: Recipe,
    key: int,
    shape: Sequence[int],
    begin: Sequence[int],
    size: Sequence[int],
    dtype: Any,
    device: str,
) -> Tensor:
    """The initial values of one slice of a variable that has `shape`, computed on `device`."""
    sampler = _sampler(recipe._replace(seed=None), tuple(shape), tuple(size), dtype)
    arguments = [tf.constant([key, *begin], tf.uint64)] if recipe.distribution else []
    return sampler(device, arguments)[0]


@functools.lru_cache(maxsize=256)
def _sampler(
    recipe: Recipe, shape: tuple[int, ...], size: tuple[int, ...], dtype: Any
) -> DeviceFunction:
    distribution = recipe.distribution
    if distribution is None:
        value = np.array(recipe.shift, dtype.as_numpy_dtype)
        return DeviceFunction(lambda: [tf.fill(tf.constant(size, tf.int32), value)], [], "fill")

    def sample(key_and_begin: Tensor) -> list[Tensor]:
        key, begin = key_and_begin[0], tf.cast(key_and_begin[1:], tf.int32)
        indices = [
            tf.reshape(tf.range(count) + begin[i], [-1] + [1] * (len(size) - i - 1))
            for i, count in enumerate(size)
        ]
        wide = "float64" if dtype == tf.float64 else "float32"
        x = random.draw(distribution, key, indices, shape, wide)
        return [tf.cast(x * float(recipe.scale) + float(recipe.shift), dtype)]

    return DeviceFunction(sample, [tf.TensorSpec([1 + len(shape)], tf.uint64)], "draw")
