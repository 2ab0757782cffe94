"""Carries tensors from inside a program's loops to the host."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.variables import named_handle
from meshipu.errors import UserError
from meshipu.ipu._core import feeds
from meshipu.ipu._core.markers import Feed, mark
from meshipu.ipu._tracing import binding, tracing
from meshipu.ipu._translation import host
from meshipu.runtime import control_flow
from meshipu.runtime.functions import Slices, Tensor

__all__ = ["IPUOutfeedMode", "IPUOutfeedQueue"]

_CURRENT = ("outfeed_mode", "device_ordinal", "buffer_depth", "optimise_latency")
_OLD = ("feed_name", "outfeed_mode", "device_ordinal", "replication_factor", "io_batch_size")
_OLDEST = (*_OLD[:2], "outfeed_all", *_OLD[2:])


class IPUOutfeedMode(enum.Enum):
    """Whether a queue keeps every entry, or only the newest."""

    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue:
    """Collects an entry from all replicas each time that `enqueue`'s op runs.

    Args:
        *args: `outfeed_mode=None, device_ordinal=0, buffer_depth=3, optimise_latency=False`. Or,
            as in older releases, `feed_name, outfeed_mode=None, device_ordinal=0,
            replication_factor=1, io_batch_size=1`. The mode defaults to `ALL`.
        **kwargs: The same, by name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        has_flag = len(args) < 3 or args[2] is None or isinstance(args[2], bool)
        old = _OLDEST if has_flag else _OLD
        self._options = feeds.read_options("IPUOutfeedQueue", _CURRENT, old, args, kwargs)
        implied = IPUOutfeedMode.LAST if self._options.get("outfeed_all") is False else None
        self._mode = self._options.get("outfeed_mode") or implied or IPUOutfeedMode.ALL
        if not isinstance(self._mode, IPUOutfeedMode):
            raise UserError(
                f"Expected `outfeed_mode` value to be of `IPUOutfeedMode` type, not {self._mode!r}."
            )
        if self._options.get("buffer_depth", 1) < 1:
            raise UserError("Outfeed buffer depth cannot be less than 1.")
        self._channels: weakref.WeakKeyDictionary[Any, _Channel] = weakref.WeakKeyDictionary()

    @property
    def enqueued(self) -> bool:
        """Whether `enqueue` has been called in the default graph."""
        return _top_graph() in self._channels

    def enqueue(self, tensors: Any) -> Any:
        """Returns an op that adds any nest of tensors as one entry. Return it, or depend on it."""
        if self.enqueued:
            raise UserError(
                "An outfeed can only be enqueued once. Put the tensors in one dict, or use a "
                "second queue."
            )
        flat = [tf.convert_to_tensor(x) for x in tf.nest.flatten(tensors)]
        if not flat:
            raise UserError("An outfeed entry needs at least one tensor.")
        kind = _Every if self._mode is IPUOutfeedMode.ALL else _Newest
        channel = kind(tf.nest.map_structure(lambda _: None, tensors), flat, self._options)
        self._channels[_top_graph()] = channel
        return tracing.on_device(lambda: mark(Feed(self, channel.emit), flat, [], "enqueue"))

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """Returns host tensors, nested like the entries, whose fetch empties the queue.

        In `ALL` mode each is `[entries, replicas, ...]`, oldest first; in `LAST` mode it is
        `[replicas, ...]`. With one replica that axis is left out. Other threads may fetch them
        while the program runs. Every entry is there once the run has returned, so
        `wait_for_completion` changes nothing.
        """
        channel = self._channel()
        specs = [tf.TensorSpec(None, dtype) for dtype in channel.dtypes]
        with tf.device(None):
            return tf.nest.pack_sequence_as(
                channel.structure, binding.deferred(specs, channel.take)
            )

    @property
    def deleter(self) -> Any:
        """An op that drops the entries."""
        if not self.enqueued:
            return tf.no_op()
        with tf.device(None):
            return tf.group(binding.deferred([tf.TensorSpec([], tf.bool)], self._channel().drop))

    def _channel(self) -> "_Channel":
        if not self.enqueued:
            raise UserError(
                "Trying to dequeue an outfeed which has not been enqueued. Build the program that "
                "calls `enqueue` first, in the same graph."
            )
        return self._channels[_top_graph()]


def _top_graph() -> Any:
    with tf.init_scope():
        return tf.get_default_graph()


class _Channel:
    """One queue's storage in one graph. It is made once the number of replicas is known."""

    def __init__(self, structure: Any, entry: Sequence[Tensor], options: dict[str, Any]) -> None:
        self.structure, self._options = structure, options
        self.dtypes = [x.dtype.base_dtype for x in entry]
        self._shapes = [x.shape for x in entry]
        self._name = tf.get_default_graph().unique_name("outfeed")
        self._key = f"{self._name}_{id(self)}"

    def emit(self, inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
        feeds.check_replicas(self._options.get("feed_name", self._name), self._options, replicas)
        if replicas == 1:
            return [], self._put([slices[0] for slices in inputs])
        self._shapes = [tf.TensorShape([replicas]).concatenate(shape) for shape in self._shapes]
        return [], self._put([tf.stack(slices) for slices in inputs])

    def _put(self, entry: list[Tensor]) -> Any:
        raise NotImplementedError

    def take(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def drop(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def _locked(self, work: Callable[[], list[Any]], after: Sequence[Any] = ()) -> list[Any]:
        """Returns the op that releases the lock, then what `work` made while holding it."""
        with feeds.on_host():
            mutex = tf.raw_ops.MutexV2(shared_name=self._key)
        with tf.control_dependencies(after):
            lock = tf.raw_ops.MutexLock(mutex=mutex)
        with tf.control_dependencies([lock]):
            made = work()
        with tf.control_dependencies(made):
            return [tf.raw_ops.ConsumeMutexLock(mutex_lock=lock), *made]


class _Every(_Channel):
    def _put(self, entry: list[Tensor]) -> Any:
        return tf.raw_ops.QueueEnqueueV2(handle=self._queue(), components=entry)

    def take(self) -> Sequence[Tensor]:
        # Of two readers that had counted the same entries, one would wait for ever.
        released, *entries = self._locked(lambda: list(self._take_all()))
        with tf.control_dependencies([released]):
            return [tf.identity(x) for x in entries]

    def _take_all(self) -> Sequence[Tensor]:
        queue = self._queue()
        size = tf.raw_ops.QueueSizeV2(handle=queue)
        if self._is_static():
            return tf.raw_ops.QueueDequeueManyV2(handle=queue, n=size, component_types=self.dtypes)

        def one_by_one() -> Sequence[Tensor]:
            return tf.map_fn(
                lambda _: tf.raw_ops.QueueDequeueV2(handle=queue, component_types=self.dtypes),
                tf.range(size),
                fn_output_signature=self.dtypes,
                parallel_iterations=1,
            )

        return tf.cond(
            size > 0, one_by_one, lambda: [tf.zeros([0], t) for t in self.dtypes], strict=True
        )

    def drop(self) -> Sequence[Tensor]:
        return [control_flow.token(self.take())]

    def _is_static(self) -> bool:
        return all(shape.is_fully_defined() for shape in self._shapes)

    def _queue(self) -> Tensor:
        with feeds.on_host():
            shapes = self._shapes if self._is_static() else []
            return tf.raw_ops.FIFOQueueV2(
                component_types=self.dtypes, shapes=shapes, shared_name=self._key
            )


class _Newest(_Channel):
    """A variable that exists while there is an entry. A lock keeps a reader from losing one."""

    def _put(self, entry: list[Tensor]) -> Any:
        parcel = tf.raw_ops.OptionalFromValue(components=entry)
        return self._locked(
            lambda: [tf.raw_ops.AssignVariableOp(resource=self._slot(), value=parcel)], [parcel]
        )[0]

    def take(self) -> Sequence[Tensor]:
        def take() -> list[Any]:
            slot = self._slot()
            message = "Trying to get the last value from an outfeed queue that is empty"
            present = host.require(tf.raw_ops.VarIsInitializedOp(resource=slot), message)
            with tf.control_dependencies([present]):
                parcel = tf.raw_ops.ReadVariableOp(resource=slot, dtype=tf.variant)
            with tf.control_dependencies([parcel]):
                return [parcel, tf.raw_ops.DestroyResourceOp(resource=slot)]

        released, parcel, _ = self._locked(take)
        with tf.control_dependencies([released]):
            shapes = [None] * len(self.dtypes)
            return tf.raw_ops.OptionalGetValue(
                optional=parcel, output_types=self.dtypes, output_shapes=shapes
            )

    def drop(self) -> Sequence[Tensor]:
        done = self._locked(lambda: [tf.raw_ops.DestroyResourceOp(resource=self._slot())])
        return [control_flow.token(done)]

    def _slot(self) -> Tensor:
        with feeds.on_host():
            return named_handle(self._key, tf.variant)
