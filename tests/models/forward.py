import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf


def run_with_random_weights(build, layout):
    """Returns the value of `build(mesh)` on two devices, and the weights that gave it."""
    rng = np.random.default_rng(1)
    config = meshipu.session_config("all:2")
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        output = build(mesh)
        impl = meshipu.MeshImpl("all:2", layout, session_config=config)
        result = meshipu.Lowering(mesh.graph, {mesh: impl}).export_to_tf_tensor(output)
        variables = {variable.op.name: variable for variable in tf.trainable_variables()}
        weights = {name: rng.normal(0, 0.5, v.shape.as_list()) for name, v in variables.items()}
        session.run(tf.global_variables_initializer())
        session.run([v.assign(weights[name].astype(np.float32)) for name, v in variables.items()])
        return session.run(result), weights
