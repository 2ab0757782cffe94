"""An LSTM learns by policy gradient to catch a ball that it sees only once, as an IPU program.

The environment: a ball falls down one of 7 columns, and is visible for the first of 6 moves. The
paddle starts in the middle and moves left, right or not at all; before each move but the first, a
gust may push it one column. The reward is 1 if it ends under the ball. So the policy must remember
the ball, and also watch the paddle. Episodes are played inside the program, by the current weights.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ipu
from meshipu.data import Data, Examples

from ._common import enforce
from ._ipu import spread

COLUMNS = 7
MOVES = 6
PARAMS: dict[str, Any] = {"units": 32, "learning_rate": 0.02, "exploration": 0.02}


class Episodes(NamedTuple):
    moves: tf.Tensor  # [batch, MOVES], each -1, 0 or 1.
    log_probability: tf.Tensor  # Of those moves; this and the rest are [batch].
    entropy: tf.Tensor
    reward: tf.Tensor


def load(path: Path | None, params: Mapping[str, Any]) -> Data:
    """Generated episodes: where the ball falls, and the gusts."""
    rules = [(name, params[name] > 0, "above 0") for name in ("units", "learning_rate")]
    enforce(params, [*rules, ("exploration", params["exploration"] >= 0, "at least 0")])
    if path:
        raise meshipu.UserError("Model policy makes its own episodes. Drop --data.")
    rng = np.random.default_rng(0)

    def episodes(count: int) -> Examples:
        gusts = rng.choice([-1, 0, 1], (count, MOVES), p=[0.1, 0.8, 0.1])
        gusts[:, 0] = 0
        features = {"ball": rng.integers(COLUMNS, size=count), "gusts": gusts}
        codes = {name: array.astype(np.int32) for name, array in features.items()}
        return Examples(codes, source="the generated episodes")

    return episodes(50_000), episodes(1_000)


def play(ball: tf.Tensor, gusts: tf.Tensor, units: int, explore: bool) -> Episodes:
    """Plays a batch of episodes, drawing each move if `explore`, or else taking the likeliest."""
    memory = ipu.rnn_ops.PopnnLSTM(units, name="memory")
    head = tf.layers.Dense(3, kernel_initializer=tf.zeros_initializer(), name="head")
    paddle, state = tf.fill(tf.shape(ball), COLUMNS // 2), None
    moves, log_probability, entropy = [], 0.0, 0.0
    for time in range(MOVES):
        paddle = tf.clip_by_value(paddle + gusts[:, time], 0, COLUMNS - 1)
        seen = [tf.one_hot(paddle, COLUMNS), tf.one_hot(ball, COLUMNS) * float(time == 0)]
        outputs, state = memory(tf.concat(seen, axis=1)[tf.newaxis], state)
        odds = tf.nn.log_softmax(head(outputs[0]))
        # With Gumbel noise added, the largest entry is a draw from the softmax.
        noise = -tf.log(-tf.log(tf.random.uniform(tf.shape(odds), 1e-20))) if explore else 0.0
        choice = tf.argmax(odds + noise, axis=1, output_type=tf.int32)
        log_probability += tf.reduce_sum(odds * tf.one_hot(choice, 3), axis=1)
        entropy -= tf.reduce_sum(odds * tf.exp(odds), axis=1)
        moves.append(choice - 1)
        paddle = tf.clip_by_value(paddle + choice - 1, 0, COLUMNS - 1)
    reward = tf.cast(tf.equal(paddle, ball), tf.float32)
    return Episodes(tf.stack(moves, axis=1), log_probability, entropy, reward)


@meshipu.recipe(data=load, params=PARAMS, batch_size=128, train_steps=400)
def model(features: Mapping[str, tf.Tensor], mode: str, params: Mapping[str, Any]) -> Any:
    """The loss that is reported is the share of balls missed."""
    params = {**PARAMS, **params}
    training = mode == tf.estimator.ModeKeys.TRAIN
    played = play(features["ball"], features["gusts"], params["units"], explore=training)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"moves": played.moves, "reward": played.reward})
    missed = 1 - tf.reduce_mean(played.reward)
    if not training:
        metrics = {"reward": tf.metrics.mean(played.reward)}
        return tf.estimator.EstimatorSpec(mode, loss=missed, eval_metric_ops=metrics)
    if played.reward.shape[0] == 1:
        raise meshipu.UserError(
            "An episode is judged against the others of its micro-batch, so each replica's needs "
            "at least 2. Raise --batch_size."
        )
    advantage = played.reward - tf.reduce_mean(played.reward)
    gain = advantage * played.log_probability + params["exploration"] * played.entropy
    optimizer = spread(tf.train.AdamOptimizer(params["learning_rate"]), params)
    train_op = optimizer.minimize(-tf.reduce_mean(gain))
    return tf.estimator.EstimatorSpec(mode, loss=missed, train_op=train_op)
