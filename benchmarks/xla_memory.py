"""Compares the peak memory that `explain` predicts for the xla back end with XLA's own analysis.

    python -m benchmarks.xla_memory [--params=layers=4,length=128] [LAYOUT ...]

It trains `gpt` for a step on CPU devices. During each compiled function, a device holds its
arguments, temporaries and outputs, less their aliases, and any other arrays that lie there: in a
pipeline, the stage's other variables and the micro-batches that wait.
"""

import argparse
import collections
import dataclasses
import gc
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

from meshipu.compat.process import prepare_process
from meshipu.report import text
from meshipu.report.explanation import Choice

BATCH = 16
SIZES = {"layers": 3, "width": 96, "heads": 6, "d_ff": 384, "length": 192, "vocab": 320}
_TENSOR = "heads:m,d_ff:m,vocab:m"
# Each has the parameters that it changes.
LAYOUTS: dict[str, tuple[Choice, dict[str, Any]]] = {
    "data": (Choice("r:2", "batch:r"), {}),
    "tensor": (Choice("m:2", _TENSOR), {}),
    "sequence": (Choice("m:2", f"length:m,{_TENSOR}"), {}),
    "optimizer": (Choice("r:4", "batch:r", shard_state="optimizer"), {}),
    "weights": (Choice("r:4", "batch:r", shard_state="weights"), {}),
    "hybrid": (Choice("r:2,s:2", "batch:r+s", shard_state="weights:s"), {}),
    "recompute": (Choice("r:2", "batch:r", recompute=True), {}),
    "micro_batches": (Choice("r:2", "batch:r", micro_batches=4), {}),
    "bfloat16": (Choice("r:2", "batch:r"), {"precision": "bfloat16"}),
    "stages": (Choice("stage:2", micro_batches=4), {}),
}


def compare(choice: Choice, params: Mapping[str, Any]) -> tuple[int, int]:
    """The predicted peak of the fullest device, and XLA's."""
    import jax
    import numpy as np
    import tensorflow.compat.v1 as tf

    import meshipu
    from meshipu.backends.xla import arrays
    from meshipu.backends.xla.functions import Function
    from meshipu.models import gpt

    def lying_on(device: Any, held: Sequence[Any]) -> dict[int, int]:
        shards = (x for y in held if isinstance(y, jax.Array) for x in y.addressable_shards)
        return {x.data.unsafe_buffer_pointer(): x.data.nbytes for x in shards if x.device == device}

    def watched(function: Function, arguments: Sequence[Any]) -> Any:
        function.compile()
        x, device = function.executable.memory_analysis(), arrays.devices_of(function.site)[0]
        own = x.argument_size_in_bytes + x.temp_size_in_bytes + x.output_size_in_bytes
        given = lying_on(device, arguments) | lying_on(device, earlier)
        others = sum(n for at, n in lying_on(device, jax.live_arrays()).items() if at not in given)
        peaks[device] = max(peaks[device], own - x.alias_size_in_bytes + others)
        return jax.block_until_ready(call(function, arguments))

    gc.collect()
    earlier, call, peaks = jax.live_arrays(), Function.__call__, collections.Counter[Any]()
    job: dict[str, Any] = dataclasses.asdict(choice)
    job |= {"params": {"dropout": 0.0, **params}, "backend": "xla"}
    tokens = np.zeros([BATCH, params["length"]], np.int32)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Function, "__call__", watched):
        estimator = meshipu.Estimator(gpt.model, model_dir=folder, **job)
        estimator.train(lambda: tf.data.Dataset.from_tensors((tokens, tokens)), steps=1)
    return meshipu.explain(gpt.model, (tokens, tokens), **job).memory, max(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("layouts", nargs="*", help=f"Of: {', '.join(LAYOUTS)}. Default: all.")
    parser.add_argument("--params", default="", help="Other sizes, as layers=4,length=128.")
    arguments = parser.parse_args()
    pairs = [pair.partition("=")[::2] for pair in arguments.params.split(",") if pair]
    if unknown := set(arguments.layouts) - LAYOUTS.keys():
        parser.error(f"There is no layout {min(unknown)}.")
    if not all(name in SIZES and size.isdigit() for name, size in pairs):
        parser.error(f"--params takes whole numbers for: {', '.join(SIZES)}.")
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    prepare_process()
    print("| Layout | Predicted | XLA | Ratio |\n| --- | --- | --- | --- |")
    for name in arguments.layouts or LAYOUTS:
        choice, own = LAYOUTS[name]
        predicted, found = compare(choice, SIZES | {x: int(n) for x, n in pairs} | own)
        cells = name, text.size(predicted), text.size(found), f"{predicted / found:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
