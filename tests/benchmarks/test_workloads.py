"""The benchmark's contestants do the same work, and its comparison notices when they do not."""

import dataclasses
import math

import pytest
import tensorflow.compat.v1 as tf

from benchmarks.contest import Turns, require_agreement
from benchmarks.contestants.mesh import Step
from benchmarks.entries import ENTRIES
from benchmarks.run import line_up
from benchmarks.workloads import WORKLOADS

DECODER = {"batch": 4, "length": 7, "layers": 2, "width": 12, "heads": 2, "d_ff": 20, "vocab": 37}
TINY = {
    "gpt": DECODER,
    "unitransformer": DECODER,
    "llama": DECODER | {"width": 16, "heads": 4},
    "resnet": {"batch": 6, "side": 8, "filters": 3, "blocks": 1},
    "sampling": DECODER | {"prompt": 2},
    "mnist": {"batch": 6, "side": 8, "filters": 3, "hidden": 7},
    "embedding": {"batch": 6, "rows": 22, "width": 5, "hidden": 7},
}


@pytest.mark.parametrize("name", TINY)
def test_the_listed_weights_are_the_models_variables(name):
    workload = dataclasses.replace(WORKLOADS[name], **TINY[name])
    with tf.Graph().as_default():
        variables = Step(workload, workload.batches()[0]).graph.trainable_variables
    found = {x.name.removeprefix("transformer/"): x.size for x in variables}
    assert found == {key: math.prod(x.shape) for key, x in workload.weights().items()}


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_docstring_gives_the_counted_cost(name):
    assert f"({WORKLOADS[name].flops() / 1e9:.1f} GFLOP)" in WORKLOADS[name].__doc__


@pytest.mark.full
@pytest.mark.parametrize("name", TINY)
def test_the_contestants_agree(name):
    names = [x for x in ("stock", "meshipu", "torch", "jax") if ENTRIES[x].installed]
    with line_up(names, name, devices=2, sizes=TINY[name]) as workers:
        checks = {x: worker.ask("check") for x, worker in workers.items()}
    require_agreement(checks)
    first, _, third = checks["meshipu"]["results"]
    if name == "sampling":
        assert len({token for row in first for token in row[2:]}) > 4
    else:
        assert third < first


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ([9.0, 8.999, 8.998], [9.01, 9.009, 9.008]),
        ([9.0, 8.999, 8.998], [9.0, 8.999, 8.9981]),
        ([9.0, 8.999, 8.998], [9.0, 8.999, math.nan]),
        ([[[5, 8000]]], [[[5, 8001]]]),
    ],
    ids=["model", "update", "not a number", "token"],
)
def test_other_work_is_refused(expected, found):
    checks = {"floor": {}, "first": {"results": expected}, "second": {"results": expected}}
    require_agreement(checks)
    with pytest.raises(SystemExit, match="third"):
        require_agreement(checks | {"third": {"results": found}})


class Scripted:
    """A worker whose steps take these times, one for each turn."""

    def __init__(self, *seconds):
        self._seconds = iter(seconds)

    def ask(self, command, count):
        return {"seconds": count * next(self._seconds), "peak_mb": 1}


def test_a_speed_up_is_the_median_of_each_rounds_ratio():
    turns = Turns({"slow": Scripted(1, 1, 2, 9), "fast": Scripted(0.1, 0.5, 0.1, 3)}, rounds=3)
    assert turns.seconds("fast") == pytest.approx(0.5)
    assert turns.speed_up("fast", over="slow") == pytest.approx(3)
