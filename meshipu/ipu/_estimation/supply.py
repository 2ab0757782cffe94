"""Feeds an estimator's on-device loop, which must know its length before it starts.

An endless dataset streams into the infeed. Any other is read one host call ahead, so that the last
call can be made as short as the input that is left, and no loop meets the end of its data.
"""

import logging
import re
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.variables import named_handle
from meshipu.errors import UserError
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.position import announce_skip, rest_of_pass
from meshipu.ipu.ipu_infeed_queue import IPUInfeedQueue
from meshipu.ipu.ipu_run_config import IPURunConfig

logger = logging.getLogger("meshipu")

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_supply",)
_ENDLESS = tf.data.experimental.INFINITE_CARDINALITY
# The dataset ops that cannot end an endless input, which is their first.
_UNENDING = re.compile(
    r"(Legacy)?(Parallel|Padded)?(Batch|Filter|FlatMap|IgnoreErrors|Interleave|Map|MapAndBatch"
    r"|Options|Prefetch|Rebatch|Shard|Shuffle|Skip|Unbatch)Dataset(V\d+)?"
)


class Supply(tf.train.SessionRunHook):
    """The one such object of a graph. In an *iteration* each replica takes one batch.

    Args:
        dataset: What the input function returned.
        options: The estimator's.
        training: Batches that cannot fill the last iterations are left out of training. Otherwise
            the last iterations are filled with repeats, which `batches` does not count.

    Attributes:
        queue: The infeed.
        iterations: The length of this host call's loop.
        batches: How many of the call's batches, over all replicas, are the input's own.
        steps: How many the coming host call is to take.
        step_iterations: The iterations that make one step.
        multiple: A loop's length must be a multiple of this.
        steps_taken: The whole steps' worth of input that the session has been given.
        positions: Where in the input the batches that are read ahead come from.
    """

    def __init__(self, dataset: tf.data.Dataset, options: IPURunConfig, training: bool) -> None:
        self._replicas, self._training = options.num_replicas, training
        self.step_iterations = self.multiple = 1
        self.element_spec = dataset.element_spec
        self.steps = options.iterations_per_loop
        position = self._position = Caller.current().position
        if position:
            dataset = position.follow_in_loop(dataset)
        tf.add_to_collection(_KEY, self)

        self.iterations = tf.placeholder(tf.int32, [], "iterations")
        self.batches = tf.placeholder(tf.int32, [], "batches")
        self._skip = tf.placeholder(tf.int64, [], "skip")
        self._call_size = tf.placeholder(tf.int64, [], "call_size")
        self.is_endless = _is_endless(dataset)

        # The infeed reads whichever dataset this variable holds.
        source = named_handle("infeed_source", tf.variant)
        held = tf.raw_ops.ReadVariableOp(resource=source, dtype=tf.variant)
        self.queue = IPUInfeedQueue(
            tf.data.experimental.from_variant(held, dataset.element_spec),
            device_ordinal=options.ordinal,
            prefetch_depth=options.prefetch_depth,
            replication_factor=options.num_replicas,
        )
        self._start_queue = self.queue.initializer

        def hold(dataset: tf.data.Dataset) -> tf.Operation:
            variant = tf.data.experimental.to_variant(dataset)
            return tf.raw_ops.AssignVariableOp(resource=source, value=variant)

        # A repeat of something that comes back empty does end, and must not pass for finished.
        checked = dataset.apply(tf.data.experimental.assert_cardinality(_ENDLESS))
        self._stream = hold(checked.skip(self._skip))
        rest = rest_of_pass(dataset, self._skip) if position and position.may_skip else dataset
        calls = tf.data.make_initializable_iterator(rest.enumerate().batch(self._call_size))
        self._start_reading = calls.initializer
        self.positions, ahead = calls.get_next()
        plain = tf.data.Options()  # Tuning it anew for each call would take longer than it saves.
        plain.autotune.enabled = plain.experimental_optimization.apply_default_optimizations = False
        self._read_ahead = hold(
            tf.data.Dataset.from_tensor_slices(ahead).repeat().with_options(plain)
        )

    @classmethod
    def current(cls) -> "Supply | None":
        """None in a graph that serves requests."""
        return next(iter(tf.get_collection(_KEY)), None)

    @property
    def steps_taken(self) -> int:
        return self._taken // self._batches_in(1)

    def choose(self, steps: int) -> dict[tf.Tensor, int]:
        """For a `Stride`. The loop's length is fed later, once it is known what input is left."""
        self.steps = steps
        return {}

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._taken, self._started = 0, False

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        if not self._started:  # Only now is it known whether this is the input last read.
            self._start(run_context.session)
        batches = self._batches_in(self.steps) if self._endless else self._read(run_context.session)
        self._taken += batches
        groups = -(-batches // (self.multiple * self._replicas))
        feeds = {self.iterations: groups * self.multiple, self.batches: batches}
        return tf.train.SessionRunArgs(None, feeds)

    def end(self, session: tf.Session) -> None:
        if not self._taken and tf.get_collection(tf.GraphKeys.EVAL_STEP):
            raise UserError(
                "The input function gave no batch to evaluate. If it has fewer examples than "
                "one batch, lower the batch size."
            )

    def _batches_in(self, steps: int) -> int:
        return steps * self.step_iterations * self._replicas

    def _start(self, session: tf.Session) -> None:
        self._started, self._endless = True, session.run(self.is_endless)
        position = self._position
        if skip := self._batches_in(position.start if position and position.is_skipping else 0):
            announce_skip(skip)
        feeds = {self._skip: skip, self._call_size: self._batches_in(self.steps)}
        session.run(self._stream if self._endless else self._start_reading, feeds)
        if self._endless:
            session.run(self._start_queue)

    def _read(self, session: tf.Session) -> int:
        """Loads the infeed for one host call. Raises OutOfRangeError if none can be made."""
        batches = len(session.run([self.positions, self._read_ahead])[0])
        group = self.multiple * self._replicas
        if self._training and (spare := batches % group):
            logger.warning(
                "Training leaves out the input's last batches (%d), since a weight update "
                "takes %d.",
                *(spare, group),
            )
            batches -= spare
        if not batches:
            raise tf.errors.OutOfRangeError(None, None, "The input has run out.")
        session.run(self._start_queue)
        return batches


class Limit(tf.train.SessionRunHook):
    """Stops after `steps` steps' worth of input, and refuses a run that nothing would stop."""

    def __init__(self, steps: int | None, open_ended: bool) -> None:
        self._steps, self._open_ended = steps, open_ended

    def begin(self) -> None:
        [self._supply] = tf.get_collection(_KEY)

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        if self._open_ended and session.run(self._supply.is_endless):
            raise UserError(
                "One of `num_steps` or `final_step` must be specified, because the input never "
                "ends. Pass `steps`, or leave out the dataset's repeat()."
            )

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        if self._steps and self._supply.steps_taken >= self._steps:
            run_context.request_stop()


def _is_endless(dataset: tf.data.Dataset) -> tf.Tensor:
    """Looks upstream, since many steps lose the count, such as the `map` of TensorFlow 1."""
    chain = [tf.data.experimental.to_variant(dataset)]
    while _UNENDING.fullmatch(chain[-1].op.type):
        chain.append(chain[-1].op.inputs[0])
    counts = [tf.raw_ops.DatasetCardinality(input_dataset=each) for each in chain]
    return tf.reduce_any(tf.equal(counts, _ENDLESS))
