"""Records what each device does in a step, and writes it in the trace format of Perfetto."""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.backends.bridge import hosts
from meshipu.backends.tensorflow.labels import Label, Labels
from meshipu.estimator.loop.notes import Note, NoteHook
from meshipu.ir import ops
from meshipu.runtime import servers
from meshipu.runtime.devices import describe

_SLOT = re.compile(r"(?:^|/)stage_(\d+)_([FB])(?:_\d+)?/")
_KERNEL = re.compile(r" = (\w+)\(")
# These only steer the run, wait, or hand on a tensor that exists.
_BOOKKEEPING = frozenset(
    "Const Enter Exit Identity IdentityN LoopCond Merge NextIteration NoOp OptionalFromValue "
    "OptionalGetValue OptionalNone Placeholder Switch VarHandleOp VarIsInitializedOp "
    "_Arg _DeviceArg _DeviceRetval _HostRecv _HostSend _Recv _Retval _Send".split()
)
_CALL = "StatefulPartitionedCall"
# In the order of a device's rows.
_ROWS = {"pass": "passes", "compute": "operations", "collective": "collectives"}


class Event(NamedTuple):
    """Something that a device did, with times in microseconds.

    Attributes:
        category: "compute" for a kernel, "collective" for one that meets other devices, or "pass"
            for a pipeline stage's work on one micro-batch.
        name: The user's operation, or a pass such as "F2".
    """

    device: str
    category: str
    name: str
    start: int
    end: int
    details: dict[str, Any]


def run_options() -> Any:
    """Asks for a trace. Workers send none at the lighter level."""
    return tf.RunOptions(trace_level="FULL_TRACE" if servers.workers() else "SOFTWARE_TRACE")


def events(metadata: Any, labels: Labels) -> list[Event]:
    """Reads the `tf.RunMetadata` of one run with `run_options`, of a graph made under `labels`."""
    return [x for stats in metadata.step_stats.dev_stats for x in _of_device(stats, labels)]


def _of_device(stats: Any, labels: Labels) -> Iterator[Event]:
    device, kernels = describe([stats.device]), []
    slots: dict[Any, dict[str, list[tuple[int, int]]]] = collections.defaultdict(dict)
    for node in stats.node_stats:
        match, label = _KERNEL.search(node.timeline_label), labels.find(node.node_name)
        if not match or match[1] in _BOOKKEEPING:
            continue
        span = node.all_start_micros, node.all_start_micros + node.all_end_rel_micros
        # The pipeline's own ops run in every round, whether the slot has work or not.
        if label and label.kind is not ops.Pipeline and (slot := _SLOT.search(node.node_name)):
            slots[slot.groups()].setdefault(node.node_name, []).append(span)
        # The kernels inside a call are listed too. Those of a collective have no label, so its
        # call stands for them.
        if match[1] != _CALL or (label and issubclass(label.kind, ops.Collective)):
            kernels.append(_kernel(device, node.node_name, match[1], label, span))
    meetings = [x for x in kernels if x.details["kernel"] == _CALL]
    for x in kernels:
        if "instruction" in x.details or not any(m.start <= x.start < m.end for m in meetings):
            yield x
    for (stage, phase), spans in slots.items():
        yield from _passes(device, int(stage), phase, list(spans.values()))


def _kernel(
    device: str, name: str, kernel: str, label: Label | None, span: tuple[int, int]
) -> Event:
    if label is None:  # Input, summaries and writes to variables.
        return Event(device, "compute", name, *span, {"kernel": kernel})
    details = {"kernel": kernel, "instruction": label.kind.name}
    if label.members:
        details |= {"kernel": "compiled block", "operations": ", ".join(label.members)}
    if issubclass(label.kind, ops.Collective):
        return Event(device, "collective", f"{label.kind.name} {label.operation}", *span, details)
    return Event(device, "compute", label.operation or label.kind.name, *span, details)


def _passes(
    device: str, stage: int, phase: str, nodes: Sequence[list[tuple[int, int]]]
) -> Iterator[Event]:
    """A node of a slot runs once for each micro-batch, unless it is in a branch or inner loop."""
    count = collections.Counter(map(len, nodes)).most_common(1)[0][0]
    for number, spans in enumerate(zip(*(sorted(own) for own in nodes if len(own) == count))):
        starts, ends = zip(*spans)
        details = {"stage": stage, "micro_batch": number}
        yield Event(device, "pass", f"{phase}{number}", min(starts), max(ends), details)


def to_json(found: Iterable[Event]) -> str:
    """Each device is a process. Events that overlap get rows of their own, as the format asks."""
    ordered = sorted(found, key=lambda event: (event.start, event.end))
    # Numbers in a name count as numbers: CPU:2 comes before CPU:10.
    devices = sorted({event.device for event in ordered}, key=lambda name: (len(name), name))
    processes = {device: number for number, device in enumerate(devices, start=1)}
    lanes: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    placed = []
    for event in ordered:
        ends = lanes[event.device, event.category]
        lane = next((i for i, end in enumerate(ends) if end <= event.start), len(ends))
        ends[lane : lane + 1] = [event.end]
        placed.append((processes[event.device], list(_ROWS).index(event.category), lane))
    # Perfetto takes a thread with its process's number for the main one, so none has that.
    threads = {row: n for n, row in enumerate(sorted(set(placed)), start=len(devices) + 1)}
    records = [_name("process", device, pid, 0) for device, pid in processes.items()]
    for (pid, kind, _), tid in threads.items():
        records.append(_name("thread", list(_ROWS.values())[kind], pid, tid))
    for event, row in zip(ordered, placed):
        when = {"ts": event.start - ordered[0].start, "dur": event.end - event.start}
        what = {"name": event.name, "cat": event.category, "args": event.details}
        records.append({"ph": "X", "pid": row[0], "tid": threads[row], **when, **what})
    return json.dumps({"traceEvents": records, "displayTimeUnit": "ms"}) + "\n"


def _name(kind: str, name: str, pid: int, tid: int) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


class TraceHook(NoteHook):
    """Has each host call take one step, and collects the `events` of those numbered in `calls`."""

    def __init__(self, labels: Labels, calls: range) -> None:
        super().__init__(Note(periods=(1,)))
        self._labels, self._calls, self._count = labels, calls, 0
        self.events: list[Event] = []

    def before_run(self, run_context: Any) -> tf.train.SessionRunArgs:
        options = run_options() if self._count in self._calls else None
        return tf.train.SessionRunArgs([], options=options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.events += events(run_values.run_metadata, self._labels)
        self._count += 1

    def to_json(self) -> str:
        return to_json(self.events)


class XlaTraceHook(NoteHook):
    """The same with XLA's own profiler. Each host's processes get numbers of their own."""

    def __init__(self, calls: range) -> None:
        super().__init__(Note(periods=(1,)))
        self._calls, self._count = calls, 0
        self._events: list[dict[str, Any]] = []

    def before_run(self, run_context: Any) -> None:
        if self._count == self._calls[0]:
            hosts.call("start_trace")

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._count == self._calls[-1]:
            for number, own in enumerate(hosts.call("stop_trace")):
                self._events += [x | {"pid": x["pid"] + number * 10**6} for x in own if "pid" in x]
        self._count += 1

    def to_json(self) -> str:
        return json.dumps({"traceEvents": self._events})
