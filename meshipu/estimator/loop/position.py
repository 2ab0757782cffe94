"""Training's place in its input, and whether an input is the one that training last read.

An input is known by the batches that it gives. So another input starts at its start, and so does
one that has found its own place: its first batch is not the one that training began with.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.record import Bookmark, Record
from meshipu.compat.internals.graphs import hide_waits_for
from meshipu.compat.internals.variables import named_handle
from meshipu.estimator.batching.inputs import initializer_of, readers_of, tensors_in
from meshipu.runtime.host_ops import ancestors

logger = logging.getLogger("meshipu")

_LONG_SKIP = 10_000
_MOST_PIPELINES = 32
# Attributes that differ between two builds of one pipeline.
_INCIDENTAL = frozenset({"container", "metadata", "shared_name", "token"})
_KEEPERS = ("meshipu", "place_keepers")  # A graph is written without a collection of such a key.


class Keeper(Protocol):
    """An input that can seek to a step quickly only if it is told where it was."""

    def place(self, step: int) -> list[int]:
        """Where the batch of `step` starts. It may have read further ahead."""

    def go_to(self, place: list[int] | None) -> None:
        """Takes what `place` gave the checkpoint from which training resumes, if anything."""


def keep_place(keeper: Keeper) -> None:
    """Lets the checkpoints of the current graph record the place of its input."""
    if not tf.executing_eagerly():
        tf.add_to_collection(_KEEPERS, keeper)


class StartOver(Exception):
    """The input has to be built again, and read from its start with a new shuffle."""


class Pipeline(NamedTuple):
    """What the ops of an input say about it.

    Attributes:
        digest: Of the ops and their constants. None if the batches come from a Python generator.
        varies: It runs Python or reads a variable, so the same ops may give other batches.
        races: Threads share a random op, so that no two readings are alike.
    """

    digest: str | None
    varies: bool
    races: bool

    @classmethod
    def in_graph(cls) -> "Pipeline":
        """Describes the current graph, which has to hold nothing but the input so far."""
        graph = tf.get_default_graph().as_graph_def()
        bodies = [function.node_def for function in graph.library.function]
        inner = {node.op for body in bodies for node in body}
        kinds = inner | {node.op for node in graph.node}
        digests = [_digest(graph.node), *sorted(map(_digest, bodies))]
        is_parallel = any("Parallel" in kind or "MapAndBatch" in kind for kind in kinds)
        is_random = any(kind.startswith(("Random", "Sample", "Truncated")) for kind in inner)
        is_fed = bool(kinds & {"GeneratorDataset", "QueueEnqueueManyV2"})
        starts = [op for op in tf.get_default_graph().get_operations() if op.type == "MakeIterator"]
        reads = any(op.type in ("VarHandleOp", "VariableV2") for op in ancestors(starts))
        return cls(
            None if is_fed else hashlib.sha256(b"".join(digests)).hexdigest()[:16],
            reads or any("PyFunc" in kind for kind in kinds),
            is_parallel and is_random,
        )


class Position:
    """Follows one call of `train` through its input.

    Args:
        record: That of the checkpoint from which training resumes.
        step: That checkpoint's step.
        seed: The run's.
        afresh: Whether to start at the start, even of an input that was left unfinished.

    Attributes:
        seed: For this pass over the input. Each pass is shuffled anew.
        start: The batches that were taken before this call. In an on-device loop that reads for
            itself, and for an input that seeks, these are steps.
        in_loop: Such a loop reads the input, and passes over those batches.
        is_skipping: The input has been found to be the one that was left unfinished.
        held: A batch that was read to identify the input, and is to be fed to the first step.
    """

    def __init__(self, record: Record | None, step: int, seed: int, afresh: bool) -> None:
        recorded, self._run_seed = record or Record(), seed
        self.start = 0 if afresh else recorded.data_position
        self.seed = seed + step - self.start if record else seed
        self._bookmark = None if afresh else recorded.bookmark
        self._pipelines: list[str] = []
        if not afresh and recorded.seed == seed and recorded.data_seed is not None:
            self.seed, self._pipelines = recorded.data_seed, list(recorded.pipelines)
        # Such a record says only how much was read, not of what.
        self._is_trusted = recorded.data_seed is None
        self._place = recorded.data_place
        self._keeper: Keeper | None = None
        self._state: tf.Tensor | None = None
        self._seeks = self.in_loop = self.is_skipping = False
        self.held: dict[tf.Tensor, Any] = {}

    @property
    def may_skip(self) -> bool:
        return not self._seeks and bool(self._bookmark or (self._is_trusted and self.start))

    @property
    def may_hold(self) -> bool:
        """Whether the first step may have to be fed, which an on-device loop cannot be."""
        return self.may_skip and not (self.in_loop or self._state is None or self._restarts)

    def leave_to_input(self) -> None:
        """The input finds its own place."""
        self._seeks = True

    def follow(self, batch: Any, is_shuffled: bool) -> Any:
        """Returns `batch` as the model should read it, which counts and digests it."""
        if self._seeks or self.in_loop:
            return batch
        self._readers = readers_of(batch)
        is_fed = any(op.type == "Placeholder" for op in ancestors(tensors_in(batch)))
        if is_fed or not self._readers:
            self.leave_to_input()
            return batch
        self._describe(is_shuffled)
        self._read = [x for x in tensors_in(batch) if x.dtype.is_numpy_compatible and readers_of(x)]
        self._note = self._noting(self._read)
        self._skip = tf.placeholder(tf.int64, [], "skip")
        self._restarts, self._length = self._restarting()
        hide_waits_for(self._note)  # A program that imports the graph feeds the model itself.

        def noted(x: Any) -> Any:
            if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
                return tf.nest.map_structure(noted, x, expand_composites=True)
            return tf.identity(x) if any(x is y for y in self._read) else x

        with tf.control_dependencies([self._note]):
            return tf.nest.map_structure(noted, batch)

    def follow_in_loop(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """For an on-device loop that reads `dataset` for itself, from `start` on."""
        self.in_loop = True
        if self._seeks:
            return dataset
        self._describe(is_shuffled=False)
        glance = tf.data.make_initializable_iterator(dataset)
        self._restarts, self._read = [glance.initializer], tensors_in(glance.get_next())
        self._note = self._noting(self._read)
        if self._pipeline.digest:
            return dataset

        # A generator may not give again what a glance has taken.
        def noted(*batch: Any) -> Any:
            with tf.control_dependencies([self._noting(tensors_in(batch))]):
                batch = tf.nest.map_structure(tf.identity, batch)
            return batch if isinstance(dataset.element_spec, tuple) else batch[0]

        return dataset.map(noted)

    def begin(self, session: tf.Session) -> None:
        """Call this before anything reads the input."""
        # Several could not be told apart, so each of them reads its way to the step.
        if self._seeks and len(keepers := session.graph.get_collection(_KEEPERS)) == 1:
            self._keeper = keeper = keepers[0]
            keeper.go_to(self._place)
        if self._state is not None:
            self._set(session, 0)

    def resume(self, session: tf.Session) -> None:
        """Moves the input past the batches that training has taken from it, if there are any."""
        if self._seeks:
            return
        if self.in_loop and (self._pipeline.digest or self.may_skip):
            session.run(self._restarts)
        elif not self.may_skip:
            self.start = 0
            return
        values, _ = session.run([self._read, self._note])
        first = int(session.run(self._state)[1])
        bookmark = self._bookmark_of(first)
        self.start, self.is_skipping = self.start if bookmark else 0, bool(bookmark)
        if self.in_loop:
            return
        if bookmark:
            self._go_to(session, bookmark, first)
            return
        logger.info("This is not the input that training last read, so it starts at its start.")
        self._set(session, 0)
        if self._restarts:
            session.run(self._restarts, {self._skip: 0})
        else:
            self.held = dict(zip(self._read, values))

    def fields(self, session: tf.Session, step: int, steps: int, ended: bool) -> dict[str, Any]:
        """The record's fields for the input, after `steps` steps of this call.

        Args:
            step: The global step.
            ended: Whether the input has run out.
        """
        position, bookmark, pipelines = self.start + steps, None, self._pipelines
        if self._state is not None and not self._seeks:
            count, first, last = map(int, session.run(self._state))
            if not self.in_loop:
                position = count
                ended |= self._length is not None and count == session.run(self._length) > 0
            digest = self._pipeline.digest
            bookmark = Bookmark(first, None if self.in_loop else last or None, digest)
            pipelines = [*pipelines, digest] if digest and digest not in pipelines else pipelines
        return {
            "data_position": 0 if ended else position,
            "data_seed": self._run_seed + step if ended else self.seed,
            "bookmark": None if ended or not position else bookmark,
            "pipelines": [] if ended else pipelines[-_MOST_PIPELINES:],
            "data_place": self._keeper.place(step) if self._keeper else None,
        }

    def has_read(self, session: tf.Session) -> bool:
        """Whether a step has had a batch, even in a call that did not return."""
        is_counted = self._state is not None and not (self._seeks or self.in_loop)
        return is_counted and bool(session.run(self._state)[0] > self.start)

    def rewind(self, session: tf.Session, position: int) -> None:
        """Forgets the batches after `position`, which no finished step has trained on."""
        if self._state is not None and not self.in_loop:
            self._set(session, position, int(session.run(self._state)[1]))

    def _describe(self, is_shuffled: bool) -> None:
        self._pipeline, self._is_shuffled = Pipeline.in_graph(), is_shuffled
        with tf.device("/cpu:0"):
            # How many batches have been read, and digests of the first and the last.
            self._handle = named_handle("input_position", tf.int64, [3])
            self._state = tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.int64)
            self._value = tf.placeholder(tf.int64, [3])
            self._assign = tf.raw_ops.AssignVariableOp(resource=self._handle, value=self._value)

    def _set(self, session: tf.Session, count: int, first: int = 0) -> None:
        session.run(self._assign, {self._value: [count, first, 0]})

    def _noting(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with tf.device("/cpu:0"):
            each = [tf.fingerprint(tf.reshape(x, [1, -1])) for x in tensors]
            digest = tf.bitcast(tf.fingerprint(tf.concat(each, 1)), tf.int64)[0]
            state = tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.int64)
            count, first, _ = tf.unstack(state, 3)
            state = tf.stack([count + 1, tf.where_v2(count > 0, first, digest), digest])
            return tf.raw_ops.AssignVariableOp(resource=self._handle, value=state)

    def _restarting(self) -> tuple[list[tf.Operation], tf.Tensor | None]:
        """Ops that start the input again `_skip` batches in, if it can be, and its length."""
        initializers: list[Any] = [initializer_of(reader) for reader in self._readers]
        if not (all(initializers) and self._pipeline.digest):
            return [], None
        if any(op.type == "Placeholder" for op in ancestors(initializers)):
            return [], None
        restarts = []
        for reader, initializer in zip(self._readers, initializers) if self.may_skip else ():
            variant, iterator = initializer.inputs
            structure = tuple(tf.TensorSpec.from_tensor(x) for x in reader.outputs)
            with tf.device(initializer.device):
                whole = tf.data.experimental.from_variant(variant, structure)
                rest = tf.data.experimental.to_variant(rest_of_pass(whole, self._skip))
                restarts.append(tf.raw_ops.MakeIterator(dataset=rest, iterator=iterator))
        return restarts, tf.raw_ops.DatasetCardinality(input_dataset=initializers[0].inputs[0])

    def _bookmark_of(self, first: int) -> Bookmark | None:
        """Returns the bookmark, if this is the input that training last read."""
        if self._is_trusted:
            return Bookmark(first, None, None) if self.start else None
        digest, varies, races = self._pipeline
        if bookmark := self._bookmark:
            is_sure = digest is not None and digest == bookmark.pipeline and not varies
            if bookmark.first == first or (is_sure and races):
                return dataclasses.replace(bookmark, last=None) if is_sure else bookmark
        if self._is_shuffled and digest in self._pipelines:
            raise StartOver  # Or it would be read in the order that it had before.
        return None

    def _go_to(self, session: tf.Session, bookmark: Bookmark, first: int) -> None:
        """The first batch has been read. The last one taken is read again, to compare it."""
        announce_skip(self.start)
        compares = bookmark.last is not None and self.start > 1
        skipped = self.start - compares
        if self._restarts:
            session.run(self._restarts, {self._skip: skipped})
        else:
            read = session.make_callable(tuple(self._readers))
            for _ in range(skipped - 1):
                read()
        self._set(session, skipped, first)
        if compares:
            session.run(self._note)
            if session.run(self._state)[2] != bookmark.last:
                raise StartOver


def rest_of_pass(dataset: tf.data.Dataset, batches: int | tf.Tensor) -> tf.data.Dataset:
    """Starts `batches` in, and runs to the end of the pass in which that falls.

    So a run that stopped on the last batch of a finite input goes on with a new pass.
    """
    rest = dataset.enumerate().repeat().skip(batches).enumerate()
    rest = rest.take_while(lambda taken, item: tf.equal(taken, 0) | (item[0] > 0))
    return rest.map(lambda taken, item: item[1])


def announce_skip(batches: int) -> None:
    logger.log(
        logging.WARNING if batches > _LONG_SKIP else logging.INFO,
        "Skipping the %d batches that training has already taken. An input function that "
        "takes `step` can seek there by itself.",
        batches,
    )


def _digest(nodes: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(node.op.encode())
        for name, value in sorted(node.attr.items()):
            if name not in _INCIDENTAL and name[0] != "_" and not value.HasField("func"):
                digest.update(value.SerializeToString(deterministic=True))
    return digest.digest()
