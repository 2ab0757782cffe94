"""One model for two libraries. Run as a script, it uses stock Mesh TensorFlow alone.

    python stock_program.py FOLDER STEPS [FOLDER STEPS ...]

For each folder it prints the loss found there, and the loss after training STEPS more steps.
"""

import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf

_rng = np.random.default_rng(1)
X = _rng.normal(size=(12, 4)).astype(np.float32)
Y = _rng.normal(size=(12, 10)).astype(np.float32)


def input_fn():
    return tf.data.Dataset.from_tensors((X, Y)).repeat()


def loss_and_optimizer(mesh, features, labels):
    batch, inputs = mtf.Dimension("batch", 12), mtf.Dimension("inputs", 4)
    hidden, outputs = mtf.Dimension("hidden", 6), mtf.Dimension("outputs", 10)
    x = mtf.import_tf_tensor(mesh, features, [batch, inputs])
    x = mtf.layers.dense(x, hidden, reduced_dims=[inputs], activation=mtf.tanh, name="first")
    x = mtf.layers.dense(x, outputs, reduced_dims=[hidden], name="second")
    loss = mtf.reduce_mean(mtf.square(x - mtf.import_tf_tensor(mesh, labels, [batch, outputs])))
    # Three kinds of slot: momentum, and factored and whole second moments.
    optimizer = mtf.optimize.AdafactorOptimizer(
        learning_rate=0.05, decay_rate=0.9, beta1=0.5, min_dim_size_to_factor=6
    )
    return loss, optimizer


def stock_model_fn(features, labels, mode, config):
    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh")
    loss, optimizer = loss_and_optimizer(mesh, features, labels)
    variables = graph.trainable_variables
    gradients = mtf.gradients([loss], [variable.value for variable in variables])
    # Stock may update one variable while another's gradient has yet to read it.
    updates = optimizer.apply_grads([mtf.depend(x, gradients) for x in gradients], variables)
    impl = mtf.placement_mesh_impl.PlacementMeshImpl("all:2", "hidden:all", ["", ""])
    lowering = mtf.Lowering(graph, {mesh: impl}, autostack=False)
    tf_loss, restore = lowering.export_to_tf_tensor(loss), mtf.MtfRestoreHook(lowering)
    if mode == "eval":
        return tf.estimator.EstimatorSpec(mode, loss=tf_loss, evaluation_hooks=[restore])
    with tf.control_dependencies([lowering.lowered_operation(op) for op in updates]):
        train_op = tf.assign_add(tf.train.get_global_step(), 1)
    saver = tf.train.Saver(sharded=True, save_relative_paths=True)
    tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
    listener = mtf.MtfCheckpointSaverListener(lowering)
    save = tf.train.CheckpointSaverHook(config.model_dir, None, 100, saver, listeners=[listener])
    return tf.estimator.EstimatorSpec(
        mode, loss=tf_loss, train_op=train_op, training_chief_hooks=[restore, save]
    )


def main(arguments):
    losses = []
    for folder, steps in zip(arguments[::2], arguments[1::2]):
        config = tf.estimator.RunConfig(tf_random_seed=0)
        estimator = tf.estimator.Estimator(stock_model_fn, folder, config)
        before = estimator.evaluate(input_fn, steps=1)["loss"]
        after = estimator.train(input_fn, steps=int(steps)).evaluate(input_fn, steps=1)["loss"]
        losses.append([float(before), float(after)])
    assert "meshipu.named" not in sys.modules
    print(json.dumps(losses))


if __name__ == "__main__":
    main(sys.argv[1:])
