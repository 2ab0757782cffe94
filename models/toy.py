"""The smallest useful model: regression with one hidden layer. Split `batch`, `hidden` or both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.data import Data, Examples, read_arrays
from meshipu.nn import weight

from ._common import adam, check_params

PARAMS: dict[str, Any] = {
    "hidden": 64,
    "precision": "float32",
    "learning_rate": 0.02,
    "warmup_steps": 10,
    "decay_steps": 500,
    "weight_decay": 0.0,
}


def load(path: Path | None, params: Mapping[str, Any]) -> Data:
    """An .npz file with one target for each row, or else generated points on a curved surface."""
    check_params(params, "hidden")
    if path is None:
        # RandomState, unlike NumPy's newer generators, promises the same stream in every release.
        x = np.random.RandomState(0).uniform(-1, 1, (4000, 4)).astype(np.float32)
        return Examples(x, x[:, 0] * x[:, 1] + np.abs(x[:, 2]) - x[:, 3], "generated data")
    data = read_arrays(path)
    if isinstance(data, Examples):
        return _as_rows(data)
    return _as_rows(data[0]), _as_rows(data[1])


def _as_rows(examples: Examples) -> Examples:
    count, targets = len(examples), examples.labels
    if targets is not None:
        if targets.size != count:
            raise meshipu.UserError(
                f"The labels of {examples.source} have the shape {list(targets.shape)}. "
                "Give one number for each example."
            )
        targets = targets.reshape(count).astype(np.float32)
    rows = examples.features.reshape(count, -1).astype(np.float32)
    return Examples(rows, targets, examples.source)


@meshipu.recipe(data=load, params=PARAMS, batch_size=64, train_steps=500)
def model(
    mesh: mtf.Mesh, features: tf.Tensor, labels: tf.Tensor, mode: str, params: Mapping[str, Any]
) -> "meshipu.ModelOutput":
    """Features are floats, `[batch, inputs]`, and labels are floats, `[batch]`."""
    params = {**PARAMS, **params}
    check_params(params, "hidden")
    dtype = tf.as_dtype(params["precision"])
    batch, inputs = map(mtf.Dimension, ("batch", "inputs"), features.shape.as_list())
    hidden = mtf.Dimension("hidden", params["hidden"])

    x = mtf.import_tf_tensor(mesh, tf.cast(features, dtype), [batch, inputs])
    w_in = weight(mesh, "hidden/kernel", [inputs, hidden], inputs.size**-0.5, dtype)
    w_out = weight(mesh, "output/kernel", [hidden], hidden.size**-0.5, dtype)
    x = mtf.einsum([x, w_in], [batch, hidden]) + weight(mesh, "hidden/bias", [hidden], 0, dtype)
    y = mtf.einsum([mtf.relu(x), w_out], [batch]) + weight(mesh, "output/bias", [], 0, dtype)
    y = mtf.cast(y, tf.float32)

    if mode == tf.estimator.ModeKeys.PREDICT:
        return meshipu.ModelOutput(predictions={"y": y})
    targets = mtf.import_tf_tensor(mesh, tf.cast(labels, tf.float32), [batch])
    optimizer = adam(mesh, params) if mode == tf.estimator.ModeKeys.TRAIN else None
    return meshipu.ModelOutput(loss=mtf.square(y - targets), optimizer=optimizer)
