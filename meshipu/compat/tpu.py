"""The TPU classes that programs use, and how to tell whether a program means a real TPU."""

import contextlib
import contextvars
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import tpu_function
from tensorflow.python.tpu.ops import tpu_ops

from meshipu.compat.imports import mend_imports
from meshipu.compat.patching import Undo, replace, together

mend_imports()

_LOG = logging.getLogger("meshipu")
_summing = contextvars.ContextVar[Callable[..., Any] | None]("summing", default=None)

Resolver = tf.distribute.cluster_resolver.TPUClusterResolver
LOCAL = "local"  # The name of the TPU of this host.


class LogicalAssignment(tf.tpu.experimental.DeviceAssignment):
    """One replica on each of `cores` cores that do not exist: a row of chips on one host."""

    def __init__(self, cores: int) -> None:
        on_chip = 1 if cores % 2 else 2
        places = [[core // on_chip, 0, 0, core % on_chip] for core in range(cores)]
        topology = tf.tpu.experimental.Topology(
            mesh_shape=[cores // on_chip, 1, 1, on_chip], device_coordinates=[places]
        )
        super().__init__(topology, [[place] for place in places])


class NoCluster(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """What resolving no name gives: this process. It is false, like the None of other programs."""

    def __init__(self) -> None:
        super().__init__(tf.train.ClusterSpec({}))

    def __bool__(self) -> bool:
        return False

    def get_master(self) -> str:
        return ""


class ThisHost(NoCluster):
    """What resolving a name gives where the attached TPU stands for it."""

    def __bool__(self) -> bool:
        return True

    def get_job_name(self) -> str:
        return "localhost"


def unnamed_resolver() -> NoCluster:
    """Given no name, stock looks for one in the environment and then asks the cloud about it."""
    if os.environ.get("TPU_NAME"):
        _LOG.warning("TPU_NAME is not used. To run on that TPU, give its name to the program.")
    return NoCluster()


def is_driven_by_tensorflow() -> bool:
    """Only a special build can. The package `tensorflow` has no TPU runtime."""
    return bool(tf.config.list_physical_devices("TPU"))


def named_by(config: Any) -> str | None:
    """The TPU that a run config leads to: by an address, by a resolver, or on this host."""
    addresses = [x for x in (config.master, config.evaluation_master) if x and x != LOCAL]
    if addresses:
        return addresses[0]
    return LOCAL if config.cluster or is_driven_by_tensorflow() else None


def without_tpu(config: Any) -> Any:
    """Returns a copy of a TPU run config whose sessions are in this process."""
    config = config.replace()
    config._master = config._evaluation_master = ""
    if config.cluster:
        config._cluster, config._cluster_spec = None, tf.train.ClusterSpec({})
        config.session_config.ClearField("cluster_def")
    return config


def is_in_use(device_assignment: Any = None) -> bool:
    """Whether the ops that are being built are for a real TPU."""
    real = device_assignment is not None and not isinstance(device_assignment, LogicalAssignment)
    return real or tpu_function.get_tpu_context().number_of_shards is not None


@contextlib.contextmanager
def summing_by(function: Callable[..., Any], shards: int | None = None) -> Iterator[None]:
    """Has `cross_replica_sum` call `function`, and a CrossShardOptimizer count `shards`."""
    before = _summing.set(function)
    try:
        with tpu_function.tpu_shard_context(shards) if shards else contextlib.nullcontext():
            yield
    finally:
        _summing.reset(before)


def sum_off_the_tpu() -> Undo:
    """Outside `summing_by` there is one replica."""
    stock, stock_gradients = tpu_ops.cross_replica_sum, tf.tpu.CrossShardOptimizer.compute_gradients

    def cross_replica_sum(x: Any, group_assignment: Any = None, name: str | None = None) -> Any:
        if function := _summing.get():
            return function(x, group_assignment, name)
        return stock(x, group_assignment, name) if is_in_use() else tf.identity(x, name)

    def compute_gradients(*args: Any, **kwargs: Any) -> Any:
        # It would take the number of shards for 1, and sum only afterwards.
        if (function := _summing.get()) and not is_in_use():
            function()
        return stock_gradients(*args, **kwargs)

    return together(
        *(replace(x, "cross_replica_sum", cross_replica_sum) for x in (tpu_ops, tf.tpu)),
        replace(tf.tpu.CrossShardOptimizer, "compute_gradients", compute_gradients),
    )


def host_call_ops(hooks: Iterable[Any]) -> list[Any]:
    """What the hook that `TPUEstimatorSpec` makes of its `host_call` would fetch."""
    return [hook._tensors for hook in hooks if type(hook).__name__ == "_OutfeedHostCallHook"]


def summary_writers_hook() -> Any:
    """Opens the graph's `tf.summary` writers, and flushes them at the end."""
    from tensorflow_estimator.python.estimator.tpu import tpu_estimator

    return tpu_estimator._OutfeedHostCallHook([])


def last_steps(hooks: Iterable[Any]) -> list[int]:
    """Where each `StopAtStepHook` will stop, once its session exists."""
    return [hook._last_step for hook in hooks if isinstance(hook, tf.train.StopAtStepHook)]
