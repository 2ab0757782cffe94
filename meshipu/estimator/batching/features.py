"""Describes a model's features in the record, so that serving needs no more than the folder."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.errors import UserError


def describe(features: Any) -> dict[str, Any] | None:
    """Returns one example's types and shapes, for a tensor or a flat dict of them."""
    if isinstance(features, Mapping):
        named = {name: _describe_tensor(x) for name, x in features.items()}
        plain = all(isinstance(name, str) and each for name, each in named.items())
        return {"named": named} if plain else None
    return _describe_tensor(features)


def placeholders(
    description: Mapping[str, Any], name: str = "features", size: int | None = None
) -> Any:
    """Returns features that fit a description, for a batch of `size`, or of any."""
    if "named" in description:
        # Under its bare name, a feature would take that of a variable such as "positions".
        named = description["named"].items()
        return {key: placeholders(each, f"{name}_{key}", size) for key, each in named}
    label = "".join(c if c.isascii() and c.isalnum() else "_" for c in name).strip("_")
    return tf.placeholder(description["dtype"], [size, *description["shape"]], label or None)


def receiver_like_training(checkpoint_path: str) -> Callable[[], Any]:
    """Returns a `serving_input_receiver_fn` for the features that a checkpoint was trained on."""
    record = checkpoint.read_record(checkpoint_path)
    description = record and record.features
    if not description:
        raise UserError(
            f"'{checkpoint_path}' does not record the shapes of its features. Pass a "
            "serving_input_receiver_fn, such as one from "
            "tf.estimator.export.build_raw_serving_input_receiver_fn."
        )

    def receive() -> Any:
        features = placeholders(description)
        if isinstance(features, dict):
            return tf.estimator.export.ServingInputReceiver(features, dict(features))
        return tf.estimator.export.TensorServingInputReceiver(features, {"features": features})

    return receive


def _describe_tensor(x: Any) -> dict[str, Any] | None:
    if not isinstance(x, tf.Tensor | tf.TensorSpec) or not x.shape.rank:
        return None
    return {"dtype": x.dtype.name, "shape": x.shape.as_list()[1:]}
