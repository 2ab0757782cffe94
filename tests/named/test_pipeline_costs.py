"""Where a pipeline's work runs, what its devices hold, and what they send."""

import collections
import itertools
import math
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.passes.pipeline import forming
from tests.named import staged
from tests.named.running import Model, lower, normal, started
from tests.named.staged import Tied, executed

SGD = mtf.optimize.SgdOptimizer(0.1)


def device_number(name):
    return tf.DeviceSpec.from_string(name).device_index or 0


@pytest.mark.parametrize(
    "optimizer",
    [lambda: mtf.optimize.AdamWeightDecayOptimizer(0.1, 0.1), mtf.optimize.AdafactorOptimizer],
    ids=["adam", "adafactor"],
)
def test_a_variable_and_its_slots_lie_on_their_stage_only(optimizer):
    with Tied(marks=[0, 1]) as m:
        variables = list(m.graph.trainable_variables)
        gradients = mtf.gradients([m.loss], [v.value for v in variables])
        # Clipping makes every update depend on every gradient.
        scale = mtf.rsqrt(mtf.add_n([mtf.reduce_sum(mtf.square(x)) for x in gradients]))
        updates = optimizer().apply_grads([x * scale for x in gradients], variables)
        lowering, config = lower(m.mesh, "x:3,stage:3", "hidden:x", micro_batches=2)
        sent = [c for c in lowering.collectives(*updates) if c.kind == "send" and c.times == 1]
        handles = [op for op in m.tf_graph.get_operations() if "_slice_" in op.name]
        reads = {
            op: tf.raw_ops.ReadVariableOp(resource=op.outputs[0], dtype=tf.float32)
            for op in handles
        }
        with started(config) as session:
            slices = session.run(reads)
    held, expected = collections.Counter(), collections.Counter()
    for op, x in slices.items():
        held[device_number(op.device), op.name.partition("_slice_")[0]] += x.nbytes
    for variable in m.graph.all_variables:
        layer = re.match(r"(?:in|out)_(\d)", variable.name)
        stage = int(layer[1]) if layer else 0
        assert lowering.stages[variable.name] == stage
        entries = math.prod(d.size // 3 if d.name == "hidden" else d.size for d in variable.shape)
        expected.update({(3 * x + stage, variable.name): 4 * entries for x in range(3)})
    assert len(m.graph.all_variables) > len(variables)
    assert held == expected
    # Only the tied embedding, its gradient and some scalars travel outside of the micro-batches.
    assert 0 <= sum(c.bytes for c in sent) - 2 * staged.WEIGHTS["embedding"].nbytes < 100


def test_each_stage_multiplies_on_its_own_devices_once_a_micro_batch():
    with Tied(marks=[0]) as m:
        updates = m.minimize(m.loss, SGD)
        lowering, config = lower(m.mesh, "stage:2,x:2", "batch:x", micro_batches=3)
        step = lowering.train_step(updates)
        with started(config) as session:
            ran = executed(session, step, m.feeds)
    products = collections.Counter()
    for (device, name), count in ran.items():
        products[device] += count * ("MatMul" in name.rpartition("/")[2])
    # Each product has two more in its gradient. Stage 1 has two layers and the logits.
    assert products == {0: 3 * 3 * 2, 1: 3 * 3 * 2, 2: 3 * 3 * 5, 3: 3 * 3 * 5}


@pytest.mark.parametrize("recompute", [pytest.param(False, marks=pytest.mark.full), True])
def test_the_listed_collectives_are_those_that_run(recompute):
    with Tied(marks=[1]) as m:
        updates = m.minimize(m.loss, SGD)
        options = {"micro_batches": 4, "recompute": recompute, "transport": "ring"}
        lowering, config = lower(m.mesh, "stage:2,x:2,y:3", "batch:x,hidden:y", **options)
        step, listed = lowering.train_step(updates), lowering.collectives(*updates)
        with started(config) as session:
            ran = executed(session, step, m.feeds)
    rings, reduces = collections.Counter(), [c for c in listed if c.kind == "all_reduce"]
    for (device, name), count in ran.items():
        rings[device] += count * name.rpartition("/")[2].startswith("CollectiveReduceV2")
    assert rings == {d: sum(c.times for c in reduces if c.stage == d // 6) for d in range(12)}
    # Gradients cross the replicas once a step: the embedding's two are added first.
    across = [c for c in reduces if c.axes == ("x",)]
    assert {c.times for c in across} == {1}
    weights = sum(x.nbytes // (1 if k == "embedding" else 3) for k, x in staged.WEIGHTS.items())
    assert sum(c.bytes for c in across) == weights + 4
    activation = 1 * staged.LENGTH * staged.WIDTH * 4
    sends = [(c.stage, c.bytes) for c in listed if c.kind == "send" and c.times == 4]
    assert sends == [(0, activation), (1, activation)]


def test_a_weight_that_is_used_many_times_has_one_running_total():
    def model(m):
        w = m.variable("w", normal(5, 5) / 2, "a b")
        x = m.tensor(normal(6, 5), "batch a")
        for _ in range(6):
            x = mtf.rename_dimension(mtf.tanh(mtf.matmul(x, w)), "b", "a")
        return m.minimize(mtf.reduce_mean(x), SGD)

    with Model() as m:
        expected = m.train(model(m), 2)[1]["w"]
    with Model() as m, mock.patch.object(forming, "pipeline", wraps=forming.pipeline) as built:
        found = m.train(model(m), 2, [], "x:2", "batch:x", micro_batches=2)[1]["w"]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert [x.after.size for x in built.call_args.args[4]] == [25]


def chain(m, widths, rows=2, marks=()):
    """Dense layers that know nothing of stages. All weights are made first."""
    tf.train.get_or_create_global_step()
    layers = [
        (
            m.variable(f"w{i}", normal(a, b) / a**0.5, f"d{i % 2} d{1 - i % 2}"),
            m.variable(f"b{i}", np.zeros(b), f"d{1 - i % 2}"),
        )
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    ]
    x = m.tensor(normal(rows, widths[0]), "batch d0")
    for i, (w, b) in enumerate(layers):
        x = mtf.tanh(mtf.matmul(x, w) + b)
        x = meshipu.stage_boundary(x) if i in marks else x
    return m.minimize(mtf.reduce_mean(x), SGD)


@pytest.mark.parametrize(
    "widths, marks, stages",
    [
        ([64] * 7, (), [0, 0, 1, 1, 2, 2]),
        ([64, 64, 64, 64, 64, 256, 64], (), [0, 0, 0, 0, 1, 2]),
        ([64] * 7, (0, 1, 3, 4), [0, 0, 1, 1, 2, 2]),
        ([64] * 7, (0, 4), [0, 1, 1, 1, 1, 2]),
    ],
)
def test_the_planner_balances_the_cuts_that_it_may_make(widths, marks, stages):
    with Model() as m:
        chain(m, widths, marks=marks)
        found = lower(m.mesh, "stage:3", micro_batches=2)[0].stages
    assert [found[f"w{i}"] for i in range(6)] == [found[f"b{i}"] for i in range(6)] == stages


def peak_bytes(micro_batches, **options):
    """The allocator's peak beyond the input, on one thread so that timing plays no part."""
    with Model() as m:
        updates = chain(m, [1, *[40] * 12], rows=2048 * micro_batches)
        lowering, config = lower(
            m.mesh, "stage:3", micro_batches=micro_batches, folded=True, **options
        )
        config.inter_op_parallelism_threads = -1
        step = lowering.train_step(updates)
        with started(config) as session:
            session.run(step)
            resting = tf.config.experimental.get_memory_info("CPU:0")["current"]
            tf.config.experimental.reset_memory_stats("CPU:0")
            session.run(step)
            return tf.config.experimental.get_memory_info("CPU:0")["peak"] - resting


def test_peak_memory_ignores_the_number_of_micro_batches_and_recomputation_lowers_it():
    few, many = peak_bytes(4), peak_bytes(32)
    assert few > 12 * 2048 * 40 * 4
    assert many == pytest.approx(few, rel=0.15)
    assert peak_bytes(4, recompute=True) < 0.8 * many


def test_the_schedule_decides_how_many_micro_batches_wait():
    peaks = [peak_bytes(8, schedule=name) for name in ("sequential", "interleaved", "grouped")]
    # Over the three stages, 3, 6 and 9 sets of activations.
    assert peaks[0] < 0.8 * peaks[1]
    assert peaks[1] < 0.8 * peaks[2]
