"""A TPUEstimator program in the style of Mesh TensorFlow's TPU examples, on generated data."""

import json

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from mesh_tensorflow.simd_mesh_impl import SimdMeshImpl
from tensorflow.python.tpu import tpu_config, tpu_estimator

flags.DEFINE_string("mesh_shape", "all:1", "")
flags.DEFINE_string("layout", "", "")
flags.DEFINE_string("model_dir", None, "")
flags.DEFINE_integer("steps", 6, "The step to reach.")
FLAGS = flags.FLAGS

INPUTS, HIDDEN = mtf.Dimension("inputs", 4), mtf.Dimension("hidden", 7)
Modes = tf.estimator.ModeKeys


def batches(first, count):
    def input_fn(params):
        points = np.random.default_rng(0).normal(size=(90, INPUTS.size)).astype(np.float32)
        dataset = tf.data.Dataset.from_tensor_slices(points).batch(params["batch_size"], True)
        return dataset.skip(first).take(count)

    return input_fn


def model_fn(features, labels, mode, params):
    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh")
    shape, rules = mtf.convert_to_shape(FLAGS.mesh_shape), mtf.convert_to_layout_rules(FLAGS.layout)
    impl = SimdMeshImpl(shape, rules, [""] * shape.size, params["context"].device_assignment)
    with mtf.utils.outside_all_rewrites():
        batch = mtf.Dimension("batch", params["batch_size"])
        x = mtf.import_tf_tensor(mesh, features, [batch, INPUTS])
        code = mtf.layers.dense(x, [HIDDEN], [INPUTS], activation=mtf.tanh, name="inner")
        y = mtf.layers.dense(code, [INPUTS], [HIDDEN], name="outer")
        loss = mtf.reduce_mean(mtf.square(y - x))
    updates = []
    if mode == Modes.TRAIN:
        weights, adafactor = graph.trainable_variables, mtf.optimize.AdafactorOptimizer()
        for gradient, w in zip(mtf.gradients([loss], [w.outputs[0] for w in weights]), weights):
            updates += adafactor.apply_grad(gradient, w)
    else:
        y = mtf.anonymize(y)
    lowering = mtf.Lowering(graph, {mesh: impl})
    loss = lowering.export_to_tf_tensor(loss)
    if mode == Modes.TRAIN:
        increment = tf.assign_add(tf.train.get_global_step(), 1)
        step = tf.group([*map(lowering.lowered_operation, updates), increment])
    else:
        y = lowering.export_to_tf_tensor(y)

    with mtf.utils.outside_all_rewrites():
        hooks = [mtf.MtfRestoreHook(lowering)]
        if mode == Modes.PREDICT:
            return tpu_estimator.TPUEstimatorSpec(mode, {"y": y}, prediction_hooks=hooks)
        if mode == Modes.EVAL:
            metrics = (lambda y: {"mean": tf.metrics.mean(y)}, [y])
            return tpu_estimator.TPUEstimatorSpec(
                mode, loss=loss, eval_metrics=metrics, evaluation_hooks=hooks
            )
        saver = tf.train.Saver(tf.global_variables(), sharded=True, save_relative_paths=True)
        tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        listeners = [mtf.MtfCheckpointSaverListener(lowering)]
        hooks.append(
            tf.train.CheckpointSaverHook(FLAGS.model_dir, None, 1000, saver, listeners=listeners)
        )
        return tpu_estimator.TPUEstimatorSpec(mode, loss=loss, train_op=step, training_hooks=hooks)


def main(_):
    cores = tpu_config.TPUConfig(
        iterations_per_loop=4,
        num_shards=mtf.convert_to_shape(FLAGS.mesh_shape).size,
        num_cores_per_replica=1,
        per_host_input_for_training=tpu_config.InputPipelineConfig.BROADCAST,
    )
    config = tpu_config.RunConfig(cores, model_dir=FLAGS.model_dir, tf_random_seed=1)
    estimator = tpu_estimator.TPUEstimator(
        model_fn, config=config, train_batch_size=6, eval_batch_size=5, predict_batch_size=3
    )
    start = estimator.get_variable_value("global_step") if estimator.latest_checkpoint() else 0
    estimator.train(batches(start, 8), max_steps=FLAGS.steps)
    report = {k: float(x) for k, x in estimator.evaluate(batches(10, 2), steps=2).items()}
    rows = [row["y"].tolist() for row in estimator.predict(batches(20, 2))]
    print(json.dumps({"start": int(start), "eval": report, "predictions": rows}))


if __name__ == "__main__":
    app.run(main)
