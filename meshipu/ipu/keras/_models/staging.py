"""Sorts the ops of a model into stages while its own `call` makes them.

The model is not taken apart, so masks, losses and Python's branches work as without stages.
"""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.keras import models
from meshipu.ipu._core.markers import Region
from meshipu.ipu.keras._models import calls
from meshipu.ipu.keras._models.assignment import Step

_current: contextvars.ContextVar["Staging | None"] = contextvars.ContextVar("staging", default=None)


class Stage:
    """The ops of one stage. Those of others may have been made in between."""

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def __contains__(self, op: Any) -> bool:
        return any(op in region for region in self.regions)


class _Frame:
    """One call of a model that is split."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.waiting = collections.defaultdict(list)
        for position, step in reversed(list(enumerate(steps))):
            self.waiting[id(step.call.layer)].append(position)


class Staging:
    """Ops go to the first stage before the model is called, and to the last one afterwards."""

    def __init__(self, model: Any, steps: Sequence[Step], count: int, is_inline: bool) -> None:
        self.stages = [Stage() for _ in range(count)]
        self._model, self._steps, self._is_inline = model, steps, is_inline
        self._graph, self._stage = tf.get_default_graph(), -1
        # None stands for a layer that is not split.
        self._frames: list[_Frame | None] = []

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        token, other = _current.set(self), calls.on_stage.set(self._stage_opens)
        self._switch(0)
        try:
            yield
        finally:
            _current.reset(token)
            calls.on_stage.reset(other)
        self.stages[self._stage].regions[-1].close()

    def call(self, layer: Any, run: Callable[[], Any]) -> Any:
        if not self._frames and layer is self._model:
            result = self._inside(_Frame(self._steps), run)
            self._switch(len(self.stages) - 1)
            return result
        frame = self._frames[-1] if self._frames else None
        if frame is None or not frame.waiting[id(layer)] or not self._is_at_top():
            return self._inside(None, run)
        position = frame.waiting[id(layer)].pop()
        step = frame.steps[position]
        self._switch(step.stage)
        result = self._inside(_Frame(step.inner) if step.inner else None, run)
        self._expect(frame.steps[position + 1 :])
        return result

    def _inside(self, frame: _Frame | None, run: Callable[[], Any]) -> Any:
        self._frames.append(frame)
        self._expect(frame.steps if frame else ())
        try:
            return run()
        finally:
            self._frames.pop()

    def _expect(self, steps: Sequence[Step]) -> None:
        """The bare ops in a subclass come unannounced. The engine delays those that are early."""
        bare = itertools.takewhile(lambda step: models.is_op(step.call.layer), steps)
        self._switch(min((step.stage or 0 for step in bare), default=None))

    def _stage_opens(self, stage: int) -> None:
        if self._is_inline and self._frames and self._frames[-1] and stage < len(self.stages):
            self._switch(stage)

    def _is_at_top(self) -> bool:
        """A branch or a loop is one op, and a model that is being built makes none that run."""
        return not tf.executing_eagerly() and tf.get_default_graph() is self._graph

    def _switch(self, stage: int | None) -> None:
        if stage is not None and stage != self._stage and self._is_at_top():
            if self._stage >= 0:
                self.stages[self._stage].regions[-1].close()
            self.stages[stage].regions.append(Region())
            self._stage = stage


def call_layer(stock: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has to be told of each call of a layer."""
    if (staging := _current.get()) is None:
        return stock(layer, *args, **kwargs)
    return staging.call(layer, lambda: stock(layer, *args, **kwargs))
