"""The `gpt` step of worker.py with a batch of 8 for each replica. Its options come as JSON."""

import json
import sys
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from benchmarks.worker import gpt_loss, serve
from meshipu import mtf


class Replicas:
    """Every replica is fed the same examples, so the loss is that of one."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._feeds: dict[Any, np.ndarray] = {}
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        loss = gpt_loss(mesh, self._feed)
        variables = graph.trainable_variables
        gradients = mtf.gradients([loss], [variable.value for variable in variables])
        updates = mtf.optimize.AdamWeightDecayOptimizer(1e-4).apply_grads(gradients, variables)
        mesh_shape = f"replica:{replicas}"
        config = meshipu.session_config(mesh_shape)
        impl = meshipu.MeshImpl(mesh_shape, "batch:replica", session_config=config)
        self._fetches = meshipu.Lowering(graph, {mesh: impl}, seed=0).train_step(updates, [loss])
        self._session = tf.Session(config=config)
        self._session.run(tf.global_variables_initializer())

    def _feed(self, mesh: Any, array: np.ndarray, *names: str) -> Any:
        array = np.concatenate([array] * self._replicas)
        placeholder = tf.placeholder(array.dtype, array.shape)
        self._feeds[placeholder] = array
        return mtf.import_tf_tensor(mesh, placeholder, list(zip(names, array.shape)))

    def step(self, count: int) -> dict[str, Any]:
        losses = [self._session.run(self._fetches, self._feeds)[1] for _ in range(count)]
        return {"loss": float(losses[-1][0])}


if __name__ == "__main__":
    serve(lambda: Replicas(**json.loads(sys.argv[1])))
