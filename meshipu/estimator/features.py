"""Describes a model's features in the record, so that serving needs no more than the folder."""

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf


def describe(features: Any) -> dict[str, Any] | None:
    """Returns one example's types and shapes, for a tensor or a flat dict of them."""
    if isinstance(features, Mapping):
        named = {name: _describe_tensor(x) for name, x in features.items()}
        plain = all(isinstance(name, str) and each for name, each in named.items())
        return {"named": named} if plain else None
    return _describe_tensor(features)


def placeholders(description: Mapping[str, Any], name: str = "features") -> Any:
    """Returns features that fit a description, for any batch size."""
    if "named" in description:
        return {key: placeholders(each, key) for key, each in description["named"].items()}
    label = "".join(c if c.isascii() and c.isalnum() else "_" for c in name).strip("_")
    return tf.placeholder(description["dtype"], [None, *description["shape"]], label or None)


def _describe_tensor(x: Any) -> dict[str, Any] | None:
    if not isinstance(x, tf.Tensor) or not x.shape.rank:
        return None
    return {"dtype": x.dtype.name, "shape": x.shape.as_list()[1:]}
