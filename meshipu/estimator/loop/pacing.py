"""Sizes each host call so that it ends on every step that matters, and reports what it did."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.estimator.loop.events import EventFile
from meshipu.estimator.loop.notes import Stride

# Long enough to hide the cost of a call, and short enough to answer Ctrl-C.
_CALL_SECONDS = 0.5
_MOST_STEPS = 1000


class Progress(NamedTuple):
    """One host call of training.

    Attributes:
        step: The global step that it reached.
        loss: That step's loss, from before its update.
        steps: How many steps the call took.
        seconds: How long it took.
    """

    step: int
    loss: float
    steps: int
    seconds: float


class Request(NamedTuple):
    """The arguments of one call of `train`."""

    input_fn: Callable[..., Any]
    hooks: Sequence[tf.train.SessionRunHook]
    steps: int | None
    max_steps: int | None
    listeners: Sequence[tf.train.CheckpointSaverListener]
    on_progress: Callable[[Progress], object] | None


class Pacer(tf.train.SessionRunHook):
    """Stops training at its last step, writes summaries, logs, and calls `on_progress`.

    Args:
        periods: A host call ends on each multiple of these steps, besides the config's.

    Attributes:
        last_step: Where training is to stop. It is known after `start`.
    """

    def __init__(
        self,
        config: Any,
        spec: tf.estimator.EstimatorSpec,
        stride: Stride,
        periods: Sequence[int | None],
        request: Request,
        events: EventFile,
        logger: logging.Logger,
    ) -> None:
        self._config, self._spec, self._stride, self._request = config, spec, stride, request
        self._periods = config.log_step_count_steps, config.save_summary_steps, *periods
        self._events, self._logger = events, logger
        self._limit = stride.steps or 1

    def begin(self) -> None:
        self._loss_summary = None
        self._global_step = tf.train.get_global_step()
        if not any(x.op.name == "loss" for x in tf.get_collection(tf.GraphKeys.SUMMARIES)):
            self._loss_summary = tf.summary.scalar("loss", self._spec.loss)

    def start(self, session: tf.Session) -> None:
        self._step = self._summarized = int(session.run(self._global_step))
        # A warm start or a hook may have set the step, so only now is the last one known.
        steps = self._request.steps
        self.last_step = self._step + steps if steps else self._request.max_steps
        # Tells TensorBoard to drop what a killed run wrote beyond its last checkpoint.
        self._events.add(session_log={"status": "START"}, step=self._step + 1)

    @property
    def is_done(self) -> bool:
        return self.last_step is not None and self._step >= self.last_step

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        choose = self._stride.choose
        steps = self._steps_to_take() if choose else self._limit
        fetches = {"loss": self._spec.loss}
        # Since the last summary, because another hook may take steps of its own.
        period, summary = self._config.save_summary_steps, self._spec.scaffold.summary_op
        self._summarizes = self._is_due(period, self._summarized, self._step + steps)
        # A session prepares the whole step again for each new set of fetches, which takes seconds.
        if self._summarizes or (period and self._is_only_the_loss(summary)):
            fetches["summary"] = summary
        self._started = time.perf_counter()
        return tf.train.SessionRunArgs(fetches, choose(steps) if choose else None)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        seconds = time.perf_counter() - self._started
        before, self._step = self._step, int(run_context.session.run(self._global_step))
        progress = Progress(
            self._step, float(run_values.results["loss"]), self._step - before, seconds
        )
        rate = progress.steps / seconds
        if self._stride.steps is None:
            self._limit = min(max(1, int(rate * _CALL_SECONDS)), _MOST_STEPS)
        if self.is_done:
            run_context.request_stop()
        if not math.isfinite(progress.loss):  # The checkpoint hook is about to stop the run.
            return
        if self._summarizes:
            summary = tf.Summary.FromString(run_values.results["summary"])
            summary.value.add(tag="global_step/sec", simple_value=rate)
            self._events.add(summary=summary, step=self._step)
            self._summarized = self._step
        if self._is_due(self._config.log_step_count_steps, before, self._step):
            text = "Step %d: loss %.6g, %.3g steps a second."
            self._logger.info(text, self._step, progress.loss, rate)
        if self._request.on_progress:
            self._request.on_progress(progress)

    def _steps_to_take(self) -> int:
        gaps = [period - self._step % period for period in self._periods if period]
        if self.last_step is not None:
            gaps.append(self.last_step - self._step)
        return min([self._limit, *gaps])

    def _is_only_the_loss(self, summary: Any) -> bool:
        merged = list(summary.op.inputs) if tf.is_symbolic_tensor(summary) else []
        return len(merged) == 1 and merged[0] is self._loss_summary

    def _is_due(self, period: int | None, before: int, after: int) -> bool:
        is_last = self.last_step is not None and after >= self.last_step
        return bool(period and (after // period > before // period or is_last))
