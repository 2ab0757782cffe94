"""The layouts that a search always prices, and the kinds that it proposes."""

import dataclasses
import functools
import json

import pytest

import meshipu
from meshipu import LayoutError, mtf
from meshipu.passes.options import GivenOptions
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice
from meshipu.report.planning import search
from tests.library import models
from tests.planning.support import CLUSTER, chain, decoder, rows, tokens

NAMES = ("data parallel", "sharded weights", "hybrid sharding", "tensor parallel")


@functools.cache
def layers(backend="xla"):
    return Explainer(chain(40, 50, 60), rows(512, 30), hardware=CLUSTER, backend=backend)


def obstacles(ranking):
    return [x.obstacle for x in ranking.textbook[::2]]


def test_each_is_priced_as_explain_does_whatever_the_dimensions_are_called():
    explainer = Explainer(decoder(), tokens(8, 64), hardware=CLUSTER)
    ranking = search(explainer, 4, effort=1)
    assert [(x.name, x.recompute) for x in ranking.textbook] == [
        (name, recompute) for name in NAMES for recompute in (False, True)
    ]
    *others, tensor = (x.explanation for x in ranking.textbook[1::2])
    assert [x.choice for x in others] == [
        Choice("replica:4", "batch:replica", recompute=True),
        Choice("replica:4", "batch:replica", recompute=True, shard_state="weights"),
        Choice("replica:2,shard:2", "batch:replica+shard", 1, "interleaved", True, "weights:shard"),
    ]
    assert tensor.mesh == (("replica", 2), ("model", 2))
    assert dict(tensor.rules) == {"batch": "replica", "g": "model", "f": "model", "v": "model"}
    assert tensor == explainer.explain(tensor.choice)
    assert ranking.best[0].time.total <= min(x.explanation.time.total for x in ranking.textbook)


@pytest.mark.parametrize("backend", ["xla", pytest.param("tensorflow", marks=pytest.mark.full)])
def test_each_has_as_few_micro_batches_as_fit_and_none_beats_the_first_plan(backend):
    explainer = layers(backend)
    limit = explainer.explain(Choice("a:4", "batch:a", 4)).memory
    ranking = search(explainer, 4, limit, effort=1)
    assert max(x.explanation.choice.micro_batches for x in ranking.textbook if x.fits) > 1
    for entry in ranking.textbook:
        choice = entry.explanation.choice
        assert entry.fits == (entry.explanation.memory <= limit)
        for count in (2**n for n in range(8) if 2**n < choice.micro_batches or not entry.fits):
            assert (
                explainer.explain(dataclasses.replace(choice, micro_batches=count)).memory > limit
            )
        assert not entry.fits or ranking.best[0].time.total <= entry.explanation.time.total


def test_those_that_do_not_fit_or_do_not_apply_are_shown_too():
    ranking = search(layers(), 2, memory=1, effort=1, fixed=GivenOptions(micro_batches=1))
    assert str(ranking).count("does not fit") == 6
    assert str(ranking).count("Does not apply: the devices are on one host") == 1
    entries = json.loads(json.dumps(ranking.to_dict()))["textbook"]
    assert [x["fits"] for x in entries] == [False] * 8
    assert entries[0]["explanation"]["memory"] == ranking.textbook[0].explanation.memory
    assert (entries[4]["explanation"], entries[4]["obstacle"]) == (None, obstacles(ranking)[2])


def test_a_given_mesh_or_option_may_rule_some_out():
    def plan(devices, **given):
        return search(layers(), devices, effort=1, fixed=GivenOptions(1, recompute=False, **given))

    ranking = plan("x:3,y:2")
    assert [x.explanation.choice.shard_state for x in ranking.textbook[::2]] == [
        *(None, "weights", "weights:y", None)
    ]
    assert {x.obstacle for x in ranking.textbook[1::2]} == {"the given recompute rules it out"}
    assert obstacles(plan("stage:2,y:2")) == ["the given mesh has stages"] * 4
    assert obstacles(plan(1)) == [None, *["there is one device"] * 3]
    ranking = plan("x:3,y:2", shard_state="weights:y")
    assert [x is None for x in obstacles(ranking)] == [False, False, True, False]
    assert {x.choice.shard_state for x in ranking.best} == {"weights:y"}
    with pytest.raises(LayoutError, match="no rule splits 'batch' over an axis 'z'"):
        plan("x:3,y:2", shard_state="weights:z")


def test_a_batch_that_is_too_small_for_replicas_is_named():
    ranking = meshipu.plan_layouts(chain(8, 9), rows(2, 5), 4, hardware=CLUSTER, effort=1)
    assert ["fewer examples" in (x or "") for x in obstacles(ranking)] == [True] * 3 + [False]


@pytest.mark.full
def test_it_proposes_sequence_parallelism():
    explainer = Explainer(decoder(2, 256, 1024, 8, 4096), tokens(1, 256), hardware=CLUSTER)
    fixed = GivenOptions(recompute=False)
    ranking = search(explainer, "t:2", top=3, effort=12, fixed=fixed)
    by_hand = explainer.explain(Choice("t:2", "p:t,g:t,f:t,v:t"))
    assert any(set(by_hand.rules) <= set(x.rules) for x in ranking.best)


@pytest.mark.full
def test_eight_experts_on_64_devices_take_part_of_the_batchs_axes():
    def model(mesh, features):
        ids = mtf.import_tf_tensor(mesh, features, [("batch", 64), ("length", 256)])
        layer = models.experts(num_experts=8, group_size=256, hidden_size=16384)
        network = models.unitransformer([layer], models.ONE, max_length=256, d_model=512)
        loss = network.call_simple(ids, ids, True)[1]
        return meshipu.ModelOutput(loss, optimizer=mtf.optimize.SgdOptimizer(0.1))

    hardware = dataclasses.replace(CLUSTER, devices_per_host=8)
    explainer = Explainer(model, tokens(64, 256), hardware=hardware)
    ranking = search(explainer, 64, top=1, effort=12)
    by_hand = explainer.explain(Choice("a:8,b:8", "batch:a+b,experts:b"))
    assert ranking.best[0].time.total <= 1.02 * by_hand.time.total
    # The experts see the batch under another name, which data parallelism has to split too.
    assert ranking.textbook[0].explanation.repeated_share < 0.01


@pytest.mark.full
@pytest.mark.parametrize("backend", ["xla", "tensorflow"])
def test_a_deep_model_on_many_hosts_gets_a_full_ranking_from_little_effort(backend):
    model = decoder(6, 4096, 14336, 32, 32000)
    explainer = Explainer(model, tokens(256, 2048), hardware="h100", backend=backend)
    ranking = search(explainer, 64, memory=20e9, effort=8)
    fitting = [x.explanation.time.total for x in ranking.textbook if x.fits]
    assert len(ranking.best) == 5 and 0 < len(fitting) < 8
    assert ranking.best[0].time.total <= min(fitting)
