"""The tf.data pipeline behind a model's inputs: finds it, and reads its batch size."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.runtime.host_ops import ancestors

# Where each batching operation takes its batch size, counted from the end of its inputs if < 0.
_BATCH_SIZE_INPUT = {
    "BatchDatasetV2": 1,
    "MapAndBatchDataset": -3,
    "PaddedBatchDatasetV2": 1,
    "ParallelBatchDataset": 1,
    "QueueDequeueUpToV2": 1,
}
# The queues are those of `numpy_input_fn` and `pandas_input_fn`.
_READERS = ("IteratorGetNext", "QueueDequeueManyV2", "QueueDequeueUpToV2")
_REBATCHING = ("FlatMap", "Interleave", "Rebatch", "Unbatch", "Window")


def tensors_in(structure: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [x for x in flat if isinstance(x, tf.Tensor)]


def are_fed(inputs: Any) -> bool:
    """Whether the inputs come from placeholders, as a serving request's do."""
    kinds = {op.type for op in ancestors(tensors_in(inputs))}
    return bool(kinds & {"Placeholder", "PlaceholderWithDefault"}) and not readers_of(inputs)


def dataset_batch_size(inputs: Any) -> int | None:
    """Returns the `n` of the pipeline's last `.batch(n)`, if it can be seen."""
    for reader in readers_of(inputs):
        op: Any = initializer_of(reader) or reader
        while op.inputs and not any(kind in op.type for kind in _REBATCHING):
            if op.type in _BATCH_SIZE_INPUT:
                size = tf.get_static_value(op.inputs[_BATCH_SIZE_INPUT[op.type]])
                return None if size is None else int(size)
            op = op.inputs[0].op
    return None


class ReadFirst(tf.train.SessionRunHook):
    """Reads each batch in a run of its own, and feeds it to the model's run.

    When the input ends inside a run, TensorFlow logs a line for each transfer that this cancels.
    """

    def __init__(self, inputs: Any) -> None:
        tensors = [x for reader in readers_of(inputs) for x in reader.outputs]
        self._tensors = tensors if all(x.dtype.is_numpy_compatible for x in tensors) else []

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        values = run_context.session.run(self._tensors)
        return tf.train.SessionRunArgs(None, dict(zip(self._tensors, values)))


def readers_of(inputs: Any) -> list[tf.Operation]:
    return [op for op in ancestors(tensors_in(inputs)) if op.type in _READERS]


def initializer_of(reader: tf.Operation) -> tf.Operation | None:
    initializers = [op for op in reader.inputs[0].consumers() if op.type == "MakeIterator"]
    return initializers[0] if len(initializers) == 1 else None
