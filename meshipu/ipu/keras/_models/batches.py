"""Deals the data of `fit`, `evaluate` or `predict` out to replicas and executions."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from meshipu.compat.internals.keras import models
from meshipu.errors import UserError
from meshipu.ipu.ipu_infeed_queue import IPUIterator, check_dataset
from meshipu.ipu.keras._models import extension
from meshipu.ipu.keras._models import setup as setups
from meshipu.ipu.keras._models.setup import Setup

_LOG = logging.getLogger("meshipu")


@dataclass
class Feed:
    """What Keras's loops get for an iterator, and hand to the model's function."""

    setup: Setup
    iterator: IPUIterator
    steps: int


class Batches(models.Epochs):
    """Keras counts the steps of one replica here, and each execution takes equally many."""

    def __init__(self, mode: str, **arguments: Any) -> None:
        if models.is_python_iterable(arguments["x"], arguments.get("y")):
            raise UserError(
                f"A {type(arguments['x']).__name__} cannot feed an IPU. Give arrays or a "
                "tf.data.Dataset, such as one from tf.data.Dataset.from_generator."
            )
        super().__init__(**arguments)
        model, source = arguments["model"], self.source
        self._owner = model
        batches = _batches(source, len(self.remaining_epochs()))
        check_dataset(source.dataset)
        self._data = _as_float32(source.dataset)
        self._setup = setups.decide(model, mode, self._data.element_spec)
        extension.of(model).asynchronous[mode] = self._setup.is_asynchronous
        replicas = self._setup.replicas
        self._steps = _steps(batches, replicas)
        self._length = _execution(models.steps_per_execution(model), self._steps, self._setup)
        if batches % replicas and batches == source.size:
            _LOG.warning(
                "The last %d of %d batches are dropped, so that %d replicas get equally many.",
                *(batches % replicas, batches, replicas),
            )
            if source.repeats:
                self._data = _first_of_each(self._data, self._steps * replicas, batches)
        self.divide(self._steps, self._length)

    def enumerate_epochs(self) -> Iterator[tuple[int, Feed]]:
        if self._setup.mode != setups.TRAIN and self._setup.replicas > 1 and self._owner.built:
            _share_statistics(self._owner)
        # An asynchronous hook saves the weights of its execution's end.
        done = math.ceil(self.steps_done / self._length) * self._length
        whole, self._first = divmod(done, self._steps)
        iterator = None
        for epoch in self.remaining_epochs()[whole:]:
            if self.ran_out:
                return
            if iterator is None or self.source.restarts:
                seen = self._first * self._setup.replicas
                data = self._data.skip(seen) if seen else self._data
                iterator = IPUIterator(data, **self._setup.options.infeed)
            yield epoch, Feed(self._setup, iterator, self._length)
            self._first = 0

    def steps(self) -> Iterator[int]:
        return iter(range(self._first, self._steps, self._length))


def _share_statistics(model: Any) -> None:
    """Each replica has its own moving averages. A write from the host gives all the first's."""
    for weight in model.non_trainable_weights:
        if isinstance(weight, tf.Variable) and not weight.trainable:
            weight.assign(weight)


def _batches(source: models.Source, epochs: int) -> int:
    """The batches of all replicas in an epoch."""
    if source.partial:
        raise UserError(
            "The number of samples must be divisible by the batch size, since an IPU program has "
            f"fixed shapes, but {source.partial} are left over. Drop them, or change batch_size."
        )
    if source.steps is None:
        raise UserError(
            "Could not infer the size of the data. You must specify the number of steps to run, "
            "with steps_per_epoch, steps or validation_steps."
        )
    needed = source.steps * (1 if source.restarts or source.repeats else epochs)
    if source.size is not None and source.size < needed:
        raise UserError(
            f"Your input does not have enough data: it has {source.size} batches, and the steps "
            f"take {needed}. Ask for fewer steps, or repeat() the dataset."
        )
    return source.steps


def _steps(batches: int, replicas: int) -> int:
    if batches < replicas:
        raise UserError(
            f"The {batches} batches are fewer than the {replicas} replicas, each of which needs "
            "one. Use smaller batches or more steps."
        )
    return batches // replicas


def _execution(wanted: int, steps: int, setup: Setup) -> int:
    """The steps in an execution."""
    length = min(wanted, steps)
    if length < wanted:
        _LOG.warning("steps_per_execution is lowered from %d to the %d steps.", wanted, steps)
    if steps % length:
        nearest = max(n for n in range(1, length) if steps % n == 0)
        raise UserError(
            f"steps_per_execution ({length}) must be a divisor of the number of batches for each "
            f"of {setup.replicas} replicas ({steps}), as {nearest} is."
        )
    if length % setup.accumulated:
        raise RuntimeError(
            f"steps_per_execution ({length}) is not divisible by "
            f"gradient_accumulation_steps_per_replica ({setup.accumulated}). Give compile() a "
            f"multiple of it that divides the {steps} steps of a replica."
        )
    return length


def _as_float32(dataset: Any) -> Any:
    def narrow(x: Any) -> Any:
        return tf.cast(x, tf.float32) if x.dtype == tf.float64 else x

    if all(x.dtype != tf.float64 for x in tf.nest.flatten(dataset.element_spec)):
        return dataset
    # Without a number beside it, an element that is a tuple would be spread.
    return dataset.enumerate().map(lambda _, element: tf.nest.map_structure(narrow, element))


def _first_of_each(dataset: Any, count: int, period: int) -> Any:
    kept = dataset.enumerate().filter(lambda number, _: number % period < count)
    return kept.map(lambda _, element: element)
