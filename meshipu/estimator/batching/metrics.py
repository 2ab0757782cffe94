"""Evaluation's means, in which every example, or every label that is not padding, counts alike."""

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

# Before a value's name, it names the share of each example's entries that count.
WEIGHT = "weight of "


class Means(tf.train.SessionRunHook):
    """Sums per-example values over batches, in float64. As a hook, it refuses an empty input.

    Attributes:
        loss: For the spec. Estimator gives every batch's loss the same weight, so this is not
            the batch's own: it is the value that moves Estimator's mean to the true one.
        metric_ops: For the spec: the other means, and the count of examples.
    """

    def __init__(self, rows: Mapping[str, tf.Tensor]) -> None:
        added = {name: tf.reduce_sum(tf.cast(x, tf.float64)) for name, x in rows.items()}
        examples = tf.cast(tf.size(rows["loss"]), tf.float64)
        increment = tf.stack([1.0, examples, *added.values()])
        totals = tf.Variable(
            lambda: tf.zeros(increment.shape, tf.float64),
            trainable=False,
            collections=[tf.GraphKeys.LOCAL_VARIABLES, tf.GraphKeys.METRIC_VARIABLES],
            use_resource=True,
            name="evaluation_totals",
        )
        before = totals.read_value()
        after = before + increment
        update = totals.assign(after, read_value=False)
        column = {name: 2 + position for position, name in enumerate(added)}

        def weight(sums: tf.Tensor, name: str) -> tf.Tensor:
            return sums[column.get(WEIGHT + name, 1)]

        def mean(sums: tf.Tensor, name: str) -> tf.Tensor:
            return tf.div_no_nan(sums[column[name]], weight(sums, name))

        # Rounded first, as Estimator's own total is, so that rounding does not build up.
        now, then = (tf.cast(sums[0] * mean(sums, "loss"), tf.float32) for sums in (after, before))
        with tf.control_dependencies([update]):
            self.loss = tf.where(tf.is_finite(then), now - then, now)
        final = totals.read_value()
        self._examples = tf.cast(final[1], tf.int64)
        self._weight = weight(final, "loss")
        names = [name for name in added if name != "loss" and not name.startswith(WEIGHT)]
        values = {name: tf.cast(mean(final, name), tf.float32) for name in names}
        values["examples"] = self._examples
        self.metric_ops: dict[str, Any] = {name: (x, update) for name, x in values.items()}

    def end(self, session: tf.Session) -> None:
        if not session.run(self._examples):
            raise UserError(
                "The input function gave no examples to evaluate. If it has fewer than one "
                "batch, leave out drop_remainder: a short batch is counted exactly."
            )
        if not session.run(self._weight):
            raise UserError("Every label of the input is -1, for padding, so there is no loss.")
