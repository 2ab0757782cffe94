"""Figures that can be worked out by hand, and how predictions follow the hardware."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import LayoutError, UserError, mtf
from meshipu.backends import choice as backends
from meshipu.backends.tensorflow.cost.footprint import ALLOCATOR_SLACK
from meshipu.compat.internals.variable_scopes import graph_for_many_scopes
from meshipu.report import text
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice
from tests.planning.support import CLUSTER, chain, rows

B, INPUTS, D1, D2, D3 = 96, 50, 120, 70, 90
SHARED = dataclasses.replace(CLUSTER, shared_cores=2, devices_per_host=None)
ARITHMETIC_ONLY = dataclasses.replace(CLUSTER, element_flops=1e30, memory_bandwidth=1e30)
# The first layer's input needs no gradient.
FLOPS = 2 * B * (2 * INPUTS * D1 + 3 * D1 * D2 + 3 * D2 * D3)


@pytest.fixture(autouse=True)
def on_backend():
    with backends.choosing("tensorflow"):
        yield


def explained(choice, hardware=CLUSTER):
    return Explainer(chain(D1, D2, D3), rows(B, INPUTS), hardware=hardware).explain(choice)


def test_one_device_repeats_and_sends_nothing():
    x = explained(Choice())
    assert (x.flops, x.repeated_share, x.collectives, x.pipeline) == (FLOPS, 0, (), None)
    weights = 4 * (INPUTS * D1 + D1 * D2 + D2 * D3)
    assert (x.stages[0].weights, x.stages[0].optimizer_state) == (weights, 2 * weights)
    # A step is atomic, so the new state waits beside the old.
    assert x.memory / (1 + ALLOCATOR_SLACK) > 2 * 3 * weights


def test_work_that_an_axis_does_not_split_is_repeated():
    x = explained(Choice("a:3", "d3:a"))
    assert x.flops == 3 * FLOPS - 2 * (6 * B * D2 * D3)
    assert x.repeated_share == pytest.approx(1 - FLOPS / x.flops)
    assert {v.name: v.copies for v in x.variables if v.role == "weight"} == {
        "w1": 3,
        "w2": 3,
        "w3": 1,
    }


def test_stages_send_each_micro_batch_on_and_back():
    x = explained(Choice("stage:3", micro_batches=4))
    sends = {(c.stage, c.bytes) for c in x.collectives if c.times == 4}
    assert sends == {(0, B * D1), (1, B * D1), (1, B * D2), (2, B * D2)}
    assert x.flops == FLOPS and x.pipeline.held == (3, 2, 1) and len(x.pipeline.spans) == 24
    assert x.time.waiting > 0 and x.time.total > max(span.end for span in x.pipeline.spans)


def test_devices_that_share_cores_are_no_faster_than_one():
    split, one = Choice("a:2", "batch:a"), Choice()
    apart, whole = (explained(x, ARITHMETIC_ONLY).time.compute for x in (split, one))
    assert (apart, whole) == pytest.approx(
        [FLOPS / 2 / CLUSTER.product_flops, FLOPS / CLUSTER.product_flops], rel=1e-6
    )
    assert explained(split).time.total < explained(one).time.total
    threaded = dataclasses.replace(SHARED, shared_cores=8)
    assert explained(split, threaded).time.total > explained(one, threaded).time.total
    idle = explained(Choice("a:4"), SHARED)
    assert idle.time.compute == pytest.approx(2 * explained(Choice("a:2"), SHARED).time.compute)
    assert ["splits no dimension" in idle.notes[0], "share one host" in idle.notes[1]] == [True] * 2
    assert explained(Choice("stage:2", micro_batches=2), SHARED).time.waiting == 0


def test_a_kernel_with_one_thread_leaves_cores_idle_unless_lanes_fill_them():
    hardware = dataclasses.replace(ARITHMETIC_ONLY, shared_cores=2, devices_per_host=None)
    for batch, busy in (2, 1), (2**16, 2):
        x = Explainer(chain(D1, D2, D3), rows(batch, INPUTS), hardware=hardware).explain(Choice())
        assert x.time.compute == pytest.approx(x.flops / (busy * hardware.product_flops / 2))


def test_a_collective_takes_the_link_that_it_crosses():
    for count, link, rounds in (2, CLUSTER.inside_host, 1), (4, CLUSTER.between_hosts, 2):
        x = explained(Choice(f"a:{count}", "batch:a"))
        ring = 2 * (count - 1) / count * sum(c.bytes for c in x.collectives) / link.bandwidth
        waits = len(x.collectives) * rounds * link.latency
        assert x.time.communication == pytest.approx(ring + waits)
    with pytest.raises(UserError, match=r"several hosts of 2.*\[between_hosts\]"):
        explained(Choice("a:4", "batch:a"), dataclasses.replace(CLUSTER, between_hosts=None))


def test_options_that_save_memory_show_it():
    """Each layer keeps one activation, so the peak is counted in those.

    They are so large here that the weights do not count, and that each kernel is a call.
    """
    layers, activation = 36, 2**30
    batch = tf.TensorSpec([2 * activation // 256, 64]), None
    explainer = Explainer(chain(*[64] * layers), batch, hardware=CLUSTER)

    def held(**option):
        memory = explainer.explain(Choice("a:2", "batch:a", **option)).memory
        return round(memory / (1 + ALLOCATOR_SLACK) / activation, 1)

    # The input, and a layer's gradient before its tanh, after it, and after its product.
    others = 1 + 3
    assert held() == layers + others
    # In six segments of six layers, five activations cross a cut, and one segment is repeated.
    assert held(recompute=True) == 5 + 6 + others
    # A device cuts its micro-batches from the input of both replicas.
    assert 2 + layers / 8 < held(micro_batches=8) <= 2 + (layers + others) / 8
    plain = explainer.explain(Choice("a:2", "batch:a"))
    (sharded,) = explainer.explain(Choice("a:2", "batch:a", shard_state="optimizer")).stages
    assert 2 * sharded.optimizer_state == plain.stages[0].optimizer_state
    assert explainer.explain(Choice("a:2", "batch:a")) == plain


def test_devices_that_wait_for_a_core_hold_no_activations():
    explainer = functools.partial(Explainer, chain(*[16] * 12), rows(2**20, 16))
    split, eight = Choice("a:8", "batch:a"), dataclasses.replace(SHARED, shared_cores=8)
    on_two, on_eight = (explainer(hardware=x).explain(split).memory for x in (SHARED, eight))
    # Two of the eight hold 12 or so activations at a time. The others have at most their input.
    assert 2 / 8 <= on_two / on_eight <= 2 / 8 + 1 / 12


def test_scopes_get_their_usual_names():
    def names(graph):
        with graph.as_default():
            for outer in "a/b", "a", "a", "ab", "a/b":
                with tf.variable_scope(outer) as scope:
                    for parent in "b", scope, "b":
                        with tf.variable_scope(parent), tf.variable_scope(None, "c") as inner:
                            yield inner.name
                    with tf.variable_scope(None, "b") as inner:
                        yield inner.name

    assert list(names(graph_for_many_scopes())) == list(names(tf.Graph()))


def test_terabytes_on_a_thousand_devices_make_no_ops():
    graphs = []

    def model(mesh, features):
        graphs.append(tf.get_default_graph())
        return chain(2**20, 2**20)(mesh, features)

    batch, init = (tf.TensorSpec([2**16, 2**20]), None), mtf.Variable.__init__
    x = meshipu.explain(model, batch, "a:32,b:32", "batch:a,d1:b", hardware=CLUSTER)
    assert x.stages[0].weights == 2 * 4 * 2**40 // 32
    assert len(graphs[0].get_operations()) < 20
    assert mtf.Variable.__init__ is init


def test_a_model_may_still_use_tensorflow_variables():
    def model(mesh, features):
        scale = tf.get_variable("scale", [], trainable=False)
        output = chain(4)(mesh, features * scale)
        tf.summary.histogram("w", mesh.graph.trainable_variables[0].get_master())
        return output

    assert meshipu.explain(model, rows(2, 3)).variables[0].name == "w1"


def test_json_and_text_hold_the_figures():
    x = explained(Choice("stage:2,a:2", "d1:a", micro_batches=2))
    stored = json.loads(json.dumps(x.to_dict()))
    assert (stored["format"], stored["version"]) == ("meshipu-explanation", 1)
    assert (stored["memory"], stored["step_seconds"]) == (x.memory, x.time.total)
    assert stored["variables"][0]["dims"][1] == {"name": "d1", "size": D1, "axis": "a", "parts": 2}
    for part in "inputs 50, d1 60 of 120", "stage 1  .  F0 B0", text.size(x.memory), "all_reduce":
        assert part in str(x)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"mesh_shape": "a:2", "layout": "d1:a,d2:a"}, LayoutError, "both split"),
        ({"mesh_shape": "stage:8"}, LayoutError, "fewer stages"),
        ({"micro_batches": 7}, LayoutError, "batch of 6"),
        ({"hardware": dataclasses.replace(CLUSTER, product_flops=0)}, UserError, "flops is 0"),
        ({"hardware": 3}, UserError, "path of a profile"),
        ({"batch": rows(6, 3)[0]}, UserError, "as a pair"),
        ({"batch": (tf.TensorSpec([None, 3]), None)}, UserError, "every size"),
    ],
)
def test_mistakes_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        meshipu.explain(chain(4, 5), **{"batch": rows(6, 3), **arguments})


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "planning.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("cluster.toml").write_text(re.search("```toml\n(.*?)```", page, re.DOTALL)[1])
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], {})
