"""A small classifier on a mesh, and the same one in plain TensorFlow."""

import contextlib
from types import SimpleNamespace

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf

BATCH, PIXELS, HIDDEN, CLASSES = (
    mtf.Dimension(*pair) for pair in [("batch", 12), ("pixels", 7), ("hidden", 18), ("classes", 5)]
)
RATE = 0.5
_rng = np.random.default_rng(0)
IMAGES = _rng.normal(size=(6, 12, 7)).astype(np.float32)
LABELS = _rng.integers(5, size=(6, 12), dtype=np.int32)
WEIGHTS = [_rng.normal(size=shape).astype(np.float32) for shape in [(7, 18), (18, 5)]]


def rate(step):
    return RATE / (1 + tf.cast(step, tf.float32))


def reference(steps):
    """The losses and final weights of gradient descent, in eager TensorFlow."""
    weights, losses = [tf.constant(w) for w in WEIGHTS], []
    for step in range(steps):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits = tf.tanh(IMAGES[step] @ weights[0]) @ weights[1]
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels=LABELS[step], logits=logits
            )
            loss = tf.reduce_mean(each)
        weights = [w - rate(step) * g for w, g in zip(weights, tape.gradient(loss, weights))]
        losses.append(loss.numpy())
    return losses, [w.numpy() for w in weights]


@contextlib.contextmanager
def network(mesh_shape="", layout="", dataset=False, folded=False, **options):
    with tf.Graph().as_default():
        net = SimpleNamespace(step=tf.train.get_or_create_global_step())
        if dataset:
            batches = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
            net.images, net.labels = tf.data.make_one_shot_iterator(batches).get_next()
        else:
            net.images, net.labels = (
                tf.placeholder(tf.float32, [12, 7]),
                tf.placeholder(tf.int32, [12]),
            )
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        first, second = (
            mtf.get_variable(mesh, name, shape, initializer=tf.constant_initializer(value))
            for name, shape, value in zip("uv", [[PIXELS, HIDDEN], [HIDDEN, CLASSES]], WEIGHTS)
        )
        x = mtf.import_tf_tensor(mesh, net.images, [BATCH, PIXELS])
        net.hidden = mtf.tanh(mtf.einsum([x, first], [BATCH, HIDDEN]))
        net.logits = mtf.einsum([net.hidden, second], [BATCH, CLASSES])
        labels = mtf.import_tf_tensor(mesh, net.labels, [BATCH])
        each = mtf.layers.softmax_cross_entropy_with_logits(net.logits, labels, CLASSES)
        net.loss = mtf.reduce_mean(each)
        gradients = mtf.gradients([net.loss], [first, second])
        optimizer = mtf.optimize.SgdOptimizer(rate(net.step))
        net.updates = optimizer.apply_grads(gradients, mesh.graph.trainable_variables)
        net.config = tf.ConfigProto() if folded else meshipu.session_config(mesh_shape)
        impl = meshipu.MeshImpl(mesh_shape, layout, session_config=net.config, **options)
        net.lowering = meshipu.Lowering(mesh.graph, {mesh: impl})
        net.weights = tf.trainable_variables()
        net.feed = lambda step: {net.images: IMAGES[step], net.labels: LABELS[step]}
        yield net


@contextlib.contextmanager
def session(config):
    with tf.Session(config=config) as opened:
        opened.run(tf.global_variables_initializer())
        yield opened


def traced(opened, fetches, feed=None):
    """Runs, and returns the device and statistics of each op that ran, inside functions too."""
    metadata = tf.RunMetadata()
    opened.run(fetches, feed, tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), metadata)
    return [
        (
            device.device.rpartition("device:")[2],
            node.timeline_label.split(" = ")[-1].split("(")[0],
            node,
        )
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
    ]
