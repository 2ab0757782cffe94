"""Evaluates the weights of a running training session.

They reach the evaluation as a passing checkpoint. So it needs no ops in training's graph, whose
numbers it cannot change, and each process writes and reads only its own slices.
"""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import writing
from meshipu.checkpoint.files import BASENAME, Checkpoint
from meshipu.checkpoint.record import Record, to_json
from meshipu.checkpoint.restoring import CheckedSaver
from meshipu.compat.internals import savers
from meshipu.errors import UserError
from meshipu.paths import AnyPath, remove

# Maps a checkpoint's path to results by name.
Evaluate = Callable[[str], Mapping[str, Any]]

PREFIX = "eval_"
_FOLDER = ".evaluating"
_NOT_METRICS = ("examples", "global_step", "step")


class Evaluation:
    """Make it while training's graph can still grow.

    Args:
        folder: The model folder, which every process can reach.
        saver: Training's.
        unneeded: The names of variables that only training has.
    """

    def __init__(
        self,
        evaluate: Evaluate,
        folder: AnyPath,
        saver: Any,
        record: Record,
        unneeded: Collection[str],
    ) -> None:
        self._evaluate, self._folder = evaluate, folder / _FOLDER
        self._record = dataclasses.replace(record, dimensions={})  # It lacks some variables.
        if unneeded and isinstance(saver, CheckedSaver):
            names = set(unneeded)
            needed = [x for x in tf.global_variables() if x.op.name not in names]
            saver = tf.train.Saver(needed, sharded=True, builder=savers.SpreadingBuilder())
        self._saver = saver
        self._clear()  # What a killed run has left.

    def __call__(self, session: tf.Session, step: int) -> dict[str, float]:
        """Returns the results that are single numbers, each under `PREFIX` and its name."""
        checkpoint = Checkpoint(self._folder / f"{BASENAME}-{step}")
        try:
            with writing("the weights to evaluate", self._folder.parent):
                self._folder.mkdir(exist_ok=True)
                self._saver.save(
                    session, str(checkpoint), write_meta_graph=False, write_state=False
                )
                record = to_json(dataclasses.replace(self._record, step=step))
                checkpoint.record.write_text(record, encoding="utf-8")
            results = self._evaluate(str(checkpoint))
        finally:
            self._clear()
        if not isinstance(results, Mapping):
            raise UserError(f"`evaluate` returned {results!r}, not a dict of results.")
        return {
            f"{PREFIX}{name}": float(value)
            for name, value in results.items()
            if name not in _NOT_METRICS and isinstance(value, numbers.Real)
        }

    def _clear(self) -> None:
        with contextlib.suppress(OSError):
            remove(self._folder)
