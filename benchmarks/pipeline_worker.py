"""One two-stage pipeline in a process of its own."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from meshipu.compat.process import prepare_process

prepare_process()

import tensorflow.compat.v1 as tf  # noqa: E402

import meshipu  # noqa: E402
from benchmarks.serving import serve  # noqa: E402
from meshipu.backends.tensorflow.labels import labelling  # noqa: E402
from meshipu.estimator.model import TRAIN, build_model  # noqa: E402
from meshipu.models import gpt  # noqa: E402
from meshipu.report import trace  # noqa: E402

# Two layers a stage. With bytes for tokens, the embedding and the logits add little to either.
GPT = {"layers": 4, "width": 256, "heads": 8, "d_ff": 1024, "length": 128}
MICRO_BATCH_SIZE = 4
_MESH = "stage:2"
_COLUMNS = 90


class Pipeline:
    """Training steps of `gpt`, with dropout and Adam. `threads` is for each kernel; 0 means all."""

    def __init__(self, micro_batches: int, threads: int = 0, **options: Any) -> None:
        shape = (micro_batches * MICRO_BATCH_SIZE, GPT["length"] + 1)
        text = np.random.default_rng(0).integers(256, size=shape, dtype=np.int32)
        tokens = tf.placeholder(tf.int32, shape)
        tf.train.get_or_create_global_step()
        built = build_model(gpt.model, tokens[:, :-1], tokens[:, 1:], TRAIN, GPT)
        config = meshipu.session_config(_MESH)
        config.intra_op_parallelism_threads = threads
        meshes = {built.mesh: meshipu.MeshImpl(_MESH, "", session_config=config)}
        with labelling() as self._labels:
            lowering = meshipu.Lowering(
                built.graph, meshes, seed=0, micro_batches=micro_batches, **options
            )
            self._run = lowering.train_step(built.updates, [built.loss]), {tokens: text}
        self._session = tf.Session(config=config)
        self._session.run(tf.global_variables_initializer())

    def step(self, count: int) -> dict[str, Any]:
        losses = [self._session.run(*self._run)[1][0] for _ in range(count)]
        return {"loss": float(losses[-1])}

    def memory(self, count: int) -> dict[str, Any]:
        """The most that TensorFlow's allocator hands out during steps, beyond the variables."""
        self.step(1)
        resting = tf.config.experimental.get_memory_info("CPU:0")["current"]
        tf.config.experimental.reset_memory_stats("CPU:0")
        self.step(count)
        return {"mb": (tf.config.experimental.get_memory_info("CPU:0")["peak"] - resting) / 1e6}

    def trace(self, path: str | None) -> dict[str, Any]:
        """Traces a step, and finds when each stage was inside a forward or a backward pass."""
        metadata = tf.RunMetadata()
        self._session.run(*self._run, options=trace.run_options(), run_metadata=metadata)
        events = trace.events(metadata, self._labels)
        if path:
            Path(path).write_text(trace.to_json(events))
        start = min(event.start for event in events)
        length = max(event.end for event in events) - start
        rows = np.full((2, length), ".")
        for event in events:
            if event.category == "pass":
                # The last stage goes forward and back in one task.
                stage = event.details["stage"]
                rows[stage, event.start - start : event.end - start] = (
                    "X" if stage else event.name[0]
                )
        samples = rows[:, np.linspace(0, length - 1, _COLUMNS).astype(int)]
        return {
            "overlap": float((rows != ".").all(axis=0).mean()),
            "picture": "\n".join(f"stage {i}  {''.join(row)}" for i, row in enumerate(samples)),
        }


if __name__ == "__main__":
    tf.disable_eager_execution()
    serve(lambda: Pipeline(**json.loads(sys.argv[1])))
