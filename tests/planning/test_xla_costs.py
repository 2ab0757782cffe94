"""The xla back end's predictions, against figures worked out by hand and XLA's own analysis."""

import dataclasses
import json

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from benchmarks import xla_memory
from meshipu import Link, ModelOutput, UserError, mtf
from meshipu.cost.clock import Clock
from meshipu.ir import ops
from meshipu.ir.layout import Mesh
from meshipu.models import llama
from meshipu.report import page, text
from meshipu.report.explanation import Choice
from tests.planning.support import CLUSTER, chain, rows

FREE = 1e30
IDEAL = dataclasses.replace(
    CLUSTER,
    **dict.fromkeys(["product_flops", "element_flops", "memory_bandwidth"], FREE),
    kernel_latency=0,
    call_latency=0,
)
ARITHMETIC_ONLY = dataclasses.replace(IDEAL, product_flops=4e9, half_product_flops=24e9)
B, WIDTH = 96, 50
SMALL = {"width": 24, "heads": 6, "kv_heads": 2, "d_head": 8, "d_ff": 40, "vocab": 70}
SMALL |= {"layers": 2, "length": 512, "precision": "bfloat16"}
TOKENS = (tf.TensorSpec([4, 512], tf.int32),) * 2


def explain(model, batch, *layout, **arguments):
    return meshipu.explain(model, batch, *layout, backend="xla", **arguments)


@pytest.mark.parametrize("links", [1, 9])
def test_a_chain_and_its_sum_are_one_pass_over_memory(links):
    def model(mesh, features):
        x = mtf.import_tf_tensor(mesh, features, [("batch", 2**12), ("d", 2**9)])
        for _ in range(links):
            x = mtf.tanh(x) + 1
        bias = mtf.get_variable(mesh, "bias", [])
        return ModelOutput(loss=mtf.reduce_sum(x) * bias, optimizer=mtf.optimize.SgdOptimizer(1))

    hardware = dataclasses.replace(IDEAL, memory_bandwidth=1e9)
    x = explain(model, (tf.TensorSpec([2**12, 2**9]), None), hardware=hardware)
    assert x.time.total == pytest.approx(4 * 2**21 / 1e9, rel=1e-4)
    assert x.memory == pytest.approx(4 * 2**21, rel=1e-4)


def test_16_bit_products_and_causal_attention_are_priced_by_their_operations():
    batch, length, embed, heads, group, d_head, d_ff, vocab = 4, 512, 24, 2, 3, 8, 40, 70
    weights = 2 * embed * (2 * heads * (group + 1) * d_head + 3 * d_ff) + embed * vocab
    dense = 6 * batch * length * weights
    product = 2 * 2 * batch * heads * group * length**2 * d_head  # One in each layer.
    x = explain(llama.model, TOKENS, params=SMALL, hardware=ARITHMETIC_ONLY)
    # Two products going forward and five going backward, on half of the scores.
    assert x.time.total == pytest.approx((dense + 7 * product / 2 / 0.75) / 24e9)
    assert x.flops == dense + 6 * product
    assert x.share_of_peak == pytest.approx(x.flops / 24e9 / x.time.total)
    assert x.tokens_per_second == pytest.approx(batch * length / x.time.total)
    # A TPU takes two blocks of queries, of which the first sees half of the keys.
    tpu = dataclasses.replace(ARITHMETIC_ONLY, torus_dimensions=2)
    x = explain(llama.model, TOKENS, params=SMALL, hardware=tpu)
    assert x.time.total == pytest.approx((dense + 7 * product * 3 / 4) / 24e9)


def test_gradients_are_summed_while_earlier_layers_compute():
    def explained(bandwidth, **others):
        hardware = dataclasses.replace(ARITHMETIC_ONLY, inside_host=Link(bandwidth, 0), **others)
        model = chain(*[WIDTH] * 4)
        return explain(model, rows(B, WIDTH), "a:2", "batch:a", hardware=hardware)

    product, gradient = B * WIDTH**2 / 4e9, 4 * WIDTH**2
    quick = explained(1e10)
    # Only the last gradient has nothing to hide behind.
    assert quick.time.compute == pytest.approx(11 * product)
    assert quick.time.communication == pytest.approx(gradient / 1e10)
    assert quick.hidden_communication == pytest.approx(3 * gradient / 1e10, rel=1e-3)
    # The link is busy from the first gradient on, which is the sixth product.
    assert explained(1e7).time.total == pytest.approx(6 * product + 4 * gradient / 1e7)
    assert explained(1e10, shared_cores=2).hidden_communication == 0


def test_a_sum_that_the_next_product_needs_is_not_hidden():
    x = explain(chain(40, 60, 30), rows(B, WIDTH), "a:2", "d1:a", hardware=ARITHMETIC_ONLY)
    assert x.time.communication == pytest.approx(4 * B * 60 / 1e9 + 1e-6)
    assert x.hidden_communication == 0


@pytest.mark.parametrize(
    ("kind", "axes", "inside", "across", "rounds"),
    [
        (ops.AllReduce, "c", 2 * 1 / 2, 0, (1, 0)),
        (ops.AllReduce, "a", 0, 2 * 2 / 3, (0, 2)),
        (ops.AllReduce, "abc", 2 * 7 / 8, 2 * (5 / 6) / 8, (3, 3)),
        (ops.ReduceScatter, "b", 3 / 4, (1 / 2) / 4, (2, 1)),
        (ops.AllGather, "bc", 2 * 7, 1, (3, 1)),
        (ops.AllToAll, "bc", 7 / 16, 8 / 16, (3, 1)),
    ],
)
@pytest.mark.parametrize("slow", [1e6, 9e8])
def test_a_collective_crosses_hosts_in_tiers(kind, axes, inside, across, rounds, slow):
    hardware = dataclasses.replace(CLUSTER, devices_per_host=8, between_hosts=Link(slow, 2e-5))
    clock = Clock(hardware, Mesh.parse("a:3,b:8,c:2"))
    expected = 1e6 * max(inside / 1e9, across / slow) + rounds[0] * 1e-6 + rounds[1] * 2e-5
    assert clock.in_tiers(kind, axes, 1e6) == pytest.approx(expected)


def test_one_axis_of_a_torus_has_only_its_own_links():
    hardware = dataclasses.replace(
        CLUSTER, devices_per_host=64, torus_dimensions=3, inside_host=Link(3e9, 0)
    )
    clock = Clock(hardware, Mesh.parse("a:16,b:4"))
    seconds = [clock.in_tiers(ops.ReduceScatter, axes, 1e9) for axes in ("b", "a", "ab")]
    assert seconds == pytest.approx([3 / 4, 15 / 16 / 2, 63 / 64 / 3])


def test_a_halo_sends_only_the_rows_that_a_neighbour_needs():
    def model(mesh, features):
        dims = [("batch", 2), ("rows", 64), ("columns", 10), ("colours", 3)]
        x = mtf.import_tf_tensor(mesh, features, dims)
        y = mtf.layers.conv2d(x, mtf.Dimension("filters", 5), (3, 3))
        return ModelOutput(loss=mtf.reduce_sum(y * y), optimizer=mtf.optimize.SgdOptimizer(1))

    hardware = dataclasses.replace(IDEAL, inside_host=Link(1e9, 0))
    x = explain(model, (tf.TensorSpec([2, 64, 10, 3]), None), "a:2", "rows:a", hardware=hardware)
    row, weights, loss = 2 * 10 * 3, 3 * 3 * 3 * 5, 1
    assert x.time.communication + x.hidden_communication == pytest.approx(
        4 * (row + weights + loss) / 1e9
    )


def test_a_pipeline_keeps_its_timetable():
    hardware = dataclasses.replace(ARITHMETIC_ONLY, inside_host=Link(FREE, 0))
    job = {"micro_batches": 4, "hardware": hardware}
    one, two = (explain(chain(*[WIDTH] * 4), rows(B, WIDTH), x, **job) for x in ("", "stage:2"))
    product = 2 * (B // 4) * WIDTH**2 / 4e9
    assert one.time.total == pytest.approx(4 * 11 * product) and one.time.waiting == 0
    # The second stage is never idle between the first's first pass and its last.
    assert two.time.total == pytest.approx((2 + 4 * 6 + 3) * product)
    assert two.pipeline.held == (2, 1)


def test_accelerators_get_xla_and_every_report_says_so():
    job = chain(4), rows(6, 3)
    assert meshipu.explain(*job).backend == "tensorflow"
    assert meshipu.explain(*job, hardware="h100", backend="tensorflow").backend == "tensorflow"
    assert meshipu.plan_layouts(*job, 2, backend="xla", effort=1).best[0].backend == "xla"
    x = meshipu.explain(*job, hardware="TPU-v5e")
    ranking = meshipu.plan_layouts(*job, 2, hardware="TPU-v5e")
    stored = json.loads(json.dumps(x.to_dict()))
    assert (stored["backend"], stored["tokens_per_second"]) == ("xla", None)
    assert stored["examples_per_second"] == pytest.approx(6 / x.time.total)
    assert stored["share_of_peak"] == pytest.approx(2 * 2 * 6 * 3 * 4 / 197e12 / x.time.total)
    for report in str(x), str(ranking), page.render(x):
        assert all(words in report for words in ("xla back end", "not measured", "% of peak"))
    assert "not measured" in stored["hardware"] and "examples a second" in text.speed(x)
    with pytest.raises(UserError, match="no back end 'jax'"):
        meshipu.explain(*job, backend="jax")


def test_memory_is_that_of_xlas_analysis():
    predicted, found = xla_memory.compare(
        Choice("r:2", "batch:r"), xla_memory.SIZES | {"layers": 1}
    )
    assert predicted == pytest.approx(found, rel=0.15)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_memory_is_that_of_xlas_analysis_on_ten_layouts():
    peaks = {
        name: xla_memory.compare(choice, xla_memory.SIZES | own)
        for name, (choice, own) in xla_memory.LAYOUTS.items()
    }
    ratios = {name: predicted / found for name, (predicted, found) in peaks.items()}
    assert ratios == pytest.approx(dict.fromkeys(peaks, 1), abs=0.15)
    assert peaks["recompute"][1] < 0.7 * peaks["data"][1]


@pytest.mark.full
def test_xla_holds_sharded_weights_whole_only_around_their_uses():
    sizes = xla_memory.SIZES | {"layers": 4, "width": 384, "d_ff": 1536, "length": 8}
    weights = 4 * 4 * 12 * 384**2
    predicted, found = xla_memory.compare(xla_memory.LAYOUTS["weights"][0], sizes)
    # A quarter each of the weights, of Adam's two moments and of the gradients makes one whole.
    assert found < 1.75 * weights and predicted == pytest.approx(found, rel=0.15)
