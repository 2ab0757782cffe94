"""Pipeline schedules as plain data: the executor, the checks and the printout read one value.

A schedule is one *round* of slots, repeated until every micro-batch is through. A slot with delay
`d` works on micro-batch `round - d`, if there is one. Each place does its own slots in the listed
order and starts each as soon as its input exists; no barrier lies between rounds. So a timetable
does not depend on the number of micro-batches, and a loop can follow it.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshipu.errors import UserError, suggest

Phase = Literal["F", "B"]
# A stage's forward or backward pass.
Task = tuple[int, Phase]

SCHEDULES = ("grouped", "interleaved", "sequential")


class Slot(NamedTuple):
    """A stage's forward or backward pass, on the micro-batch that entered `delay` rounds ago."""

    stage: int
    phase: Phase
    delay: int

    @property
    def task(self) -> Task:
        return self.stage, self.phase


@dataclass(frozen=True)
class Timetable:
    """A schedule for some stages.

    Attributes:
        name: The schedule's name.
        slots: One round. Each slot comes after those of the same round whose results it needs.
        places: Where each stage runs. Stages may share a place, and then take turns.
        exclusive: Whether only one slot runs at a time, over all places.
    """

    name: str
    slots: tuple[Slot, ...]
    places: tuple[int, ...]
    exclusive: bool = False

    @property
    def tasks(self) -> list[Task]:
        """What one micro-batch goes through, in order. Each task may use all earlier ones."""
        return _tasks(len(self.places), any(slot.phase == "B" for slot in self.slots))

    @property
    def depth(self) -> int:
        """The longest delay: `n` micro-batches take `n + depth` rounds."""
        return max(slot.delay for slot in self.slots)

    def work(self, micro_batches: int) -> Iterator[tuple[Slot, int]]:
        """Each slot that has work, with its micro-batch, round after round."""
        for number, slot in itertools.product(range(micro_batches + self.depth), self.slots):
            if 0 <= number - slot.delay < micro_batches:
                yield slot, number - slot.delay


def check_name(name: object) -> str:
    """Returns a schedule's name in lower case, or raises UserError."""
    if not isinstance(name, str) or name.lower() not in SCHEDULES:
        raise UserError(
            f"There is no schedule {name!r}.{suggest(str(name), SCHEDULES)} "
            f"The schedules are: {', '.join(SCHEDULES)}."
        )
    return name.lower()


def build(name: str, places: Sequence[int], training: bool) -> Timetable:
    """Makes one of the `SCHEDULES`. Without `training` it has only forward passes.

    Grouped has all stages go forward together, then backward together. Interleaved sends each
    micro-batch back as early as it can, and so keeps about half as many activations. Sequential
    finishes one micro-batch before it starts the next.
    """
    name, last = check_name(name), len(places) - 1

    def delay(stage: int, phase: Phase) -> int:
        if name == "grouped":
            return stage if phase == "F" else 2 * last - stage
        return last - stage if name == "interleaved" and phase == "B" else 0

    slots = [Slot(*task, delay(*task)) for task in _tasks(len(places), training)]
    if name == "interleaved":
        # A place with two stages then does the first one's backward pass while it waits.
        slots.sort(key=lambda slot: slot.stage)
    timetable = Timetable(name, tuple(slots), tuple(places), exclusive=name == "sequential")
    validate(timetable)
    return timetable


def _tasks(stages: int, training: bool) -> list[Task]:
    forward: list[Task] = [(stage, "F") for stage in range(stages)]
    backward: list[Task] = [(stage, "B") for stage in reversed(range(stages))]
    return forward + backward if training else forward


def validate(timetable: Timetable) -> None:
    """Raises UserError unless every pass runs once, and after the one whose result it needs.

    Each slot then waits only for slots that `Timetable.work` lists before it, so no number of
    micro-batches can deadlock.
    """
    title = f"Schedule {timetable.name!r}"
    if not timetable.places or min(timetable.places) < 0:
        raise UserError(f"{title} needs a place, 0 or more, for each of at least one stage.")
    tasks, counts = timetable.tasks, collections.Counter(slot.task for slot in timetable.slots)
    for task in (*counts, *tasks):
        if task not in tasks:
            raise UserError(f"{title} has a slot for {_words(task)}, but no such stage or pass.")
        if counts[task] != 1:
            raise UserError(f"{title} has {counts[task]} slots for {_words(task)}. It needs one.")
    turns = {slot.task: (slot.delay, position) for position, slot in enumerate(timetable.slots)}
    if turns[tasks[0]][0] < 0:
        raise UserError(f"{title} gives {_words(tasks[0])} a negative delay.")
    for earlier, later in itertools.pairwise(tasks):
        if turns[later] < turns[earlier]:
            raise UserError(
                f"{title} runs {_words(later)} before {_words(earlier)}, whose result it needs. "
                "Give it a longer delay, or the same delay and a later slot."
            )


def _words(task: Task) -> str:
    passes = {"F": "forward", "B": "backward"}
    return f"the {passes.get(task[1], repr(task[1]))} pass of stage {task[0]}"


class Span(NamedTuple):
    """When one stage does one pass on one micro-batch."""

    stage: int
    phase: Phase
    micro_batch: int
    start: float
    end: float


class Simulation(NamedTuple):
    """What following a timetable takes, if transfers are free.

    Attributes:
        spans: All the work, in the order of `Timetable.work`.
        time: When the last of it ends.
        idle_share: The share of that time for which the average place waits.
        peak_activations: For each stage, the most micro-batches whose activations it holds at once.
    """

    spans: tuple[Span, ...]
    time: float
    idle_share: float
    peak_activations: tuple[int, ...]


def simulate(
    timetable: Timetable, micro_batches: int, costs: Mapping[Task, float] | None = None
) -> Simulation:
    """Follows a timetable. A task takes the time that `costs` gives, or else 1."""
    validate(timetable)
    if micro_batches < 1:
        raise UserError(f"A pipeline needs at least 1 micro-batch, not {micro_batches}.")
    tasks, places, costs = timetable.tasks, timetable.places, costs or {}
    needs = dict(zip(tasks[1:], tasks))
    ends: dict[tuple[Task | None, int], float] = {}
    free: dict[int, float] = collections.defaultdict(float)
    held, peaks, spans = [0] * len(places), [0] * len(places), []
    for slot, number in timetable.work(micro_batches):
        stage, phase = task = slot.task
        worker = 0 if timetable.exclusive else places[stage]
        start = max(free[worker], ends.get((needs.get(task), number), 0))
        free[worker] = ends[task, number] = start + costs.get(task, 1)
        spans.append(Span(stage, phase, number, start, free[worker]))
        held[stage] += phase == "F"
        peaks[stage] = max(peaks[stage], held[stage])
        held[stage] -= phase == "B" or (stage, "B") not in needs
    time, busy = max(free.values()), sum(span.end - span.start for span in spans)
    idle_share = 1 - busy / (time * len(set(places))) if time else 0.0
    return Simulation(tuple(spans), time, idle_share, tuple(peaks))


def table(timetable: Timetable, micro_batches: int) -> str:
    """Draws a row for each stage, in which `F2` is the forward pass on micro-batch 2."""
    run = simulate(timetable, micro_batches)
    rows = [["."] * int(run.time) for _ in timetable.places]
    for span in run.spans:
        rows[span.stage][int(span.start)] = f"{span.phase}{span.micro_batch}"
    labels = [
        f"stage {stage}" + ("" if timetable.places == tuple(range(len(rows))) else f" on {place}")
        for stage, place in enumerate(timetable.places)
    ]
    margin, width = max(map(len, labels)), len(f"F{micro_batches - 1}")
    lines = [
        f"{label:<{margin}}  {' '.join(cell.ljust(width) for cell in row)}".rstrip()
        for label, row in zip(labels, rows)
    ]
    peaks = ", ".join(map(str, run.peak_activations))
    return "\n".join([*lines, f"idle {run.idle_share:.0%}; micro-batches held at once: {peaks}"])
