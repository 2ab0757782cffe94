"""Trains `gpt` through a whole life cycle, and prints what each process held, as JSON.

Under `meshipu launch` this is the controller, and the workers are its parent's other children.
"""

import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.cli import recipes
from meshipu.runtime.servers import workers


def status(pid: int, field: str) -> int:
    """One of the sizes that Linux reports for a process, in bytes."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024


class Watch(tf.train.SessionRunHook):
    """Asks each device how large its variables are, and times the steps."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def begin(self) -> None:
        variables = [x for x in tf.global_variables() if hasattr(x, "storage")]
        self.parameters = sum(x.shape.num_elements() for x in tf.trainable_variables())
        self.state = sum(x.shape.num_elements() * x.dtype.size for x in variables)
        self._sizes: dict[str, list[Any]] = {}
        for variable in variables:
            for copies in variable.storage.copies.values():
                for device, handle in copies.items():
                    with tf.device(device):
                        entries = tf.reduce_prod(tf.raw_ops.VariableShape(input=handle))
                    self._sizes.setdefault(device, []).append(entries * variable.dtype.size)

    def after_create_session(self, session: Any, coord: Any) -> None:
        self.held = [sum(map(int, own)) for own in session.run(list(self._sizes.values()))]

    def before_run(self, run_context: Any) -> Any:
        self._start = time.perf_counter()
        return tf.train.SessionRunArgs(self.loss)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.losses.append(float(run_values.results))


def measure(params: dict, batch_size: int, steps: list[int], options: dict) -> dict:
    """Each entry of `steps` is a run that starts or restores, trains, saves and verifies."""
    parent, count = os.getppid(), len(workers())
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split() if count else []
    pids = [*(pid for pid in map(int, children) if pid != os.getpid()), os.getpid()]
    shape = sum(steps) * batch_size, params["length"] + 1
    tokens = np.random.default_rng(0).integers(256, size=shape, dtype=np.int32)

    def batches() -> Any:
        examples = tf.data.Dataset.from_tensor_slices((tokens[:, :-1], tokens[:, 1:]))
        return examples.batch(batch_size, drop_remainder=True)

    layout = (f"replica:{count}", "batch:replica") if count else (None, None)
    named, watch = meshipu.model_fn(recipes.load("gpt"), *layout, **options), Watch()

    def model_fn(features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        spec = named(features, labels, mode, params, config)
        watch.loss = spec.loss
        return spec

    idle = [status(pid, "VmRSS") for pid in pids]
    with tempfile.TemporaryDirectory() as folder:
        config = meshipu.run_config(layout[0])
        estimator = meshipu.SafeEstimator(model_fn, folder, config, params, seed=0, steps_per_run=1)
        for own in steps:
            estimator.train(batches, hooks=[watch], steps=own)
    return {
        "parameters": watch.parameters,
        "state": watch.state,
        "held": watch.held,
        "idle": idle,
        "peak": [status(pid, "VmHWM") for pid in pids],
        "losses": watch.losses,
        "seconds": statistics.median_low(watch.seconds[1:]),
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))), flush=True)
