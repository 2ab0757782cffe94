"""Follows a timetable: one loop over its rounds, in which each slot is a branch.

The graph's size does not depend on the number of micro-batches. A slot starts when the one before
it on the same devices has ended, and nothing else holds it back, so rounds overlap.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.control import Evaluate, flatten, regroup
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.timetable import Task
from meshipu.ir.types import Value
from meshipu.runtime import control_flow
from meshipu.runtime.functions import Slices, Tensor, spec


def emit_pipeline(
    op: ops.Pipeline,
    instruction: Instruction,
    inputs: list[Slices],
    evaluate: Evaluate,
    places: Sequence[Sequence[str]],
) -> list[Slices]:
    return _Pipeline(op, instruction, inputs, evaluate, places).emit()


class _Pipeline:
    """The loop's state holds the round, a token for each baton, the carried values and parcels.

    A *parcel* holds what one task sends another, by reference. If the receiver works on that
    micro-batch n rounds later, the parcel moves along a queue of n loop variables.
    """

    def __init__(
        self,
        op: ops.Pipeline,
        instruction: Instruction,
        inputs: list[Slices],
        evaluate: Evaluate,
        places: Sequence[Sequence[str]],
    ) -> None:
        self._timetable, self._work = op.timetable, op.work
        self._evaluate, self._size = evaluate, len(inputs[0])
        self._devices = [places[place] for place in self._timetable.places]
        self._count = tf.reshape(inputs[0][0], [])
        self._initial = inputs[1 : 1 + len(instruction.outputs)]
        self._captures = dict(zip(instruction.inputs, inputs))
        self._delays = {slot.task: slot.delay for slot in self._timetable.slots}

    def emit(self) -> list[Slices]:
        start = control_flow.token([control_flow.barrier(self._initial, "start")])
        state = {
            "round": tf.constant(0),
            "free": {self._baton(stage): start for stage in range(len(self._devices))},
            "carried": [list(slices) for slices in self._initial],
            "queues": {
                (sender, receiver): [
                    self._no_parcel(sender[0])
                    for _ in range(self._delays[receiver] - self._delays[sender])
                ]
                for sender, work in self._work.items()
                for receiver in work.sends
            },
        }
        rounds = self._count + self._timetable.depth

        def unflatten(flat: Sequence[Tensor]) -> Any:
            return tf.nest.pack_sequence_as(state, list(flat))

        final = control_flow.while_loop(
            lambda *flat: unflatten(flat)["round"] < rounds,
            lambda *flat: tf.nest.flatten(self._round(unflatten(flat))),
            tf.nest.flatten(state),
            # The first stage may be this many rounds ahead of the last.
            parallel_iterations=2 * len(self._devices) + 2,
            name="pipeline",
        )
        return list(unflatten(final)["carried"])

    def _baton(self, stage: int) -> int:
        """Slots that share a baton take turns."""
        return 0 if self._timetable.exclusive else int(self._timetable.places[stage])

    def _round(self, state: Any) -> Any:
        for slot in self._timetable.slots:
            with tf.name_scope(f"stage_{slot.stage}_{slot.phase}"):
                self._slot(slot.task, state)
        return {**state, "round": state["round"] + 1}

    def _slot(self, task: Task, state: Any) -> None:
        """Emits one slot, and updates `state` in place."""
        work, (stage, _) = self._work[task], task
        baton, first_device = self._baton(stage), self._devices[stage][0]
        with tf.device(first_device), tf.control_dependencies([state["free"][baton]]):
            index = state["round"] - self._delays[task]
            active = tf.logical_and(index >= 0, index < self._count)
        carried = [state["carried"][position] for position in work.carried]
        incoming = [
            (self._work[sender].sends[task], queue.pop(0))
            for (sender, receiver), queue in state["queues"].items()
            if receiver == task
        ]

        def run() -> list[Tensor]:
            given = {**self._captures}
            given.update(zip(work.block.parameters, [[index] * self._size, *carried]))
            for values, parcel in incoming:
                given.update(zip(values, self._unpack(stage, parcel, values)))
            results = self._evaluate(work.block, given)
            made = dict(zip(work.block.results, results))
            parcels = [self._pack(stage, [made[x] for x in v]) for v in work.sends.values()]
            with tf.device(first_device):
                done = control_flow.token(flatten(results))
            return [done, *flatten(results[: len(carried)]), *flatten(parcels)]

        def skip() -> list[Tensor]:
            parcels = [self._no_parcel(stage) for _ in work.sends]
            with tf.device(first_device):
                return [control_flow.token([]), *flatten(carried), *flatten(parcels)]

        state["free"][baton], *flat = control_flow.cond(active, run, skip)
        results = [list(slices) for slices in regroup(flat, self._size)]
        for position, slices in zip(work.carried, results):
            state["carried"][position] = slices
        for receiver, parcel in zip(work.sends, results[len(carried) :]):
            state["queues"][task, receiver].append(parcel)

    def _no_parcel(self, stage: int) -> list[Tensor]:
        parcel = []
        for device in self._devices[stage]:
            with tf.device(device):
                parcel.append(tf.raw_ops.OptionalNone())
        return parcel

    def _pack(self, stage: int, values: Sequence[Slices]) -> list[Tensor]:
        parcel = []
        for device, tensors in zip(self._devices[stage], zip(*values)):
            with tf.device(device):
                parcel.append(tf.raw_ops.OptionalFromValue(components=tensors))
        return parcel

    def _unpack(self, stage: int, parcel: Slices, values: Sequence[Value]) -> list[Slices]:
        types = [spec(x).dtype for x in values]
        contents = []
        for device, tensor in zip(self._devices[stage], parcel):
            with tf.device(device):
                contents.append(
                    tf.raw_ops.OptionalGetValue(
                        optional=tensor, output_types=types, output_shapes=[None] * len(types)
                    )
                )
        return list(zip(*contents))
