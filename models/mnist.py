"""A convolutional image classifier: two 3x3 convolutions with pooling, then one hidden layer.

Split `batch`, `hidden` or both.
"""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import UserError, mtf
from meshipu.data import Data, Examples, read_arrays
from meshipu.nn import weight

from ._common import adam, check_params

PARAMS: dict[str, Any] = {
    "filters": 16,
    "hidden": 256,
    "classes": 10,
    "dropout": 0.3,
    "precision": "float32",
    "learning_rate": 0.004,
    "warmup_steps": 30,
    "decay_steps": 400,
    "weight_decay": 0.05,
}

DIGITS = Path(__file__).with_name("mnist_5k.npz")
_SHRINKAGE = 4  # Two poolings halve each side twice.
_LARGEST_SCALED_PIXEL = 50  # Well above any standardized value.


def network(images: mtf.Tensor, params: Mapping[str, Any], training: bool) -> mtf.Tensor:
    """Classifies images. It runs on stock Mesh TensorFlow too.

    Splitting `hidden` costs one all-reduce going forward, and one going back.

    Args:
        images: `[batch, rows, columns, channels]`, with sides that are multiples of 4.
        params: The sizes, `dropout` and `precision`, as in `PARAMS`.
        training: Whether dropout applies.

    Returns:
        Logits in float32, `[batch, classes]`.
    """
    x = mtf.cast(images, tf.as_dtype(params["precision"]))
    hidden, classes = (mtf.Dimension(name, params[name]) for name in ("hidden", "classes"))
    for layer in (1, 2):
        filters = mtf.Dimension(f"filters_{layer}", params["filters"] * layer)
        initializer = tf.random_normal_initializer(stddev=math.sqrt(2 / (9 * x.shape[-1].size)))
        x = mtf.layers.conv2d(x, filters, filter_initializer=initializer, name=f"conv_{layer}")
        # Pooling commutes with the bias and the ReLU, and leaves them a quarter of the work.
        bias = weight(x.mesh, f"conv_{layer}/bias", [filters], 0, x.dtype)
        x = mtf.relu(mtf.layers.max_pool2d(x, name=f"pool_{layer}") + bias)
    x = mtf.dropout(mtf.relu(_dense(x, hidden, gain=2)), training, rate=params["dropout"])
    return mtf.cast(_dense(x, classes, gain=0.1), tf.float32)


def _dense(x: mtf.Tensor, output: mtf.Dimension, gain: float) -> mtf.Tensor:
    batch, *inputs = x.shape.dims
    stddev = math.sqrt(gain / mtf.Shape(inputs).size)
    kernel = weight(x.mesh, f"{output.name}/kernel", [*inputs, output], stddev, x.dtype)
    bias = weight(x.mesh, f"{output.name}/bias", [output], 0, x.dtype)
    return mtf.einsum([x, kernel], [batch, output]) + bias


def load(path: Path | None, params: Mapping[str, Any]) -> Data:
    """IDX or .npz images, or else the 5,000 MNIST digits that ship with meshipu."""
    check_params(params, "filters", "hidden", "classes")
    data = read_arrays(path or DIGITS)
    parts = [data] if isinstance(data, Examples) else data
    first, *others = (
        Examples(_images(part), _labels(part, params["classes"]), part.source) for part in parts
    )
    return (first, others[0]) if others else first


def _images(examples: Examples) -> np.ndarray:
    images = examples.features
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(len(images), side, side)
    if images.ndim == 4 and images.shape[-1] == 1:
        images = images[..., 0]
    if images.ndim not in (3, 4) or min(images.shape[1:3]) < _SHRINKAGE:
        raise UserError(
            f"The features of {examples.source} have the shape {list(examples.features.shape)}. "
            "Images are [count, rows, columns] or [count, rows, columns, channels], and at least "
            f"{_SHRINKAGE} pixels a side."
        )
    if images.dtype.kind in "fb":
        if images.max() > _LARGEST_SCALED_PIXEL:
            warnings.warn(
                f"The pixels of {examples.source} are floats up to {images.max():g}, and floats "
                "are not scaled. Store them as uint8, or divide them by 255.",
                stacklevel=1,
            )
        return images.astype(np.float32)
    if images.min() < 0 or images.max() > 255:
        raise UserError(
            f"The pixels of {examples.source} run from {images.min()} to {images.max()}. "
            "Give integers from 0 to 255, or floats."
        )
    return images.astype(np.uint8, copy=False)


def _labels(examples: Examples, classes: int) -> np.ndarray | None:
    labels = examples.labels
    if labels is None:
        return None
    if labels.size != len(labels) or (labels != labels.astype(np.int64)).any():
        raise UserError(
            f"The labels of {examples.source} are {labels.dtype}{list(labels.shape)}. "
            "Give one whole class number for each image."
        )
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes:
        advice = "Number them from 0." if low < 0 else f"Train with --params=classes={high + 1}."
        raise UserError(
            f"The labels of {examples.source} run from {low} to {high}, but the model's classes "
            f"are 0 to {classes - 1}. {advice}"
        )
    return labels.reshape(-1).astype(np.int32)


def _import_images(mesh: mtf.Mesh, features: tf.Tensor) -> mtf.Tensor:
    pixels = tf.cast(features, tf.float32) / (255 if features.dtype.is_integer else 1)
    if pixels.shape.rank == 3:
        pixels = pixels[..., tf.newaxis]
    rows, columns = (-side % _SHRINKAGE for side in pixels.shape.as_list()[1:3])
    if rows or columns:
        pixels = tf.pad(pixels, [[0, 0], [0, rows], [0, columns], [0, 0]])
    names = ("batch", "rows", "columns", "channels")
    return mtf.import_tf_tensor(
        mesh, pixels, list(map(mtf.Dimension, names, pixels.shape.as_list()))
    )


@meshipu.recipe(data=load, params=PARAMS, batch_size=100, train_steps=400)
def model(
    mesh: mtf.Mesh, features: tf.Tensor, labels: tf.Tensor, mode: str, params: Mapping[str, Any]
) -> "meshipu.ModelOutput":
    """Features are images, of bytes or of floats, and labels are class numbers."""
    params = {**PARAMS, **params}
    check_params(params, "filters", "hidden", "classes")
    training = mode == tf.estimator.ModeKeys.TRAIN
    logits = network(_import_images(mesh, features), params, training)
    batch, classes = logits.shape.dims
    guesses = mtf.argmax(logits, classes)
    if mode == tf.estimator.ModeKeys.PREDICT:
        probabilities = mtf.softmax(logits, classes)
        return meshipu.ModelOutput(predictions={"class": guesses, "probabilities": probabilities})
    targets = mtf.import_tf_tensor(mesh, tf.cast(labels, tf.int32), [batch])
    return meshipu.ModelOutput(
        loss=mtf.layers.softmax_cross_entropy_with_logits(logits, targets, classes),
        metrics={"accuracy": mtf.cast(mtf.equal(guesses, targets), tf.float32)},
        optimizer=adam(mesh, params) if training else None,
    )
