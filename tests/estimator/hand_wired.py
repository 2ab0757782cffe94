"""Model functions that do all their own wiring, as published Mesh TensorFlow programs do."""

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.estimator import toy


def model_fn(wiring="restore saver", *, tpu=False, save_to=None, lock=False, before_lowering=None):
    """`wiring` lists the training hooks. "bare" is a saver hook without the listener."""

    def wired(features, labels, mode, params, config):
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        logits = toy.forward(mesh, features, params)
        if labels is not None:
            loss = mtf.reduce_mean(toy.cross_entropy(logits, labels))
        if mode == "train":
            variables = graph.trainable_variables
            gradients = mtf.gradients([loss], [variable.outputs[0] for variable in variables])
            optimizer = mtf.optimize.SgdOptimizer(params.get("rate", toy.RATE))
            updates = [
                op for g, v in zip(gradients, variables) for op in optimizer.apply_grad(g, v)
            ]
        if before_lowering:
            before_lowering()
        impl = meshipu.MeshImpl(toy.MESH, toy.RULES, [""] * 4)
        lowering = meshipu.Lowering(graph, {mesh: impl})
        spec = tf.estimator.tpu.TPUEstimatorSpec if tpu else tf.estimator.EstimatorSpec
        folder = config.model_dir if lock else None
        restore = [meshipu.RestoreHook(lowering, folder) for _ in range(wiring.count("restore"))]
        if mode == "infer":
            predictions = {"logits": lowering.export_to_tf_tensor(logits)}
            return spec(mode, predictions=predictions, prediction_hooks=restore)
        tf_loss = lowering.export_to_tf_tensor(loss)
        if mode == "eval":
            return spec(mode, loss=tf_loss, evaluation_hooks=restore)

        tf.summary.scalar("loss", tf_loss)
        writes = [lowering.lowered_operation(update) for update in updates]
        train_op = tf.group([*writes, tf.assign_add(tf.train.get_global_step(), 1)])
        saver = tf.train.Saver(tf.global_variables(), sharded=True, save_relative_paths=True)
        tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        hooks = [
            restore.pop()
            if name == "restore"
            else tf.train.CheckpointSaverHook(
                save_to or config.model_dir,
                save_steps=2,
                saver=saver,
                listeners=[] if name == "bare" else [meshipu.SaverListener(lowering)],
            )
            for name in wiring.split()
        ]
        place = "training_hooks" if tpu else "training_chief_hooks"
        return spec(mode, loss=tf_loss, train_op=train_op, **{place: hooks})

    return wired
