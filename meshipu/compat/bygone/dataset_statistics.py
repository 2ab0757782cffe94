"""The statistics of `tf.data`. TensorFlow has dropped their Python names, and kept the kernels."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.data.ops import dataset_ops

from meshipu.compat.patching import Undo, replace, supply, together


class StatsAggregator:
    """Keeps a histogram for each tag of the datasets that it is attached to."""

    def __init__(self) -> None:
        with tf.device("cpu"):
            self.handle = tf.raw_ops.StatsAggregatorHandle()

    def get_summary(self) -> Any:
        """A serialized `tf.Summary` of all that has been recorded."""
        with tf.device("cpu"):
            return tf.raw_ops.StatsAggregatorSummary(iterator=self.handle)


@dataclasses.dataclass(slots=True)
class StatsOptions:
    """What `tf.data.Options().experimental_stats` holds."""

    aggregator: StatsAggregator | None = None
    prefix: str = ""
    counter_prefix: str = ""
    latency_all_edges: bool = False


class _Observed(dataset_ops.UnaryUnchangedStructureDataset):
    def __init__(self, dataset: Any, op: Callable[..., Any], **arguments: Any) -> None:
        self._input_dataset = dataset
        self.attach: Callable[[Any], Any] | None = None
        made = op(input_dataset=dataset._variant_tensor, **arguments, **dataset._flat_structure)
        super().__init__(dataset, made)


def set_stats_aggregator(
    stats_aggregator: StatsAggregator, prefix: str = "", counter_prefix: str = ""
) -> Callable[[Any], Any]:
    """A transformation that has a dataset report to `stats_aggregator`."""

    def attach(dataset: Any) -> Any:
        attached = _Observed(
            dataset,
            tf.raw_ops.SetStatsAggregatorDataset,
            stats_aggregator=stats_aggregator.handle,
            tag=prefix,
            counter_prefix=counter_prefix,
        )
        attached.attach = attach
        return dataset_ops.DatasetV1Adapter(attached)

    return attach


def latency_stats(tag: str) -> Callable[[Any], Any]:
    """A transformation that records the microseconds that each element takes to make."""
    return functools.partial(_record, tf.raw_ops.LatencyStatsDataset, tag)


def bytes_produced_stats(tag: str) -> Callable[[Any], Any]:
    """A transformation that records the size of each element."""
    return functools.partial(_record, tf.raw_ops.BytesProducedStatsDataset, tag)


def _record(op: Callable[..., Any], tag: str, dataset: Any) -> Any:
    """The kernel reports only to an aggregator further on, so an earlier one is attached again."""
    recorded, earlier = _Observed(dataset, op, tag=tag), [dataset]
    while earlier:
        source = earlier.pop()
        if isinstance(source, dataset_ops.DatasetV1Adapter):
            earlier.append(source._dataset)
        elif isinstance(source, _Observed) and source.attach:
            return source.attach(recorded)
        else:
            earlier += source._inputs()
    return dataset_ops.DatasetV1Adapter(recorded)


def put_back() -> Undo:
    stock = dataset_ops.DatasetV2.with_options

    @functools.wraps(stock)
    def with_options(self: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        dataset, stats = stock(self, options, *args, **kwargs), options.experimental_stats
        if stats.aggregator is None:
            return dataset
        if stats.latency_all_edges:
            logging.getLogger("meshipu").warning(
                "TensorFlow no longer has latency_all_edges. Apply latency_stats to each dataset "
                "whose latency you want."
            )
        return set_stats_aggregator(stats.aggregator, stats.prefix, stats.counter_prefix)(dataset)

    own_options = property(
        lambda self: vars(self).setdefault("_stats", StatsOptions()),
        lambda self, stats: vars(self).update(_stats=stats),
    )
    names = StatsAggregator, StatsOptions, bytes_produced_stats, latency_stats, set_stats_aggregator
    return together(
        *(supply(tf.data.experimental, x.__name__, x) for x in names),
        replace(tf.data.Options, "experimental_stats", own_options),
        replace(dataset_ops.DatasetV2, "with_options", with_options),
    )
