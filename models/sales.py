"""Predicts sales from a table: an MLP with embeddings and batch norm, as an IPU program."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ipu
from meshipu.data import Examples

from . import _sales_data
from ._common import enforce
from ._ipu import spread
from ._seen import Seen, seen_in

PARAMS: dict[str, Any] = {
    "hidden": 64,
    "layers": 2,
    "embedding": 8,
    "buckets": 0,  # The rows of a category's table; 0 keeps all categories apart.
    "learning_rate": 0.02,
    "decay_steps": 1000,
    "weight_decay": 1e-4,
    "clip": 1.0,
    "precision": "float32",
    "loss_scaling": 128.0,
    "target": "sales",
    "categorical": "",
    "ignore": "",
    "decimal": "",
    "date_format": "",
}

# Their product is above 2**31, so no two codes have the same remainders by all three.
_PRIMES = (2039, 2029, 2027)


def load(path: Path | None, params: Mapping[str, Any]) -> Examples:
    """A CSV file, or else a generated table."""
    _check(params)
    return _sales_data.read(path, params) if path else _sales_data.generate(params["buckets"])


def _check(params: Mapping[str, Any]) -> None:
    positive = "hidden layers embedding learning_rate decay_steps clip loss_scaling"
    rules = [(name, params[name] > 0, "above 0") for name in positive.split()]
    rules += [
        ("buckets", params["buckets"] >= 0, "at least 0"),
        ("weight_decay", params["weight_decay"] >= 0, "at least 0"),
        ("precision", params["precision"] in ("float32", "float16"), "float32 or float16"),
        ("decimal", params["decimal"] in ("", "point", "comma"), "point or comma"),
    ]
    enforce(params, rules)


def network(
    features: Mapping[str, tf.Tensor], params: Mapping[str, Any], training: bool, seen: Seen
) -> Any:
    """Returns the logarithm of one more than the sales, `[batch]`."""
    sizes = [params["buckets"]] if params["buckets"] else _PRIMES
    parts, numbers = [], []
    for name, column in sorted(features.items()):
        if column.dtype.is_integer:
            shape = [sum(sizes), params["embedding"]]
            start = tf.random_normal_initializer(stddev=0.05)
            table = tf.get_variable(f"embeddings/{name}", shape, initializer=start)
            rows = [sum(sizes[:index]) + column % size for index, size in enumerate(sizes)]
            known = seen.rows(name, tf.stack(rows, axis=1), sum(sizes))
            parts.append(tf.reduce_mean(ipu.embedding_ops.embedding_lookup(table, known), axis=1))
        else:
            numbers.append(column)
    if numbers:
        x, norm = tf.stack(numbers, axis=1), _batch_norm("numbers", len(numbers))
        x, missing = seen.numbers(x, norm, len(parts) * params["embedding"] + len(numbers))
        parts += [norm(x, training=training), tf.cast(missing, x.dtype)]
    x = tf.concat(parts, axis=1)
    for layer in range(params["layers"]):
        x = _product(x, params["hidden"], f"hidden_{layer}", params["precision"])
        x = tf.nn.relu(_batch_norm(f"norm_{layer}", params["hidden"])(x, training=training))
    # A large unit lets the bias reach the data's level, far from zero, in few steps.
    level = 10 * tf.get_variable("output/bias", [], initializer=tf.zeros_initializer())
    x = _product(x, 1, "output", params["precision"])[:, 0] + level
    return x if training else seen.answers(x)


def _batch_norm(name: str, width: int) -> Any:
    layer = tf.layers.BatchNormalization(momentum=0.9, name=name)
    layer.build([None, width])
    return layer


def _product(x: tf.Tensor, width: int, name: str, precision: str) -> tf.Tensor:
    """Multiplies in `precision`, by a float32 weight."""
    kernel = tf.get_variable(f"{name}/kernel", [x.shape[1], width])
    return tf.cast(tf.cast(x, precision) @ tf.cast(kernel, precision), tf.float32)


def _train(loss: tf.Tensor, params: Mapping[str, Any]) -> tf.Operation:
    step = tf.cast(tf.train.get_global_step(), tf.float32)
    cosine = (1 + tf.cos(math.pi * tf.minimum(step / params["decay_steps"], 1.0))) / 2
    adam = tf.train.AdamOptimizer(params["learning_rate"] * (0.02 + 0.98 * cosine))
    weights = tf.trainable_variables()
    # Scaling keeps small gradients from vanishing in half precision.
    scaled = tf.gradients(loss * params["loss_scaling"], weights)
    pairs = []
    for gradient, weight in zip(scaled, weights):
        gradient /= params["loss_scaling"]
        if weight.op.name.endswith("kernel"):
            gradient += params["weight_decay"] * weight
        pairs.append((tf.clip_by_value(gradient, -params["clip"], params["clip"]), weight))
    statistics = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    return tf.group(spread(adam, params).apply_gradients(pairs), statistics)


def _metrics(labels: tf.Tensor, sales: tf.Tensor) -> dict[str, Any]:
    # The root mean squared percentage error leaves out the days without sales.
    ratio = tf.math.divide_no_nan(sales, labels)
    rmspe = tf.metrics.root_mean_squared_error(tf.ones_like(ratio), ratio, tf.sign(labels))
    return {"rmspe": rmspe, "mae": tf.metrics.mean_absolute_error(labels, sales)}


@meshipu.recipe(data=load, params=PARAMS, batch_size=128, train_steps=1000)
def model(
    features: Mapping[str, tf.Tensor],
    labels: tf.Tensor,
    mode: str,
    params: Mapping[str, Any],
    config: Any = None,
) -> Any:
    """Features are columns by name: integer codes of categories, or floats. Labels are sales."""
    params = {**PARAMS, **params}
    training = mode == tf.estimator.ModeKeys.TRAIN
    seen = seen_in(config and config.model_dir, params, training)
    log_sales = network(features, params, training, seen)
    if training and log_sales.shape[0] == 1:
        raise meshipu.UserError(
            "Batch norm needs 2 or more examples in each replica's micro-batch. Raise --batch_size."
        )
    sales = tf.maximum(tf.math.expm1(log_sales), 0.0)
    spec = ipu.ipu_estimator.IPUEstimatorSpec
    if mode == tf.estimator.ModeKeys.PREDICT:
        return spec(mode, predictions={"sales": sales})
    loss = tf.reduce_mean(tf.abs(log_sales - tf.math.log1p(labels)))
    if training:
        seen.add_targets(tf.math.log1p(labels))
        return spec(mode, loss=loss, train_op=_train(loss, params))
    return spec(mode, loss=loss, eval_metrics=(_metrics, [labels, sales]))
