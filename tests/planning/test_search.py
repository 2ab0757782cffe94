"""The search against trying everything."""

import contextlib
import dataclasses
import functools
import itertools
import math

import pytest

import meshipu
from meshipu import LayoutError, UserError, mtf
from meshipu.cost.hardware import Link
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice
from meshipu.report.planning import search
from tests.planning.support import CLUSTER, chain, decoder, rows, tokens

# Where latency is all that counts, and where two logical devices share each core.
FAST = dataclasses.replace(CLUSTER, product_flops=1e13, memory_bandwidth=1e12)
CORES = dataclasses.replace(CLUSTER, shared_cores=2, devices_per_host=None)
SLOW_LINKS = dataclasses.replace(CLUSTER, between_hosts=Link(3e6, 1e-4))

# The model, its batch, the devices, the hardware and the back end.
QUICK = {
    "wide": (chain(400, 200), rows(2, 300), 2, CLUSTER, "tensorflow"),
    "two hosts": (chain(700), rows(2, 500), 4, CLUSTER, "xla"),
}
FULL = {
    "narrow": (chain(5, 7), rows(4, 6), 2, CLUSTER, "xla"),
    "three devices": (chain(30, 100), rows(4, 200), 3, CLUSTER, "tensorflow"),
    "two layers": (chain(150, 60), rows(4, 100), 4, CLUSTER, "xla"),
    "large batch": (chain(90), rows(1024, 33), 4, SLOW_LINKS, "xla"),
    "latency": (chain(500), rows(8, 200), 4, FAST, "tensorflow"),
    "cores": (chain(300), rows(64, 200), 4, CORES, "tensorflow"),
    "six devices": (chain(120), rows(12, 60), 6, CLUSTER, "xla"),
    "decoder": (decoder(), tokens(2, 64), 2, CLUSTER, "xla"),
}
MESHES = {
    2: ["a:2", "stage:2"],
    3: ["a:3", "stage:3"],
    4: ["a:4", "a:2,b:2", "stage:2,a:2", "stage:4"],
    6: ["a:6", "a:2,b:3", "stage:2,a:3", "stage:3,a:2", "stage:6"],
}


def layouts(lengths, devices):
    """Shares nothing with the search's own list: each name gets any axes, in any order."""
    for mesh in MESHES[devices]:
        sizes = {pair[0]: int(pair[2:]) for pair in mesh.split(",") if pair[1] == ":"}
        orders = [x for count in range(3) for x in itertools.permutations(sizes, count)]
        for targets in itertools.product(orders, repeat=len(lengths)):
            rules = {name: axes for name, axes in zip(lengths, targets) if axes}
            has_work = (math.prod(map(sizes.get, rules[x])) <= lengths[x] for x in rules)
            if {axis for axes in targets for axis in axes} == set(sizes) and all(has_work):
                yield mesh, rules, sizes


@functools.cache
def everything(case):
    model, batch, devices, hardware, backend = (QUICK | FULL)[case]
    explainer, found = Explainer(model, batch, hardware=hardware, backend=backend), []
    lengths = {dim.name: dim.size for x in explainer.program for y in x.outputs for dim in y.dims}
    for mesh, rules, sizes in layouts(lengths, devices):
        text = ",".join(f"{name}:{'+'.join(axes)}" for name, axes in rules.items())
        replicas = rules.get("batch", ())
        over = [""] * bool(replicas) + [f":{axis}" for axis in replicas if len(replicas) > 1]
        levels = [None, *(level + axes for level in ("optimizer", "weights") for axes in over)]
        share = math.ceil(lengths["batch"] / math.prod(map(sizes.get, replicas)))
        counts = [count for count in (1, 2, 4, 32) if count <= share]
        with contextlib.suppress(LayoutError):
            for count, recompute, level in itertools.product(counts, [False, True], levels):
                choice = Choice(mesh, text, count, "interleaved", recompute, level)
                found.append(explainer.explain(choice))
    return explainer, devices, found


@pytest.fixture(params=[*QUICK, *(pytest.param(x, marks=pytest.mark.full) for x in FULL)])
def case(request):
    return everything(request.param)


def fastest(found, limit=math.inf):
    return min(x.time.total for x in found if x.memory <= limit)


def check_first_plan(case, share, effort=None):
    """The memory is what the given share of all ways fit in."""
    explainer, devices, found = case
    limit = sorted(x.memory for x in found)[int(share * (len(found) - 1))]
    ranking = search(explainer, devices, limit, top=1, effort=effort)
    (first,) = ranking.best
    assert first.memory <= limit
    assert first.time.total <= (1 + 1e-9 if ranking.exhaustive else 1.02) * fastest(found, limit)


@pytest.mark.full
@pytest.mark.parametrize("share", [1, 0.05, 0])
def test_the_first_plan_is_within_two_percent_of_the_best_that_fits(case, share):
    check_first_plan(case, share)


@pytest.mark.parametrize("share", [1, 0.1])
def test_so_it_is_with_far_less_effort(case, share):
    check_first_plan(case, share, effort=30)


def test_if_nothing_fits_it_names_the_smallest(case):
    explainer, devices, found = case
    ranking = search(explainer, devices, memory=1)
    assert not ranking.best and ranking.nearest.memory <= 1.02 * min(x.memory for x in found)
    assert "The nearest needs" in str(ranking)


def test_a_search_says_whether_it_was_cut_short():
    explainer, devices, found = everything("wide")
    whole = search(explainer, devices, top=2)
    first, second = whole.best
    assert whole.exhaustive and whole.nearest is None
    assert first.time.total == fastest(found) <= second.time.total and first.rules != second.rules
    short = search(explainer, devices, effort=3)
    assert short.explained == 3 + sum(bool(x.explanation) for x in short.textbook)
    assert not short.exhaustive


def test_a_given_mesh_and_given_options_are_kept():
    ranking = meshipu.plan_layouts(
        chain(8, 9),
        rows(8, 5),
        "x:2,y:3",
        effort=5,
        micro_batches=2,
        recompute=False,
        shard_state="none",
    )
    kept = {(x.mesh, x.choice.micro_batches, x.choice.shard_state) for x in ranking.best}
    assert kept == {((("x", 2), ("y", 3)), 2, None)}
    assert len({x.rules for x in ranking.best}) == 5


def test_a_mesh_of_many_axes_is_searched_in_part():
    mesh = dict.fromkeys("abcdefghijkl", 2)
    ranking = meshipu.plan_layouts(chain(64), rows(512, 32), mesh, hardware=CLUSTER, effort=1)
    assert ranking.best and not ranking.exhaustive


def test_options_that_the_engine_refuses_are_passed_over():
    def centred(x):
        return x - mtf.reduce_mean(x, reduced_dim=x.shape[0])

    arguments = chain(6, 7, 8, after=centred), rows(8, 5), 2
    ranking = meshipu.plan_layouts(*arguments, effort=12)
    assert {x.choice.micro_batches for x in ranking.best} == {1}
    with pytest.raises(LayoutError, match="Cannot train this model in micro-batches"):
        meshipu.plan_layouts(*arguments, micro_batches=2, effort=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"devices": 0}, "at least 1"),
        ({"devices": 2.5}, "whole number"),
        ({"devices": 97}, "gives work to each of 97"),
        ({"memory": "16GB"}, "number of bytes"),
        ({"top": 0}, "at least 1"),
        ({"shard_state": "all"}, "'optimizer'"),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(UserError, match=words):
        meshipu.plan_layouts(chain(4), rows(6, 3), **{"devices": 2, **arguments})
