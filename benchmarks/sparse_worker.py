"""One contestant of `benchmarks.sparse`: a 4096x4096 layer at batch 64, trained with momentum."""

import json
import math
import sys
from typing import Any

from meshipu.compat.process import prepare_process

prepare_process()

import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402

from benchmarks.serving import serve  # noqa: E402
from meshipu.ipu.sparse.layers import SparseFcLayer  # noqa: E402

SIZE, BATCH = 4096, 64


class Contestant:
    """At density 1 it is plain TensorFlow. A step includes the gradient of the input."""

    def __init__(self, block: int, density: float) -> None:
        rng = np.random.default_rng(0)
        arrays = rng.standard_normal((2, BATCH, SIZE), np.float32)
        # Variables, so that nothing about the inputs can be worked out ahead of time.
        x, targets = (tf.Variable(a, trainable=False, use_resource=True) for a in arrays)
        if density == 1:
            weight = tf.get_variable("weight", [SIZE, SIZE], use_resource=True)
            y = tf.matmul(x, weight)
        else:
            layer = SparseFcLayer.from_random_generator(
                SIZE, x.shape, density, block, lambda size: rng.normal(0, 0.02, size), rng, {}, "fc"
            )
            y = layer(x, tf.placeholder_with_default(False, []))
        self._loss = tf.reduce_mean(tf.square(y - targets))
        optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
        (self._dx, _), *pairs = optimizer.compute_gradients(
            self._loss, [x, *tf.trainable_variables()]
        )
        # The input's gradient comes first, or the update would have to copy the weights.
        with tf.control_dependencies([self._dx]):
            self._update = optimizer.apply_gradients(pairs)
        self._session = tf.Session()
        self._session.run(tf.global_variables_initializer())
        matrix = self._session.run(weight) if density == 1 else layer.extract_dense()
        loss, expected = self.step(1)["loss"], np.mean(np.square(arrays[0] @ matrix - arrays[1]))
        if not math.isclose(loss, expected, rel_tol=1e-4):
            sys.exit(f"The first step's loss is {loss}, and NumPy's is {expected}.")

    def step(self, count: int) -> dict[str, Any]:
        losses = [self._session.run([self._loss, self._dx, self._update])[0] for _ in range(count)]
        return {"loss": float(losses[-1])}


if __name__ == "__main__":
    tf.disable_eager_execution()
    serve(lambda: Contestant(**json.loads(sys.argv[1])))
