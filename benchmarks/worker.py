"""One contestant in a process of its own. It answers commands on standard input with JSON lines.

Both engines get the same model code. Stock has its imports mended and nothing else.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.compat.mesh_tensorflow import mtf

REFERENCE_GPT = {"layers": 4, "width": 256, "heads": 8, "d_ff": 1024, "vocab": 8192, "dropout": 0.0}


def gpt_loss(mesh: Any, feed: Callable[..., Any]) -> Any:
    """Batch 8, length 128, tied embedding: 33.8 GFLOP a step."""
    from meshipu.models import gpt

    rng = np.random.default_rng(0)
    tokens, targets = (
        feed(mesh, rng.integers(8192, size=(8, 128), dtype=np.int32), "batch", "length")
        for _ in range(2)
    )
    return _cross_entropy(gpt.decoder(tokens, {**gpt.PARAMS, **REFERENCE_GPT}, True), targets)


def mnist_loss(mesh: Any, feed: Callable[..., Any]) -> Any:
    """The `mnist` model at batch 128, without dropout so that the engines' losses can agree."""
    from meshipu.models import mnist

    rng = np.random.default_rng(0)
    pixels = rng.random((128, 28, 28, 1), np.float32)
    images = feed(mesh, pixels, "batch", "rows", "columns", "channels")
    labels = feed(mesh, rng.integers(10, size=128, dtype=np.int32), "batch")
    return _cross_entropy(mnist.network(images, {**mnist.PARAMS, "dropout": 0.0}, True), labels)


def _cross_entropy(logits: Any, labels: Any) -> Any:
    losses = mtf.layers.softmax_cross_entropy_with_logits(logits, labels, logits.shape[-1])
    return mtf.reduce_mean(losses)


WORKLOADS = {"gpt": gpt_loss, "mnist": mnist_loss}


class Contestant:
    """A training step, built through the interface that both engines share."""

    def __init__(
        self, engine: str, workload: str, mesh_shape: str, layout: str, transport: Any
    ) -> None:
        self._feeds: dict[Any, np.ndarray] = {}
        devices = [f"cpu:{i}" for i in range(mtf.convert_to_shape(mesh_shape).size)]
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        loss = WORKLOADS[workload](mesh, self._feed)
        variables = graph.trainable_variables
        gradients = mtf.gradients([loss], [variable.value for variable in variables])
        updates = mtf.optimize.AdamWeightDecayOptimizer(1e-4).apply_grads(gradients, variables)
        self._masters = [variable.get_master() for variable in variables]
        if engine == "stock":
            impl = mtf.placement_mesh_impl.PlacementMeshImpl(mesh_shape, layout, devices)
            self._config = tf.ConfigProto(device_count={"CPU": len(devices)})
        else:
            self._config = meshipu.session_config(mesh_shape)
            impl = meshipu.MeshImpl(mesh_shape, layout, devices, transport=transport)
        lowering = mtf.Lowering(graph, {mesh: impl})
        update = tf.group([lowering.lowered_operation(op) for op in updates])
        self._fetches = [lowering.export_to_tf_tensor(loss), update]
        self._initialize = tf.global_variables_initializer()
        self._distribute = lowering.copy_masters_to_slices()

    def _feed(self, mesh: Any, array: np.ndarray, *names: str) -> Any:
        placeholder = tf.placeholder(array.dtype, array.shape)
        self._feeds[placeholder] = array
        return mtf.import_tf_tensor(mesh, placeholder, list(zip(names, array.shape)))

    def start(self, same_weights: bool) -> dict[str, Any]:
        """Opens a session and takes the first step."""
        self._session = tf.Session(config=self._config)
        self._session.run(self._initialize)
        rng = np.random.default_rng(0)
        for master in self._masters if same_weights else ():
            master.load(rng.normal(0, 0.05, master.shape.as_list()), self._session)
        self._session.run(self._distribute)
        return self.step(1)

    def step(self, count: int) -> dict[str, Any]:
        losses = [self._session.run(self._fetches, self._feeds)[0] for _ in range(count)]
        return {"loss": float(losses[-1])}


def _answer(work: Callable[[], dict[str, Any]]) -> None:
    began = time.perf_counter()
    result = work()
    result["seconds"] = time.perf_counter() - began
    result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(result), flush=True)


def main() -> None:
    engine = sys.argv[1]
    if engine == "stock":
        # The models import `mtf` from meshipu, which would otherwise correct it.
        vars(meshipu)["mtf"] = mtf
    else:
        _ = meshipu.Lowering
    serve(lambda: Contestant(*sys.argv[1:]))


def serve(make: Callable[[], Any]) -> None:
    """Builds a contestant, then calls the method that each command names."""
    tf.disable_eager_execution()
    built = []

    def build() -> dict[str, Any]:
        built.append(make())
        return {"nodes": len(tf.get_default_graph().get_operations())}

    _answer(build)
    for line in sys.stdin:
        command, argument = json.loads(line)
        _answer(lambda: getattr(built[0], command)(argument))  # noqa: B023


if __name__ == "__main__":
    main()
