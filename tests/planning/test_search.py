"""The search against trying everything."""

import contextlib
import functools
import itertools

import pytest

import meshipu
from meshipu import LayoutError, UserError, mtf
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice
from meshipu.report.planning import search
from tests.planning.support import CLUSTER, chain, rows

# The widths of the input and of two layers, the batch, and the devices.
CASES = {
    "wide": ((300, 400, 200), 2, 2),
    "narrow": ((6, 5, 7), 4, 2),
    "three devices": ((200, 30, 100), 4, 3),
    "two hosts": ((100, 150, 60), 4, 4),
}
MESHES = {
    2: ["a:2", "stage:2"],
    3: ["a:3", "stage:3"],
    4: ["a:4", "a:2,b:2", "stage:2,a:2", "stage:4"],
}
NAMES = ("batch", "inputs", "d1", "d2")


@functools.cache
def everything(case):
    """Shares nothing with the search's own list: it tries each axis, or none, for each name."""
    (inputs, *widths), batch, devices = CASES[case]
    explainer, found = Explainer(chain(*widths), rows(batch, inputs), hardware=CLUSTER), []
    for mesh in MESHES[devices]:
        axes = [axis for axis in "ab" if f"{axis}:" in mesh]
        for targets in itertools.product([None, *axes], repeat=len(NAMES)):
            if not set(axes) <= set(targets):
                continue
            if targets[0] and targets[0] in targets[1:]:
                continue  # The search has no dimensions take turns on an axis.
            rules = ",".join(f"{name}:{axis}" for name, axis in zip(NAMES, targets) if axis)
            levels = [None, "optimizer", "weights"] if targets[0] else [None]
            for count, recompute, level in itertools.product([1, 2, 4], [False, True], levels):
                with contextlib.suppress(LayoutError):
                    choice = Choice(mesh, rules, count, "interleaved", recompute, level)
                    found.append(explainer.explain(choice))
    return explainer, devices, found


@pytest.fixture(params=[*list(CASES)[:-1], pytest.param("two hosts", marks=pytest.mark.full)])
def case(request):
    return everything(request.param)


def test_the_first_plan_is_the_fastest_of_all(case):
    explainer, devices, found = case
    ranking = search(explainer, devices, top=2)
    assert ranking.exhaustive and ranking.nearest is None
    first, second = ranking.best
    assert first.time.total == min(x.time.total for x in found)
    assert first.time.total <= second.time.total and first.rules != second.rules


def test_under_each_limit_it_is_the_fastest_that_fits(case):
    explainer, devices, found = case
    sizes = sorted({x.memory for x in found})
    for limit in sizes[0], sizes[len(sizes) // 4]:
        (first,) = search(explainer, devices, limit, top=1).best
        assert first.time.total == min(x.time.total for x in found if x.memory <= limit)


def test_if_nothing_fits_it_names_the_smallest(case):
    explainer, devices, found = case
    ranking = search(explainer, devices, memory=1)
    assert not ranking.best and ranking.nearest.memory == min(x.memory for x in found)
    assert "The nearest needs" in str(ranking)


def test_a_search_that_is_cut_short_says_so_and_starts_well():
    explainer, devices, found = everything("wide")
    ranking = search(explainer, devices, effort=3)
    assert (ranking.explained, ranking.exhaustive) == (3, False)
    assert ranking.best[0].time.total < 1.1 * min(x.time.total for x in found)


def test_a_given_mesh_and_given_options_are_kept():
    ranking = meshipu.plan_layouts(
        chain(8, 9), rows(8, 5), "x:2,y:3", micro_batches=2, recompute=False, shard_state="none"
    )
    kept = {(x.mesh, x.choice.micro_batches, x.choice.shard_state) for x in ranking.best}
    assert kept == {((("x", 2), ("y", 3)), 2, None)}
    assert len({x.rules for x in ranking.best}) == 5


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
