"""Runs the functions of an eager program on IPUs."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import eager
from meshipu.compat.patching import replace
from meshipu.compat.tf1 import is_library
from meshipu.errors import UserError
from meshipu.ipu import ipu_compiler, scopes
from meshipu.ipu._core import system
from meshipu.ipu._tracing import tracing
from meshipu.ipu.eager._copies import copies_of, note_access
from meshipu.ipu.eager._running import Arguments, Runner
from meshipu.ipu.ipu_infeed_queue import IPUOwnedIterator
from meshipu.ipu.keras import extensions
from meshipu.ipu.ops.cross_replica_ops import cross_replica_mean, cross_replica_sum
from meshipu.runtime.devices import full_name

__all__ = ["IPUExtended", "IPUExtendedV1", "IPUStrategy", "IPUStrategyV1"]

_TF2 = tf.compat.v2
_FUNCTIONS = (_TF2.types.experimental.PolymorphicFunction, _TF2.types.experimental.ConcreteFunction)


class IPUStrategy(tf.compat.v2.distribute.Strategy):
    """To TensorFlow it has one replica. The real number follows from the configured IPUs.

    Args:
        ipu_device: Where `run` runs.
        cpu_device: The host.
        enable_dataset_iterators: Whether `iter(dataset)` in the scope gives an infeed.
        enable_keras_extensions: Whether Keras models that are made in the scope run on the IPUs.
    """

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        ordinal = system.ordinal_of(ipu_device)
        if ordinal is None:
            raise UserError(f"{ipu_device!r} is not an IPU device, such as '/device:IPU:0'.")
        if ":CPU:" not in full_name(cpu_device):
            raise UserError(f"{cpu_device!r} is not a CPU device, such as '/device:CPU:0'.")
        super().__init__(self._extend(ipu_device, cpu_device))
        self._ipu_device, self._device_ordinal = ipu_device, ordinal
        self._enable_iterators = enable_dataset_iterators
        self._enable_keras_extensions = enable_keras_extensions
        self._runners: weakref.WeakKeyDictionary[Any, dict[Hashable, Runner]] = (
            weakref.WeakKeyDictionary()
        )
        _introduce_strategy()

    @contextlib.contextmanager
    def scope(self) -> Iterator["IPUStrategy"]:
        """Variables, optimizers, models and iterators that are made inside are the IPUs'."""
        with super().scope(), contextlib.ExitStack() as stack:
            if self._enable_keras_extensions:
                stack.enter_context(extensions.scope(self))
            yield self

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
    ) -> Any:
        """Runs `fn` as one program on every replica, waits for it, and returns replica 0's results.

        Args:
            fn: A `tf.function` or a concrete function. Inside one of those, any function will do.
            args: Every replica gets the same. Other tensors and iterators of the same types need
                no new program; other Python values do.
            kwargs: The same, by name.
            options: Those of TPUs. They change nothing.
        """
        if not isinstance(args, list | tuple):
            raise UserError(f"args must be a list or a tuple of the arguments, not {args!r}.")
        if not isinstance(fn, _FUNCTIONS):
            if tf.executing_eagerly():
                raise UserError(
                    "IPUStrategy.run does not support eager execution of a function. Decorate it "
                    "with @tf.function."
                )
            fn = eager.with_autograph(fn)
        on_replica = functools.partial(self._on_replica, fn)
        if tracing.inside_program():
            return on_replica(*args, **kwargs or {})
        if not tf.executing_eagerly_outside_functions():
            return self._compile(lambda: on_replica(*args, **kwargs or {}))
        arguments = Arguments(args, dict(kwargs or {}))
        runners, key = self._runners.setdefault(fn, {}), (system.current(), arguments.key)
        if key not in runners:
            runners[key] = Runner(on_replica, arguments, self._device_ordinal)
        return runners[key](arguments.tensors)

    def experimental_run_v2(self, *args: Any, **kwargs: Any) -> Any:
        """The name of `run` up to SDK 2.1."""
        return self.run(*args, **kwargs)

    def _extend(self, ipu_device: str, cpu_device: str) -> "IPUExtended":
        return IPUExtended(self, ipu_device, cpu_device)

    def _on_replica(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not tf.distribute.in_cross_replica_context() and tf.distribute.has_strategy():
            return fn(*args, **kwargs)
        with super().scope():
            return self.extended.call_for_each_replica(fn, args, kwargs)

    def _compile(self, function: Callable[[], Any]) -> Any:
        """In a graph for a session, it is a program like any other."""
        with scopes.ipu_scope(self._ipu_device):
            returned = []

            def computation() -> list[Any]:
                returned.append(function())
                flat = [x for x in tf.nest.flatten(returned) if x is not None]
                with tf.control_dependencies([x for x in flat if isinstance(x, tf.Operation)]):
                    return [*(x for x in flat if not isinstance(x, tf.Operation)), tf.constant(0)]

            *tensors, end = ipu_compiler.compile(computation)
        return tf.nest.map_structure(
            lambda x: end.op if x is None or isinstance(x, tf.Operation) else tensors.pop(0),
            returned[0],
        )


class IPUExtended(tf.distribute.StrategyExtended):
    """What optimizers and metrics ask of the strategy."""

    _num_replicas_in_sync = 1
    _global_batch_size = should_checkpoint = should_save_summary = experimental_should_init = True
    experimental_between_graph = False

    def __init__(self, container_strategy: Any, ipu_device: str, cpu_device: str) -> None:
        super().__init__(container_strategy)
        self._ipu_device, self._cpu_device = ipu_device, cpu_device

    @property
    def worker_devices(self) -> tuple[str]:
        return (self._ipu_device,)

    parameter_devices = worker_devices

    def devices_of(self, variable: Any) -> tuple[str, ...]:
        """Where each replica had a variable in the last program that used it."""
        copies = copies_of(variable.handle)
        return copies.devices if copies else ()

    def _create_variable(self, next_creator: Callable[..., Any], **options: Any) -> Any:
        leader = options.pop("colocate_with", None)
        if not tf.executing_eagerly_outside_functions():
            with scopes.ipu_scope(self._ipu_device), tf.colocate_with(leader, leader is None):
                return next_creator(**options)
        variable = next_creator(**options)
        if leader is not None and (own := copies_of(variable.handle)):
            first = copies_of(leader.handle)
            own.leader = first and (first.leader or first)
        return variable

    def _validate_colocate_with_variable(self, variable: Any) -> None:
        """A variable from outside the scope will do as well."""

    def _call_for_each_replica(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with _TF2.distribute.ReplicaContext(self._container_strategy(), 0):
            return fn(*args, **kwargs)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        if not tracing.inside_program():
            return value
        if isinstance(value, tf.IndexedSlices) and system.current().ipus == (1,):
            alone = tf.equal(tracing.given("replicas", tf.int32), 1)
            tracing.fail_unless(alone, "This function was traced for one IPU. Define it again")
            return value
        is_mean = reduce_op == tf.distribute.ReduceOp.MEAN
        return (cross_replica_mean if is_mean else cross_replica_sum)(value)

    def _gather_to_implementation(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    def _update(self, var: Any, fn: Callable[..., Any], args: Any, kwargs: Any, group: bool) -> Any:
        return self._update_non_slot(var, fn, (var, *args), kwargs, group)

    def _update_non_slot(
        self, colocate_with: Any, fn: Callable[..., Any], args: Any, kwargs: Any, group: bool
    ) -> Any:
        with eager.UpdateContext(colocate_with):
            result = fn(*args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _local_results(self, value: Any) -> tuple[Any]:
        return (value,)

    def value_container(self, value: Any) -> Any:
        return value

    def read_var(self, variable: Any) -> Any:
        return tf.identity(variable)

    def non_slot_devices(self, var_list: Sequence[Any]) -> Any:
        return min(var_list, key=lambda x: x.name)

    def _broadcast_to(self, tensor: Any, destinations: Any) -> Any:
        return tensor

    def _experimental_distribute_dataset(self, dataset: Any, options: Any) -> Any:
        return dataset

    def _distribute_datasets_from_function(self, function: Callable[..., Any], options: Any) -> Any:
        return function(tf.distribute.InputContext())

    def _experimental_distribute_values_from_function(self, function: Callable[..., Any]) -> Any:
        return function(_TF2.distribute.experimental.ValueContext())

    def _in_multi_worker_mode(self) -> bool:
        return False

    def _get_local_replica_id(self, replica: Any) -> Any:
        return replica

    _get_replica_id_in_sync_group = _get_local_replica_id


IPUStrategyV1, IPUExtendedV1 = IPUStrategy, IPUExtended


@functools.cache
def _introduce_strategy() -> None:
    """Tells Keras and datasets of it. Only code in a strategy's scope sees a difference."""
    eager.allow_loss_scaling(IPUStrategy)
    eager.watch_variables(note_access)
    stock = _TF2.data.Dataset.__iter__

    @functools.wraps(stock)
    def iterate(dataset: Any) -> Any:
        strategy = tf.distribute.get_strategy()
        is_asked = isinstance(strategy, IPUStrategy) and strategy._enable_iterators
        # Keras and TensorFlow iterate for themselves, as in `adapt`, and mean to do so on the host.
        if is_asked and tf.executing_eagerly() and not is_library(sys._getframe(1).f_globals):
            return IPUOwnedIterator(dataset)
        return stock(dataset)

    replace(_TF2.data.Dataset, "__iter__", iterate)
