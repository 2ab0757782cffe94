"""Runs the executions of `fit`, `evaluate` and `predict`, and calls asynchronous callbacks."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from meshipu.compat.internals import eager
from meshipu.compat.internals.keras import models
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedQueue
from meshipu.ipu.keras._models.batches import Feed
from meshipu.ipu.keras._models.program import Execution
from meshipu.ipu.keras._models.setup import PREDICT, Setup

_POLL_SECONDS = 0.02

# Calls a batch hook: it takes "begin" or "end", the step within the execution, and the logs.
Hooks = Callable[[str, int, Any], None]
# The hooks of the execution that is about to start, if they are asynchronous.
hooks: contextvars.ContextVar[Hooks | None] = contextvars.ContextVar("hooks", default=None)


class Function:
    """A model's `train_function`, or one of the other two, until it is compiled again.

    Args:
        model: The model.
        stock: Keras's own, which `train_on_batch` and the like go on using.
    """

    def __init__(self, model: Any, stock: Callable[[Any], Any]) -> None:
        self._model, self._stock = model, stock
        self._programs: list[tuple[Any, _Program]] = []

    def __call__(self, feed: Any) -> Any:
        if not isinstance(feed, Feed):
            return self._stock(feed)
        listener = hooks.get()
        hooks.set(None)
        key = feed.setup, feed.iterator.element_spec
        program = next((program for other, program in self._programs if other == key), None)
        if program is None:
            program = _Program(self._model, feed.setup)
            self._programs.append((key, program))
        results = program.run(feed, listener)
        models.count_steps(self._model, feed.setup.mode, feed.steps)
        return results


class _Program:
    def __init__(self, model: Any, setup: Setup) -> None:
        self._strategy, self._setup = model.distribute_strategy, setup
        self._outfeed = None
        if setup.mode == PREDICT or setup.is_asynchronous:
            self._outfeed = IPUOutfeedQueue(**setup.options.outfeed)
        self._function = tf.function(Execution(model, setup, self._outfeed).trace)

    def run(self, feed: Feed, listener: Hooks | None) -> Any:
        def execute() -> Any:
            return self._strategy.run(self._function, (feed.iterator, tf.constant(feed.steps)))

        if self._outfeed is None:
            return execute()
        taken: list[Any] = []
        try:
            if listener:
                logs = self._reporting(execute, listener, taken)
            else:
                logs = execute()
                taken.append(self._outfeed.dequeue())
        except BaseException:
            _ = self._outfeed.deleter
            raise
        return tf.nest.map_structure(self._rows, *taken) if feed.setup.mode == PREDICT else logs

    def _rows(self, *parts: Any) -> Any:
        """Joins entries, then replicas, then a batch's rows: the order of the data."""
        x = tf.concat(parts, 0)
        return tf.reshape(x, [-1, *x.shape[2 + (self._setup.replicas > 1) :]])

    def _reporting(self, execute: Callable[[], Any], listener: Hooks, taken: list[Any]) -> Any:
        """Every hook has been called when it returns. Their errors are raised here."""
        done = threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1, "callbacks") as pool:
            reported = pool.submit(self._report, listener, done, taken)
            try:
                logs = execute()
            finally:
                done.set()
        reported.result()
        return logs

    def _report(self, listener: Hooks, done: threading.Event, taken: list[Any]) -> None:
        assert self._outfeed
        eager.wait_for_run.set(done.wait)
        replicas, step, is_last = self._setup.replicas, 0, False
        while not is_last:
            is_last = done.wait(_POLL_SECONDS)
            entries = self._outfeed.dequeue()
            columns = [x.numpy() for x in tf.nest.flatten(entries)]
            if columns and len(columns[0]):
                taken.append(entries)
            for entry in zip(*columns):
                for own in zip(*entry) if replicas > 1 else [entry]:
                    logs = tf.nest.pack_sequence_as(entries, own)
                    listener("begin", step, None)
                    listener(
                        "end", step, {"outputs": logs} if self._setup.mode == PREDICT else logs
                    )
                step += 1
