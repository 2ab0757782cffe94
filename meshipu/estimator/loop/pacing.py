"""Sizes each host call so that it ends on every step that matters, and reports what it did."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.estimator.loop.evaluation import Evaluate, Evaluation
from meshipu.estimator.loop.events import EventFile
from meshipu.estimator.loop.notes import Note, Stride

# Long enough to hide the cost of a call, and short enough to answer Ctrl-C.
_CALL_SECONDS = 0.5
_MOST_STEPS = 1000


class Progress(NamedTuple):
    """One host call of training.

    Attributes:
        step: The global step that it reached.
        loss: That step's loss, from before its update.
        steps: How many steps the call took.
        seconds: How long it took, without any evaluation.
        metrics: `gradient_norm`, if the step is logged, summarized or evaluated and the model is
            a named one. `eval_loss` and the like, if it is evaluated.
        tokens: How many the call took, if the model is a language model.
    """

    step: int
    loss: float
    steps: int
    seconds: float
    metrics: Mapping[str, float] = MappingProxyType({})
    tokens: int | None = None


class Request(NamedTuple):
    """The arguments of one call of `train`."""

    input_fn: Callable[..., Any]
    hooks: Sequence[tf.train.SessionRunHook]
    steps: int | None
    max_steps: int | None
    listeners: Sequence[tf.train.CheckpointSaverListener]
    on_progress: Callable[[Progress], object] | None
    evaluate: Evaluate | None = None
    eval_every: int | None = None


class Pacer(tf.train.SessionRunHook):
    """Stops training at its last step, evaluates, writes summaries, logs, and calls `on_progress`.

    Args:
        save_every: A host call ends on each multiple of this step, as of the config's periods.

    Attributes:
        last_step: Where training is to stop. It is known after `start`.
    """

    def __init__(
        self,
        config: Any,
        spec: tf.estimator.EstimatorSpec,
        note: Note,
        save_every: int | None,
        request: Request,
        evaluation: Evaluation | None,
        events: EventFile,
        logger: logging.Logger,
    ) -> None:
        self._config, self._spec, self._note, self._request = config, spec, note, request
        self._reports = config.log_step_count_steps, config.save_summary_steps, request.eval_every
        self._periods = *self._reports, save_every, *note.periods
        self._evaluation, self._events, self._logger = evaluation, events, logger
        self._stride = note.stride or Stride()
        self._limit = self._stride.steps or 1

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
        feeds = dict(choose(steps) if choose else {})
        self._measures = any(self._is_due(x, self._step, self._step + steps) for x in self._reports)
        if gauge := self._note.gradient_norm:
            fetches["gradient_norm"], feeds[gauge.wanted] = gauge.value, self._measures
        self._started = time.perf_counter()
        return tf.train.SessionRunArgs(fetches, feeds)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        seconds = time.perf_counter() - self._started
        before, self._step = self._step, int(run_context.session.run(self._global_step))
        loss, steps = float(run_values.results["loss"]), self._step - before
        rate = steps / seconds
        if self._stride.steps is None:
            self._limit = min(max(1, int(rate * _CALL_SECONDS)), _MOST_STEPS)
        if self.is_done:
            run_context.request_stop()
        if not math.isfinite(loss):  # The checkpoint hook is about to stop the run.
            return
        if self._summarizes:
            summary = tf.Summary.FromString(run_values.results["summary"])
            summary.value.add(tag="global_step/sec", simple_value=rate)
            self._events.add(summary=summary, step=self._step)
            self._summarized = self._step
        metrics = {}
        if self._measures and self._note.gradient_norm:
            metrics["gradient_norm"] = float(run_values.results["gradient_norm"])
        evaluates = self._is_due(self._request.eval_every, before, self._step)
        if self._evaluation and evaluates:
            metrics |= self._evaluation(run_context.session, self._step)
        if metrics and self._config.save_summary_steps and (self._summarizes or evaluates):
            self._events.add_scalars(self._step, metrics)
        tokens = self._note.tokens and self._note.tokens * steps
        progress = Progress(self._step, loss, steps, seconds, metrics, tokens)
        if (period := self._config.log_step_count_steps) and (
            evaluates or self._is_due(period, before, self._step)
        ):
            self._log(progress)
        if self._request.on_progress:
            self._request.on_progress(progress)

    def _log(self, progress: Progress) -> None:
        values = {"loss": progress.loss, **progress.metrics}
        parts = [f"{name.replace('_', ' ')} {value:.6g}" for name, value in values.items()]
        rates = f"{progress.steps / progress.seconds:.3g} steps"
        if progress.tokens:
            rates += f" and {progress.tokens / progress.seconds:,.0f} tokens"
        elif size := self._note.details.get("batch_size"):
            rates += f" and {size * progress.steps / progress.seconds:,.0f} examples"
        self._logger.info("Step %d: %s, %s a second.", progress.step, ", ".join(parts), rates)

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
