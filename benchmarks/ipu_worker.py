"""One contestant of `benchmarks.ipu`: a multi-layer perceptron, trained by gradient descent."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import meshipu

meshipu.activate()

import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402

from benchmarks.serving import serve  # noqa: E402
from meshipu import ipu  # noqa: E402


class Contestant:
    """Takes `steps_per_run` steps in each run. With 0 it is plain TensorFlow, one step a run."""

    def __init__(
        self, widths: Sequence[int], batch: int, steps_per_run: int, replicas: int, threads: int
    ) -> None:
        self._widths, self._steps_per_run = widths, max(1, steps_per_run)
        rng = np.random.default_rng(0)
        features = rng.normal(size=(16, batch, widths[0])).astype(np.float32)
        labels = rng.integers(widths[-1], size=(16, batch), dtype=np.int32)
        dataset = tf.data.Dataset.from_tensor_slices((features, labels)).cache().repeat()
        optimizer = tf.train.GradientDescentOptimizer(0.01)
        if steps_per_run:
            config = ipu.config.IPUConfig()
            config.auto_select_ipus = replicas
            config.configure_ipu_system()
            optimizer = ipu.optimizers.CrossReplicaOptimizer(optimizer)
            source = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)
            with ipu.scopes.ipu_scope("/device:IPU:0"):
                self._fetches = ipu.ipu_compiler.compile(
                    lambda: ipu.loops.repeat(
                        steps_per_run, lambda _, x, y: self._step(x, y, optimizer), 0.0, source
                    )
                )
        else:
            source = tf.data.make_initializable_iterator(dataset)
            x, y = source.get_next()
            self._fetches = self._step(x, y, optimizer)
        self._session = tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=threads))
        self._session.run([tf.global_variables_initializer(), source.initializer])

    def _step(self, x: Any, labels: Any, optimizer: Any) -> tuple[Any, Any]:
        for number, width in enumerate(self._widths[1:]):
            x = tf.nn.relu(x) if number else x
            start = np.random.default_rng(number).normal(0, 0.05, (x.shape[1], width))
            x @= tf.get_variable(f"kernel_{number}", initializer=start.astype(np.float32))
            x = tf.nn.bias_add(x, tf.get_variable(f"bias_{number}", initializer=tf.zeros([width])))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x)
        loss = tf.reduce_mean(losses)
        return loss, optimizer.minimize(loss)

    def step(self, count: int) -> dict[str, Any]:
        runs = count // self._steps_per_run
        losses = [self._session.run(self._fetches)[0] for _ in range(runs)]
        return {"loss": float(losses[-1])}


if __name__ == "__main__":
    tf.disable_eager_execution()
    serve(lambda: Contestant(**json.loads(sys.argv[1])))
