"""Prints the speed table of docs/sparse.md. Run it on an otherwise idle machine.

A step is the forward product, both gradients and a momentum update of one 4096x4096 layer at
batch 64. The dense layer is plain TensorFlow with oneDNN. The layers take turns, a few steps at a
time, and each ratio is the median over the rounds, so that a noisy clock affects both alike.
"""

import argparse
import contextlib
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.run import print_table

SIZE, BATCH, STEPS_PER_TURN = 4096, 64, 3
DENSITIES = {16: (0.01, 0.05, 0.2, 0.4, 0.7), 1: (0.01, 0.05, 0.1, 0.2)}

Step = Callable[[], float]


@contextlib.contextmanager
def training(multiply: Callable[[Any], Any]) -> Iterator[Step]:
    """Gives a function that takes a step and returns its loss."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        # Variables, so that nothing about the inputs can be worked out ahead of time.
        x, targets = (
            tf.Variable(part, trainable=False, use_resource=True)
            for part in np.random.default_rng(1).standard_normal((2, BATCH, SIZE), np.float32)
        )
        loss = tf.reduce_mean(tf.square(multiply(x) - targets))
        (dx, _), *pairs = (optimizer := tf.train.MomentumOptimizer(0.1, 0.9)).compute_gradients(
            loss, [x, *tf.trainable_variables()]
        )
        # The input's gradient comes first, or the update would have to copy the weights.
        with tf.control_dependencies([dx]):
            update = optimizer.apply_gradients(pairs)
        initializer = tf.global_variables_initializer()
    with tf.Session(graph=graph) as session:
        session.run(initializer)
        yield lambda: float(session.run([loss, dx, update])[0])


def milliseconds(step: Step) -> float:
    start = time.perf_counter()
    for _ in range(STEPS_PER_TURN):
        step()
    return (time.perf_counter() - start) / STEPS_PER_TURN * 1000


def compare(block: int, density: float, rounds: int) -> tuple[float, float, float]:
    """The dense and the sparse step in milliseconds, and the speed-up."""
    import tensorflow.compat.v1 as tf

    from meshipu.ipu.sparse.layers import SparseFcLayer

    rng = np.random.default_rng(0)
    layer = SparseFcLayer.from_random_generator(
        SIZE, [BATCH, SIZE], density, block, lambda size: rng.normal(0, 0.02, size), rng, {}, "fc"
    )
    with (
        training(lambda x: x @ tf.Variable(layer.extract_dense(), use_resource=True)) as dense,
        training(lambda x: layer(x, tf.placeholder_with_default(False, []))) as sparse,
    ):
        losses = dense(), sparse()
        if not math.isclose(*losses, rel_tol=1e-4):
            sys.exit(f"The layers disagree about the first step's loss: {losses}")
        turns = [(milliseconds(dense), milliseconds(sparse)) for _ in range(rounds)]
    dense_times, sparse_times = zip(*turns)
    speed_up = statistics.median(a / b for a, b in turns)
    return statistics.median(dense_times), statistics.median(sparse_times), speed_up


def break_even(speed_ups: Mapping[float, float]) -> str:
    """Interpolates the sparse step's time between the densities on either side."""
    for (low, faster), (high, slower) in itertools.pairwise(speed_ups.items()):
        if faster > 1 >= slower:
            return f"about {low + (high - low) * (1 - 1 / faster) / (1 / slower - 1 / faster):.0%}"
    return "not between those measured"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", type=int, choices=DENSITIES, help="only this block size")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    rows = []
    for block in [options.block] if options.block else DENSITIES:
        results = {density: compare(block, density, options.rounds) for density in DENSITIES[block]}
        rows += [
            [f"{block}x{block}", f"{density:.0%}", f"{dense:.0f}", f"{sparse:.1f}", f"{ratio:.2f}"]
            for density, (dense, sparse, ratio) in results.items()
        ]
        even = break_even({density: result[2] for density, result in results.items()})
        rows.append([f"{block}x{block}", f"dense wins from {even}", "", "", ""])
    print_table(["Block", "Density", "Dense step, ms", "Sparse step, ms", "Speed-up"], rows)


if __name__ == "__main__":
    main()
