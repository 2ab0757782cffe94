"""An Estimator program in the style of the first Mesh TensorFlow examples, on generated data."""

import json

import mesh_tensorflow as mtf
import numpy as np
import tensorflow as tf
from mesh_tensorflow import optimize, placement_mesh_impl

tf.flags.DEFINE_string("mesh_shape", "all:1", "")
tf.flags.DEFINE_string("layout", "", "")
tf.flags.DEFINE_string("model_dir", None, "")
tf.flags.DEFINE_integer("steps", 6, "The step to reach.")
FLAGS = tf.flags.FLAGS

BATCH, INPUTS = mtf.Dimension("batch", 6), mtf.Dimension("inputs", 4)
HIDDEN, CLASSES = mtf.Dimension("hidden", 7), mtf.Dimension("classes", 3)
Modes = tf.estimator.ModeKeys


def batches(first, count):
    points = np.random.default_rng(0).normal(size=(60, INPUTS.size)).astype(np.float32)
    data = {"points": points}, points[:, :3].argmax(1).astype(np.int32)
    return tf.data.Dataset.from_tensor_slices(data).batch(BATCH.size, True).skip(first).take(count)


def model_fn(features, labels, mode, params):
    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh")
    x = mtf.import_tf_tensor(mesh, features["points"], [BATCH, INPUTS])
    x = mtf.layers.dense(x, [HIDDEN], [INPUTS], activation=mtf.relu, name="inner")
    if mode == Modes.TRAIN:
        x = mtf.dropout(x, keep_prob=0.8)
    logits = mtf.layers.dense(x, [CLASSES], [HIDDEN], name="outer")
    if mode != Modes.PREDICT:
        wanted = mtf.one_hot(mtf.import_tf_tensor(mesh, labels, [BATCH]), CLASSES)
        loss = mtf.layers.softmax_cross_entropy_with_logits(logits, wanted, CLASSES)
        loss = mtf.reduce_mean(loss)

    shape = mtf.parse_mesh_shape(FLAGS.mesh_shape)
    devices = [""] * mtf.list_product(shape)
    impl = placement_mesh_impl.PlacementMeshImpl(shape, mtf.parse_layout(FLAGS.layout), devices)
    updates = []
    if mode == Modes.TRAIN:
        weights, adafactor = graph.trainable_variables, optimize.AdafactorOptimizer()
        for gradient, w in zip(mtf.gradients([loss], [w.outputs[0] for w in weights]), weights):
            updates += adafactor.apply_grad(gradient, w)
    lowering = mtf.Lowering(graph, {mesh: impl})
    restorer, scores = mtf.MtfRestoreHook(lowering), lowering.outfeed(logits)

    if mode == Modes.PREDICT:
        outputs = {"probabilities": tf.nn.softmax(scores)}
        signatures = {"classify": tf.estimator.export.PredictOutput(outputs)}
        return tf.estimator.EstimatorSpec(
            mode, outputs, prediction_hooks=[restorer], export_outputs=signatures
        )
    loss = lowering.outfeed(loss)
    tf.summary.scalar("loss", loss)
    tf.identity(loss, "cross_entropy")
    accuracy = tf.metrics.accuracy(labels, tf.argmax(scores, 1))
    if mode == Modes.EVAL:
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, eval_metric_ops={"accuracy": accuracy}, evaluation_hooks=[restorer]
        )
    tf.summary.scalar("accuracy", accuracy[1])
    increment = tf.assign_add(tf.train.get_global_step(), 1)
    step = tf.group([*map(lowering.lowered_operation, updates), increment])
    saver = tf.train.Saver(tf.global_variables(), sharded=True, save_relative_paths=True)
    tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
    saving = tf.train.CheckpointSaverHook(
        FLAGS.model_dir,
        save_steps=1000,
        saver=saver,
        listeners=[mtf.MtfCheckpointSaverListener(lowering)],
    )
    return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=step, training_chief_hooks=[restorer, saving]
    )


def main(_):
    config = tf.estimator.RunConfig(FLAGS.model_dir, tf_random_seed=1)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    start = estimator.get_variable_value("global_step") if estimator.latest_checkpoint() else 0
    logging = tf.train.LoggingTensorHook(["cross_entropy"], every_n_iter=100)
    estimator.train(lambda: batches(start, 8), [logging], max_steps=FLAGS.steps)
    report = {k: float(x) for k, x in estimator.evaluate(lambda: batches(8, 2)).items()}
    rows = [row["probabilities"].tolist() for row in estimator.predict(lambda: batches(8, 1))]

    def receive():
        fed = {"points": tf.placeholder(tf.float32, [BATCH.size, INPUTS.size])}
        return tf.estimator.export.ServingInputReceiver(fed, fed)

    export = estimator.export_saved_model(f"{FLAGS.model_dir}/export", receive).decode()
    print(json.dumps({"start": int(start), "eval": report, "predictions": rows, "export": export}))


if __name__ == "__main__":
    tf.app.run()
