"""The reference GPT step with a batch of 8 for each replica. Its options come as JSON."""

import json
import sys
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from benchmarks.contestants.mesh import Step
from benchmarks.serving import serve
from benchmarks.workloads import REFERENCE


class Replicas:
    """Every replica is fed the same examples, so the loss is that of one."""

    def __init__(self, replicas: int) -> None:
        tf.disable_eager_execution()
        batch = tuple(np.concatenate([array] * replicas) for array in REFERENCE.batches()[0])
        step = Step(REFERENCE, batch)
        self._feeds = dict(zip(step.placeholders, batch))
        mesh_shape = f"replica:{replicas}"
        config = meshipu.session_config(mesh_shape)
        impl = meshipu.MeshImpl(mesh_shape, "batch:replica", session_config=config)
        lowering = meshipu.Lowering(step.graph, {step.mesh: impl}, seed=0)
        self._fetches = lowering.train_step(step.updates, [step.result])
        self._session = tf.Session(config=config)
        self._session.run(tf.global_variables_initializer())

    def step(self, count: int) -> dict[str, Any]:
        losses = [self._session.run(self._fetches, self._feeds)[1] for _ in range(count)]
        return {"loss": float(losses[-1][0])}


if __name__ == "__main__":
    serve(lambda: Replicas(**json.loads(sys.argv[1])))
