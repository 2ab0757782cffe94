"""One contestant of `benchmarks.keras`: a multi-layer perceptron, trained by `fit`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import meshipu
from benchmarks.serving import serve
from meshipu.compat.process import prepare_process


class Contestant:
    """Each turn is one call of `fit`. A `plain` one only has the same kernels."""

    def __init__(
        self,
        widths: Sequence[int],
        batch: int,
        steps_per_run: int,
        replicas: int,
        threads: int,
        plain: bool = False,
    ) -> None:
        if plain:
            prepare_process()
        else:
            meshipu.activate()
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(threads)
        rng, self._replicas = np.random.default_rng(0), replicas
        features = rng.normal(size=(16, batch, widths[0])).astype(np.float32)
        labels = rng.integers(widths[-1], size=(16, batch), dtype=np.int32)
        self._data = tf.data.Dataset.from_tensor_slices((features, labels)).repeat()
        with contextlib.nullcontext() if plain else _on_ipus(replicas):
            hidden = [tf.keras.layers.Dense(width, "relu") for width in widths[1:-1]]
            layers = [tf.keras.Input([widths[0]]), *hidden, tf.keras.layers.Dense(widths[-1])]
            self._model = tf.keras.Sequential(layers)
            self._model.set_weights([rng.normal(0, 0.05, x.shape) for x in self._model.weights])
            self._model.compile(
                tf.keras.optimizers.legacy.SGD(0.01 / replicas),
                tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                metrics=["accuracy"],
                steps_per_execution=steps_per_run,
            )

    def step(self, count: int) -> dict[str, Any]:
        log = self._model.fit(self._data, steps_per_epoch=count * self._replicas, verbose=0)
        return {"loss": log.history["loss"][-1]}


def _on_ipus(count: int) -> Any:
    from meshipu import ipu

    config = ipu.config.IPUConfig()
    config.auto_select_ipus = count
    config.configure_ipu_system()
    return ipu.ipu_strategy.IPUStrategy().scope()


if __name__ == "__main__":
    serve(lambda: Contestant(**json.loads(sys.argv[1])))
