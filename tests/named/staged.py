"""A small language model to pipeline, and the same model in plain TensorFlow."""

import collections
import re

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.named.running import Model, dim, normal

BATCH, LENGTH, VOCAB, WIDTH, HIDDEN, LAYERS = 7, 5, 11, 6, 9, 3
WEIGHTS = {"embedding": normal(VOCAB, WIDTH)}
for _layer in range(LAYERS):
    WEIGHTS[f"in_{_layer}"] = normal(WIDTH, HIDDEN, seed=_layer) / 3
    WEIGHTS[f"out_{_layer}"] = normal(HIDDEN, WIDTH, seed=_layer) / 3
TOKENS, LABELS = np.random.default_rng(0).integers(VOCAB, size=(2, BATCH, LENGTH), dtype=np.int32)
# Rows have from none to all of their labels, so no two micro-batches count alike.
LABELS = np.where(np.arange(LENGTH) < np.array([[5], [1], [0], [2], [5], [4], [3]]), LABELS, -1)


class Tied(Model):
    """Residual layers between two uses of one embedding. The loss is a mean over real labels."""

    def __init__(self, marks=range(LAYERS), layer=lambda function, x: function(x)):
        super().__init__()
        with self:
            tf.train.get_or_create_global_step()
            self.tokens, self.labels = (tf.placeholder(tf.int32, TOKENS.shape) for _ in range(2))
            self.feeds = {self.tokens: TOKENS, self.labels: LABELS}
            shape = [("batch", BATCH), ("length", LENGTH)]
            tokens, labels = (mtf.import_tf_tensor(self.mesh, x, shape) for x in self.feeds)
            names = {"embedding": "vocab width", "in": "width hidden", "out": "hidden width"}
            w = {k: self.variable(k, x, names[k.split("_")[0]]) for k, x in WEIGHTS.items()}
            vocab = dim(w["embedding"], "vocab")
            x = mtf.gather(w["embedding"], tokens, vocab)
            for i in range(LAYERS):

                def branch(x, i=i):
                    return mtf.matmul(mtf.tanh(mtf.matmul(x, w[f"in_{i}"])), w[f"out_{i}"], x.shape)

                x += layer(branch, x)
                x = meshipu.stage_boundary(x) if i in marks else x
            self.logits = mtf.einsum([x, w["embedding"]], [*tokens.shape.dims, vocab])
            self.losses = mtf.layers.softmax_cross_entropy_with_logits(self.logits, labels, vocab)
            count = mtf.reduce_sum(mtf.to_float(mtf.greater_equal(labels, 0)))
            self.loss = mtf.reduce_sum(self.losses) / count


def plain_logits(w):
    x = tf.gather(w["embedding"], TOKENS)
    for i in range(LAYERS):
        x += tf.tanh(x @ w[f"in_{i}"]) @ w[f"out_{i}"]
    return x @ tf.transpose(w["embedding"])


def plain_loss(w):
    real = LABELS >= 0
    picked = tf.gather(tf.nn.log_softmax(plain_logits(w)[real]), LABELS[real], batch_dims=1)
    return -tf.reduce_mean(picked)


def plain_sgd(loss_of, weights, rate, steps):
    """Each step's loss and the last weights, computed eagerly in float64."""
    weights, losses = {k: tf.constant(x, tf.float64) for k, x in weights.items()}, []
    for _ in range(steps):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            losses.append(loss_of(weights))
        gradients = tape.gradient(losses[-1], weights, unconnected_gradients="zero")
        weights = {k: x - rate * tf.convert_to_tensor(gradients[k]) for k, x in weights.items()}
    return np.array(losses), weights


def executed(session, fetches, feeds=None):
    """How often each op of the graph ran on each CPU device, by (number, name)."""
    metadata = tf.RunMetadata()
    session.run(fetches, feeds, tf.RunOptions(trace_level="SOFTWARE_TRACE"), metadata)
    return collections.Counter(
        (int(device.device.rpartition(":")[2]), node.node_name)
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        if " = " in node.timeline_label
    )


def pipelines_among(names):
    """The number of pipeline loops that some op names belong to."""
    return len(
        {found[0] for name in names if (found := re.search(r".*pipeline.*/LoopCond$", name))}
    )
