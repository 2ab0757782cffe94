"""Feeds a dataset to the loops of a program."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import datasets, eager
from meshipu.compat.internals.variables import named_handle
from meshipu.errors import UserError
from meshipu.ipu._core import feeds, system
from meshipu.ipu._core.markers import Feed, label, mark, settle
from meshipu.ipu._tracing import arguments, binding, tracing
from meshipu.runtime.functions import HANDLE, Slices, Tensor

__all__ = ["IPUInfeedQueue", "IPUIterator", "IPUOwnedIterator"]

_CURRENT = ("device_ordinal", "prefetch_depth", "optimise_latency")
_OLD = ("feed_name", "device_ordinal", "replication_factor", "data_to_prefetch", "prefetch_depth")
_DEFAULT_DEPTH = 3
_numbers = itertools.count()


class IPUInfeedQueue:
    """Gives each replica one element of a dataset in each iteration.

    With R replicas, element k goes to replica k mod R. Run `initializer` first. Reading past the
    end raises `OutOfRangeError`, and the iteration that finds too few elements changes nothing.

    Args:
        dataset: A `tf.data.Dataset` whose elements have static shapes.
        *args: `device_ordinal=0, prefetch_depth=None, optimise_latency=False`. Or, as in older
            releases, `feed_name, device_ordinal=0, replication_factor=1, data_to_prefetch=1,
            prefetch_depth=None`. Each replica has `prefetch_depth` elements prepared ahead.
        **kwargs: The same, by name.
    """

    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        options = feeds.read_options("IPUInfeedQueue", _CURRENT, _OLD, args, kwargs)
        check_dataset(dataset)
        depth = _depth(options)
        self._options, self._spec = options, dataset.element_spec
        self._name = options.get("feed_name") or f"infeed_{next(_numbers)}"
        self._replicas, self._dequeued, self._handed_out = 1, False, False
        self._eager = None
        if tf.executing_eagerly_outside_functions():
            with tf.init_scope():
                self._eager = IPUIterator(dataset, prefetch_depth=depth)
            self._dataset = dataset
            return
        with feeds.on_host():
            (ahead,) = binding.deferred(
                [tf.TensorSpec([], tf.int64)],
                lambda: [tf.constant(depth * self._replicas, tf.int64)],
            )
            self._dataset = datasets.with_own_threads(dataset.prefetch(ahead))
            self._iterator = tf.data.make_initializable_iterator(self._dataset)
            # It exists from the initializer to the deleter, whose error names it.
            self._live = named_handle(f"Infeed with id={self._name}", tf.bool)
            created = tf.raw_ops.AssignVariableOp(resource=self._live, value=True)
            self._initializer = tf.group(self._iterator.initializer, created)

    @property
    def initializer(self) -> Any:
        """The op that starts the data from its beginning. Eagerly, asking for it does that."""
        if self._eager:
            return self._eager.restart(self._dataset)
        if self._handed_out:
            raise UserError(
                "The IPUInfeedQueue `initializer` function can only be accessed once. Keep the op "
                "that it gave, and run that again to restart the data."
            )
        self._handed_out = True
        return self._initializer

    @property
    def deleter(self) -> Any:
        """An op that drops the position in the data, and what was prefetched."""
        if self._eager:
            return self._eager.restart(self._dataset.take(0))
        with feeds.on_host():
            with tf.control_dependencies([tf.raw_ops.VariableShape(input=self._live)]):
                gone = tf.raw_ops.DestroyResourceOp(resource=self._live)
            with tf.control_dependencies([gone]):
                return self._iterator.make_initializer(self._dataset.take(0))

    @property
    def dequeued(self) -> bool:
        """Whether a loop uses this queue."""
        return self._dequeued

    @property
    def number_of_tuple_elements(self) -> int:
        """How many arguments an element becomes."""
        return sum(map(len, arguments.unpack(self._spec)))

    def get_next(self) -> Any:
        raise UserError(
            "IPUInfeedQueue.get_next() is now obsolete. Pass the queue to loops.repeat as "
            "`infeed_queue`, and the body gets each element as arguments."
        )

    def _dequeue(self) -> Any:
        """One element. The name is private, but programs use it."""
        self._dequeued = True
        if self._eager:
            return self._eager.draw(
                functools.partial(feeds.check_replicas, self._name, self._options)
            )
        feed, specs = Feed(self, self._emit, gates=True), tf.nest.flatten(self._spec)
        tensors = tracing.on_device(lambda: list(mark(feed, [], specs, "dequeue").outputs))
        return tf.nest.pack_sequence_as(self._spec, tensors)

    def _emit(self, inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
        feeds.check_replicas(self._name, self._options, replicas)
        self._replicas = max(self._replicas, replicas)
        return _deal(datasets.handle_of(self._iterator), self._spec, replicas)


class IPUIterator(eager.CompositeTensor):
    """An eager program's infeed. Give it to `IPUStrategy.run`, and call `next` on it there.

    Each `next` gives each replica an element of its own, and the position lasts between runs.

    Args:
        dataset: A `tf.data.Dataset` whose elements have static shapes.
        **kwargs: Those of `IPUInfeedQueue`.
    """

    def __init__(self, dataset: Any, **kwargs: Any) -> None:
        options = feeds.read_options(type(self).__name__, _CURRENT, (), (), kwargs)
        check_dataset(dataset)
        self._ahead = _depth(options) * max(system.current().ipus)
        self.element_spec = dataset.element_spec
        self._handle = datasets.start_iterator(self._prefetched(dataset))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if tf.executing_eagerly():
            raise RuntimeError(
                "Accessing dataset elements in eager mode is not supported in an IPUStrategy's "
                "scope. Call `next` in a function given to `run`, iterate outside the scope, or "
                "use IPUStrategy(enable_dataset_iterators=False)."
            )
        return self.draw(lambda replicas: None)

    get_next = __next__

    def get_next_as_optional(self) -> Any:
        raise NotImplementedError(
            "An infeed has no get_next_as_optional, so `for x in iterator` cannot run on an IPU. "
            "Write `for _ in tf.range(steps): x = next(iterator)`."
        )

    def draw(self, check: Callable[[int], None]) -> Any:
        """An element. `check` is told the number of replicas. Outside a program it works too."""
        spec = self.element_spec

        def emit(inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
            check(replicas)
            return _deal(inputs[0][0], spec, replicas)

        tensors = datasets.next_element(self._handle, spec)
        label(tensors[0].op, Feed(None, emit, gates=True))
        settle(tensors[0].op)
        return tf.nest.pack_sequence_as(spec, tensors)

    def restart(self, dataset: Any) -> None:
        with tf.init_scope():
            datasets.restart_iterator(self._handle, self._prefetched(dataset))

    def _prefetched(self, dataset: Any) -> Any:
        self._dataset = dataset  # Its Python functions last only as long as it does.
        return datasets.with_own_threads(dataset.prefetch(self._ahead))

    @property
    def _type_spec(self) -> "_IteratorSpec":
        return _IteratorSpec(self.element_spec)


IPUOwnedIterator = IPUIterator


class _IteratorSpec(tf.TypeSpec):
    """Lets one trace serve all iterators whose elements are alike."""

    value_type = IPUIterator
    _component_specs = HANDLE

    def __init__(self, element_spec: Any) -> None:
        self._element_spec = element_spec

    def _serialize(self) -> tuple[Any]:
        return (self._element_spec,)

    def _to_components(self, value: IPUIterator) -> Tensor:
        return value._handle

    def _from_components(self, handle: Tensor) -> IPUIterator:
        iterator = IPUIterator.__new__(IPUIterator)
        iterator.element_spec, iterator._handle = self._element_spec, handle
        return iterator


def _deal(iterator: Tensor, spec: Any, replicas: int) -> tuple[list[Slices], Any]:
    """An element for each replica in turn, and the op that takes the last."""
    elements: list[Any] = []
    for _ in range(replicas):
        with tf.control_dependencies(elements[-1][:1] if elements else []):
            elements.append(datasets.next_element(iterator, spec))
    return list(zip(*elements)), elements[-1][0].op


def _depth(options: dict[str, Any]) -> int:
    depth = options.get("prefetch_depth") or _DEFAULT_DEPTH
    if depth < 0:
        raise UserError(f"prefetch_depth must be greater than zero, but it is {depth}.")
    if depth > 255:
        raise UserError(f"prefetch_depth must be less than 256, but it is {depth}.")
    return int(depth)


def check_dataset(dataset: Any) -> None:
    if not hasattr(dataset, "prefetch"):
        raise TypeError(f"An infeed needs a tf.data.Dataset, not a {type(dataset).__name__}.")
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec):
            raise UserError(f"An infeed carries dense tensors, but the dataset gives {spec}.")
        if not spec.shape.is_fully_defined():
            raise UserError(
                f"Output shape {spec.shape} is not fully defined. If the dataset is batched, use "
                "`drop_remainder=True`; otherwise give the shape with tf.ensure_shape."
            )
