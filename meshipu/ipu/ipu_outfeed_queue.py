"""Carries tensors from inside a program's loops to the host."""

import collections
import contextlib
import enum
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import eager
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
_numbers = itertools.count()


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
        self._eager = _EagerEnd(self._mode)

    @property
    def enqueued(self) -> bool:
        """Whether `enqueue` has been called in the default graph, or in an eager program."""
        if tf.executing_eagerly_outside_functions():
            return self._eager.channel is not None
        return _top_graph() in self._channels

    def enqueue(self, tensors: Any) -> Any:
        """Returns an op that adds any nest of tensors as one entry. Return it, or depend on it."""
        is_eager = tf.executing_eagerly_outside_functions()
        if self.enqueued and not is_eager:
            raise UserError(
                "An outfeed can only be enqueued once. Put the tensors in one dict, or use a "
                "second queue."
            )
        flat = [tf.convert_to_tensor(x) for x in tf.nest.flatten(tensors)]
        if not flat:
            raise UserError("An outfeed entry needs at least one tensor.")
        kind = _Every if self._mode is IPUOutfeedMode.ALL else _Newest
        channel = kind(tf.nest.map_structure(lambda _: None, tensors), flat, self._options)
        feed = Feed(self._eager, self._eager.opener(channel) if is_eager else channel.emit)
        if not is_eager:
            self._channels[_top_graph()] = channel
        return tracing.returnable(tracing.on_device(lambda: mark(feed, flat, [], "enqueue")))

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """Returns host tensors, nested like the entries, whose fetch empties the queue.

        In `ALL` mode each is `[entries, replicas, ...]`, oldest first; in `LAST` mode it is
        `[replicas, ...]`. With one replica that axis is left out. Other threads may fetch them
        while the program runs. Every entry is there once the run has returned, so
        `wait_for_completion` changes nothing. Under eager execution the call itself empties it.
        """
        if tf.executing_eagerly_outside_functions():
            return self._eager.take_all()
        channel = self._channel()
        specs = [tf.TensorSpec(None, dtype) for dtype in channel.dtypes]
        with tf.device(None):
            return tf.nest.pack_sequence_as(
                channel.structure, binding.deferred(specs, channel.take)
            )

    def __iter__(self) -> Self:
        if self._mode is not IPUOutfeedMode.ALL:
            raise UserError("Only an outfeed in IPUOutfeedMode ALL can be iterated. Use dequeue().")
        return self

    def __next__(self) -> Any:
        """The oldest entry of an eager program, for as long as one is waiting."""
        return iter(self)._eager.take_one()

    @property
    def deleter(self) -> Any:
        """An op that drops the entries. Eagerly, asking for it does that."""
        if tf.executing_eagerly_outside_functions():
            return self._eager.drop()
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


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """A resource's name holds on one device only."""
    with feeds.on_host(), tf.device("/device:CPU:0"):
        yield


def _top_graph() -> Any:
    with tf.init_scope():
        return tf.get_default_graph()


class _EagerEnd:
    """The one channel that all eager programs fill. It opens when the first is placed."""

    def __init__(self, mode: IPUOutfeedMode) -> None:
        self.channel: _Channel | None = None
        self._mode, self._owner, self._lock = mode, threading.get_ident(), threading.RLock()
        # The entries that iteration has fetched and not yet handed out.
        self._fetched: collections.deque[list[Tensor]] = collections.deque()

    def opener(self, channel: "_Channel") -> Callable[..., Any]:
        """Returns what emits an `enqueue` whose entries would suit `channel`."""

        def emit(inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
            channel.set_replicas(replicas)
            with self._lock:
                if self.channel is None:
                    self._take, self._drop = map(eager.graph_function, (channel.take, channel.drop))
                    self._destroy = eager.graph_function(channel.destroy)
                    weakref.finalize(self, self._destroy).atexit = False
                    self.channel = channel
            if channel.describe() != self.channel.describe():
                raise UserError(
                    f"This outfeed's entries are {self.channel.describe()}, so it cannot also take "
                    f"{channel.describe()}. Use a second queue."
                )
            return self.channel.emit(inputs, replicas)

        return emit

    def take_all(self) -> Any:
        with self._lock:
            if not self._is_open():
                return []
            assert self.channel
            flat = self._take()
            if self._fetched:
                earlier = [tf.stack(column) for column in zip(*self._fetched)]
                flat = (
                    [tf.concat(pair, 0) for pair in zip(earlier, flat)] if len(flat[0]) else earlier
                )
                self._fetched.clear()
            return tf.nest.pack_sequence_as(self.channel.structure, flat)

    def take_one(self) -> Any:
        with self._lock:
            if self._is_open() and not self._fetched:
                flat = self._take()
                self._fetched += map(list, zip(*map(tf.unstack, flat))) if len(flat[0]) else ()
            if not self._fetched:
                raise StopIteration
            assert self.channel
            return tf.nest.pack_sequence_as(self.channel.structure, self._fetched.popleft())

    def drop(self) -> None:
        with self._lock:
            self._fetched.clear()
            if self.channel:
                self._drop()

    def _is_open(self) -> bool:
        """Another thread may start to read before the program that writes has been traced."""
        if not tf.executing_eagerly():
            raise UserError("An outfeed is read by the host, so do that outside any tf.function.")
        if self.channel is None and threading.get_ident() == self._owner:
            raise UserError(
                "Trying to dequeue an outfeed which has not been enqueued. Run the function that "
                "calls `enqueue` first."
            )
        return self.channel is not None


class _Channel:
    """One queue's storage in one graph. It is made once the number of replicas is known."""

    def __init__(self, structure: Any, entry: Sequence[Tensor], options: dict[str, Any]) -> None:
        self.structure, self._options = structure, options
        self.dtypes = [x.dtype.base_dtype for x in entry]
        self._shapes = self._own_shapes = [x.shape for x in entry]
        self._name = tf.get_default_graph().unique_name("outfeed")
        self._key = f"{self._name}_{next(_numbers)}"

    def set_replicas(self, replicas: int) -> None:
        feeds.check_replicas(self._options.get("feed_name", self._name), self._options, replicas)
        axis = tf.TensorShape([replicas] if replicas > 1 else [])
        self._shapes = [axis.concatenate(shape) for shape in self._own_shapes]

    def describe(self) -> Any:
        types = [f"{dtype.name}{shape}" for dtype, shape in zip(self.dtypes, self._shapes)]
        return tf.nest.pack_sequence_as(self.structure, types)

    def emit(self, inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
        self.set_replicas(replicas)
        return [], self._put([tf.stack(x) if replicas > 1 else x[0] for x in inputs])

    def destroy(self) -> Sequence[Tensor]:
        """Without a session, nothing else would free the storage."""
        handles = (self._storage(), self._mutex())
        return [control_flow.token([tf.raw_ops.DestroyResourceOp(resource=x) for x in handles])]

    def _storage(self) -> Tensor:
        raise NotImplementedError

    def _mutex(self) -> Tensor:
        with _on_cpu():
            return tf.raw_ops.MutexV2(shared_name=self._key)

    def _put(self, entry: list[Tensor]) -> Any:
        raise NotImplementedError

    def take(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def drop(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def _locked(self, work: Callable[[], list[Any]], after: Sequence[Any] = ()) -> list[Any]:
        """Returns the op that releases the lock, then what `work` made while holding it."""
        mutex = self._mutex()
        with tf.control_dependencies(after):
            lock = tf.raw_ops.MutexLock(mutex=mutex)
        with tf.control_dependencies([lock]):
            made = work()
        with tf.control_dependencies(made):
            return [tf.raw_ops.ConsumeMutexLock(mutex_lock=lock), *made]


class _Every(_Channel):
    def _put(self, entry: list[Tensor]) -> Any:
        return tf.raw_ops.QueueEnqueueV2(handle=self._storage(), components=entry)

    def take(self) -> Sequence[Tensor]:
        # Of two readers that had counted the same entries, one would wait for ever.
        released, *entries = self._locked(lambda: list(self._take_all()))
        with tf.control_dependencies([released]):
            return [tf.identity(x) for x in entries]

    def _take_all(self) -> Sequence[Tensor]:
        queue = self._storage()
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

    def _storage(self) -> Tensor:
        with _on_cpu():
            shapes = self._shapes if self._is_static() else []
            return tf.raw_ops.FIFOQueueV2(
                component_types=self.dtypes, shapes=shapes, shared_name=self._key
            )


class _Newest(_Channel):
    """A variable that exists while there is an entry. A lock keeps a reader from losing one."""

    def _put(self, entry: list[Tensor]) -> Any:
        parcel = tf.raw_ops.OptionalFromValue(components=entry)
        return self._locked(
            lambda: [tf.raw_ops.AssignVariableOp(resource=self._storage(), value=parcel)], [parcel]
        )[0]

    def take(self) -> Sequence[Tensor]:
        def take() -> list[Any]:
            slot = self._storage()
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
        done = self._locked(lambda: [tf.raw_ops.DestroyResourceOp(resource=self._storage())])
        return [control_flow.token(done)]

    def _storage(self) -> Tensor:
        with _on_cpu():
            return named_handle(self._key, tf.variant)
