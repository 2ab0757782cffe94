"""The one training loop, which every Estimator runs."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint import restoring
from meshipu.checkpoint.errors import NonFiniteError
from meshipu.checkpoint.files import is_ours_to_read
from meshipu.checkpoint.lock import Hold
from meshipu.checkpoint.reading import hold
from meshipu.compat.input_state import CheckpointInputPipelineHook
from meshipu.compat.internals import estimator as stock
from meshipu.compat.internals.seeds import Seeds
from meshipu.errors import UserError, check_count
from meshipu.estimator.batching.batches import is_bad_batch, refusals
from meshipu.estimator.loop import divergence
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.care import Care, care_of
from meshipu.estimator.loop.evaluation import Evaluation
from meshipu.estimator.loop.events import EventFile
from meshipu.estimator.loop.guard import Guard
from meshipu.estimator.loop.noise import Noise
from meshipu.estimator.loop.notes import Course, Note
from meshipu.estimator.loop.pacing import Pacer, Request
from meshipu.estimator.loop.position import Position, StartOver
from meshipu.estimator.loop.saving import CheckpointHook, Saving

logger = logging.getLogger("meshipu")

TRAIN = tf.estimator.ModeKeys.TRAIN


def train(estimator: Any, request: Request) -> None:
    """Locks and repairs the model folder, resumes from it, and trains as `request` says."""
    steps = check_count("steps", request.steps)
    max_steps = check_count("max_steps", request.max_steps)
    if steps and max_steps:
        raise UserError("Give steps (how many more) or max_steps (where to stop), not both.")
    afresh = bool(steps) and care_of(estimator).steps_restart_input
    later = contextlib.ExitStack()  # What is to happen once the folder and the signals are free.
    with later, contextlib.closing(Guard(estimator.model_dir)) as guard, refusals():
        if max_steps and _resumed_step(guard) >= max_steps:
            return
        try:
            owed = _train(estimator, request, guard, later, afresh)
        except StartOver:
            logger.info("The input starts again at its start.")
            owed = None
        if owed is None:
            owed = _train(estimator, request, guard, later, afresh=True)
    if owed:
        train(estimator, request._replace(steps=owed))


def warm_start(estimator: Any) -> Hold | None:
    """Applies the Estimator's `warm_start_from`, if it has one, to the current graph.

    Returns what keeps a trainer from deleting that checkpoint before a session has read it.
    """
    if not (settings := stock.warm_start_of(estimator)):
        return None
    held = None
    if is_ours_to_read(settings.ckpt_to_initialize_from):
        held = hold(settings.ckpt_to_initialize_from)
        restoring.warm_start(settings, held.path)
    else:
        tf.train.warm_start(*settings)
    restoring.cast_initializers(tf.get_default_graph())
    return held


def _train(
    estimator: Any, request: Request, guard: Guard, later: contextlib.ExitStack, afresh: bool
) -> int:
    """Returns how many of the request's steps are left for the input's next pass."""
    config, care, store = estimator.config, care_of(estimator), guard.store
    start, seed = _resumed_step(guard), care.seed_in(estimator)
    record = store.resumed and store.resumed.record
    position = Position(record, start, seed, afresh)
    with _building(estimator, request, position, seed, start) as (spec, input_hooks, seeds):
        held = None if store.newest else warm_start(estimator)
        restoring.cast_initializers(tf.get_default_graph())
        noise = Noise(seeds.given, start)

        hooks = [*spec.training_chief_hooks, *request.hooks, *spec.training_hooks]
        saving = Saving.gather(config, spec.scaffold, hooks, request.listeners)
        note = Note.gather([*hooks, *request.listeners])
        described = checkpoint.Record(seed=seed, settings=care.settings)
        described = dataclasses.replace(described, dimensions=dict(note.dimensions), **note.details)
        events = _events(care, guard, saving)
        saver = CheckpointHook(
            guard,
            saving,
            spec.loss,
            events,
            described,
            position,
            noise,
            # Stock programs import these graphs. A mesh's is large, and cannot be run by itself.
            writes_meta=not care.is_ours and "mesh_shape" not in note.details,
        )
        evaluation = None
        if request.evaluate:
            writer = saving.how.saver or saving.scaffold.saver
            evaluation = Evaluation(
                request.evaluate, store.folder, writer, described, note.optimizer_state
            )
        log = logger if care.is_ours else tf.get_logger()
        pacer = Pacer(config, spec, note, saving.how.steps, request, evaluation, events, log)
        counters = _Counters(spec.scaffold, position, noise, record, start)

        def explain(kind: Any, error: BaseException | None, traceback: Any) -> None:
            if isinstance(error, NonFiniteError) and note.lowerings and not error.details:
                anew = afresh and checkpoint.read_record(store.newest) == record
                where = store.newest, saver.stop.saved, anew
                again = functools.partial(_resumed, estimator, request, *where)
                divergence.explain(error, saver.stop, again)

        later.push(explain)
        with tf.train.SingularMonitoredSession(
            [*input_hooks, pacer, *saving.other_hooks, saver],
            counters,
            config.master,
            config.session_config,
            checkpoint_filename_with_path=store.newest,
        ) as session:
            if held:
                held.close()
            has_input = _start(session.raw_session(), counters, pacer, saver)
            course = Course(
                lambda: bool(guard.signal or position.held), pacer.last_step, saving.how.steps
            )
            for follow in note.followers:
                follow(course)
            guard.watch_signals()
            if not (has_input and _take_steps(session, spec.train_op, position, pacer, saver)):
                logger.warning("The input gave no batch.")
    # A stock program counts on `steps` steps from any input that has so many, as for an epoch.
    owed = (request.steps or 0) - saver.steps
    is_cut_short = saver.input_ended and position.is_skipping and 0 < owed <= position.start
    return owed if is_cut_short and not care.is_ours else 0


@contextlib.contextmanager
def _resumed(
    estimator: Any, request: Request, path: str, start: int, afresh: bool
) -> Iterator[divergence.Resumed]:
    """Starts from a checkpoint as `_train` does, but with no hooks, and one step to a call."""
    config, care = estimator.config, care_of(estimator)
    record, seed = checkpoint.read_record(path), care.seed_in(estimator, path)
    position = Position(record, start, seed, afresh)
    building = _building(estimator, request, position, seed, start, loops=False)
    with building as (spec, input_hooks, seeds):
        note = Note.gather([*spec.training_chief_hooks, *spec.training_hooks])
        noise = Noise(seeds.given, start)
        counters = _Counters(spec.scaffold, position, noise, record, start)
        watched = divergence.Watched.of(spec, note.lowerings)
        with tf.train.SingularMonitoredSession(
            input_hooks,
            counters,
            config.master,
            config.session_config,
            checkpoint_filename_with_path=path,
        ) as session:
            raw = session.raw_session()
            counters.resume(raw)
            yield divergence.Resumed(raw, watched, position.held)


@contextlib.contextmanager
def _building(
    estimator: Any, request: Request, position: Position, seed: int, start: int, loops: bool = True
) -> Iterator[tuple[Any, list[Any], Seeds]]:
    """Makes a new training graph the default. Yields its spec, its input's hooks and its seeds."""
    care, caller = care_of(estimator), Caller(estimator, position=position)
    device_fn = estimator.config.device_fn
    with tf.Graph().as_default() as graph, graph.device(device_fn), caller.building():
        seeds = Seeds(seed, explicit=seed if care.is_ours else care.seed)
        stock.create_global_step(estimator)
        batch, hooks = _open_input(estimator, request, position, seeds, start)
        spec = _build_spec(estimator, request, position, seeds, start, batch, loops=loops)
        yield spec, hooks, seeds


def _open_input(
    estimator: Any, request: Request, position: Position, seeds: Seeds, start: int
) -> tuple[Any, list[Any]]:
    care = care_of(estimator)
    seeking = care.seeking(request.input_fn, start)
    if seeking or any(isinstance(x, CheckpointInputPipelineHook) for x in request.hooks):
        position.leave_to_input()
    with seeds.moved_by(0 if seeking else position.seed - tf.get_default_graph().seed):
        batch, hooks = stock.open_input(estimator, seeking or request.input_fn, TRAIN)
    return position.follow(batch, is_shuffled=bool(seeds.given)), hooks


def _build_spec(
    estimator: Any,
    request: Request,
    position: Position,
    seeds: Seeds,
    start: int,
    batch: Any,
    loops: bool = True,
) -> tf.estimator.EstimatorSpec:
    # A hook expects to see every step, and one that fetched the input would eat it.
    most = care_of(estimator).steps_per_run or (1 if request.hooks else None)
    most = most if loops and not position.may_hold else 1
    caller = Caller(estimator, position=position, steps_per_run=most)
    # The step keeps what cannot be resumed from repeating what an earlier call drew.
    offset = 0 if position.in_loop else start
    with caller.building(), seeds.moved_by(offset, explicit_in_functions=True):
        spec = estimator.model_fn(*batch, TRAIN, estimator.config)
    if tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS, ".*Iterator"):
        position.leave_to_input()
    return spec


class _Counters:
    """Stands for a scaffold, and starts the counts of batches and of random draws before it acts.

    No hook is early enough: an initializer or a queue's thread may read the input, or draw.
    """

    def __init__(
        self,
        scaffold: Any,
        position: Position,
        noise: Noise,
        record: checkpoint.Record | None,
        start: int,
    ) -> None:
        self._scaffold, self.position, self._noise = scaffold, position, noise
        self._draws = start if not record or record.draws is None else record.draws
        self.init_op, self.saver = None, SimpleNamespace(restore=self._restore)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scaffold, name)

    def init_fn(self, session: tf.Session) -> None:
        self._begin(session)
        session.run(self._scaffold.init_op, self._scaffold.init_feed_dict)
        if self._scaffold.init_fn:
            self._scaffold.init_fn(session)

    def _restore(self, session: tf.Session, path: str) -> None:
        self._begin(session)
        self._scaffold.saver.restore(session, path)

    def _begin(self, session: tf.Session) -> None:
        self.position.begin(session)
        self._noise.start(session, self._draws)

    def resume(self, session: tf.Session) -> None:
        self.position.resume(session)
        self._noise.start(session, self._draws)  # The batches that were passed over may have drawn.


def _start(session: tf.Session, counters: _Counters, pacer: Pacer, saver: CheckpointHook) -> bool:
    """Puts the input in its place, and makes the first save. Returns False if it has no batch."""
    has_input = True
    try:
        counters.resume(session)
    except tf.errors.OutOfRangeError:
        if counters.position.is_skipping:
            raise StartOver from None
        has_input = False
    saver.start(session)
    pacer.start(session)
    return has_input


def _take_steps(
    session: Any, train_op: Any, position: Position, pacer: Pacer, saver: CheckpointHook
) -> bool:
    """Returns False if the input ended before it gave a batch."""
    raw = session.raw_session()
    try:
        while not (pacer.is_done or session.should_stop()):
            session.run(train_op, position.held)
            position.held = {}
    except tf.errors.OutOfRangeError:
        is_empty = not (saver.calls or position.has_read(raw))
        if is_empty and position.is_skipping:  # The last call ended on the input's last batch.
            raise StartOver from None
        saver.input_ended = True
        return not is_empty
    except tf.errors.OpError as error:
        # A step whose batch fails has written nothing. Any other error may have cut one short.
        if is_bad_batch(error):
            saver.rescue(raw)
        raise
    return True


def _resumed_step(guard: Guard) -> int:
    return (guard.store.resumed and guard.store.resumed.step) or 0


def _events(care: Care, guard: Guard, saving: Saving) -> EventFile:
    if not (care.events and care.events.is_newest()):
        care.events = EventFile(guard.store.folder)
        if saving.how.saves_graph and not care.is_ours:
            care.events.add(graph_def=tf.get_default_graph().as_graph_def().SerializeToString())
    return care.events
