import itertools

import pytest

from meshipu.errors import UserError
from meshipu.ir import timetable
from meshipu.ir.timetable import SCHEDULES, Slot, Timetable, build, simulate, table, validate

PLACES = [(0,), (0, 1), (0, 1, 2, 3), (0, 1, 0), (0, 0, 1), (2, 0, 1, 0, 2)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_pass_runs_once_in_order_and_alone_on_its_place(name, places, training):
    stages = range(len(places))
    chain = [(s, "F") for s in stages] + [(s, "B") for s in reversed(stages) if training]
    costs = {task: 1 + 0.37 * i for i, task in enumerate(chain)}
    for count in (1, 2, 3, 7):
        spans = simulate(build(name, places, training), count, costs).spans
        by_work = {(x.stage, x.phase, x.micro_batch): x for x in spans}
        assert len(spans) == len(by_work) == count * len(chain)
        for number, (first, second) in itertools.product(range(count), itertools.pairwise(chain)):
            assert by_work[(*first, number)].end <= by_work[(*second, number)].start
        for task, number in itertools.product(chain, range(count - 1)):
            assert by_work[(*task, number)].end <= by_work[(*task, number + 1)].start
        for a, b in itertools.combinations(spans, 2):
            if name == "sequential" or places[a.stage] == places[b.stage]:
                assert a.end <= b.start or b.end <= a.start


@pytest.mark.parametrize("stages, count", [(1, 3), (2, 8), (4, 1), (4, 3), (4, 32)])
def test_idle_shares_and_peaks_are_the_known_ones(stages, count):
    runs = {name: simulate(build(name, range(stages), True), count) for name in SCHEDULES}
    behind = [stages - 1 - stage for stage in range(stages)]
    assert runs["interleaved"].idle_share == pytest.approx((stages - 1) / (count + stages - 1))
    assert runs["grouped"].idle_share >= runs["interleaved"].idle_share - 1e-12
    assert runs["sequential"].idle_share == pytest.approx(1 - 1 / stages)
    assert runs["interleaved"].peak_activations == tuple(min(n + 1, count) for n in behind)
    assert runs["grouped"].peak_activations == tuple(min(2 * n + 1, count) for n in behind)
    assert runs["sequential"].peak_activations == (1,) * stages


def test_without_training_nothing_is_held_and_stages_overlap():
    for name in ("grouped", "interleaved"):
        run = simulate(build(name, range(3), False), 5)
        assert (run.time, run.peak_activations) == (7, (1, 1, 1))


def test_the_printed_table():
    assert table(build("Interleaved", (0, 1), True), 3).splitlines() == [
        "stage 0  F0 F1 .  B0 F2 B1 .  B2",
        "stage 1  .  F0 B0 F1 B1 F2 B2 .",
        "idle 25%; micro-batches held at once: 2, 1",
    ]
    assert table(build("sequential", (0, 1, 0), False), 1).splitlines()[:3] == [
        "stage 0 on 0  F0 .  .",
        "stage 1 on 1  .  F0 .",
        "stage 2 on 0  .  .  F0",
    ]


@pytest.mark.parametrize(
    "slots, complaint",
    [
        ("0F0", "0 slots for the forward pass of stage 1"),
        ("0F0 1F0 1B0", "0 slots for the backward pass of stage 0"),
        ("0F0 1F0 1F1", "2 slots for the forward pass of stage 1"),
        ("0F0 1F0 2F0", "stage 2, but no such stage"),
        ("1F0 0F0", "forward pass of stage 1 before the forward pass of stage 0"),
        ("0F1 1F0", "forward pass of stage 1 before the forward pass of stage 0"),
        ("0F0 1F0 1B1 0B0", "backward pass of stage 0 before the backward pass of stage 1"),
        ("0F-1 1F0", "negative delay"),
    ],
)
def test_a_wrong_timetable_is_refused_by_its_slot(slots, complaint):
    parsed = tuple(Slot(int(text[0]), text[1], int(text[2:])) for text in slots.split())
    with pytest.raises(UserError, match=complaint):
        validate(Timetable("mine", parsed, (0, 1)))


def test_wrong_names_places_and_counts_are_refused():
    with pytest.raises(UserError, match="Did you mean 'interleaved'"):
        timetable.check_name("interleave")
    with pytest.raises(UserError, match="at least one stage"):
        build("grouped", (), True)
    with pytest.raises(UserError, match="at least 1 micro-batch"):
        simulate(build("grouped", (0,), True), 0)
