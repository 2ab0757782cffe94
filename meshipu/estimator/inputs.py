"""The tf.data pipeline behind a model's inputs: starts it, reads its batch size, resumes it."""

import logging
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.runtime.host_ops import ancestors

logger = logging.getLogger("meshipu")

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
_LONG_SKIP = 10_000


class _StartInput(tf.train.SessionRunHook):
    def __init__(self, initializer: tf.Operation) -> None:
        self._initializer = initializer

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        session.run(self._initializer)


def open_input(result: Any) -> tuple[tuple[Any, Any], list[tf.train.SessionRunHook]]:
    """Returns an input function's features and labels, and the hooks that start its pipeline."""
    hooks = []
    if isinstance(result, tf.compat.v2.data.Dataset):
        iterator = tf.data.make_initializable_iterator(result)
        hooks.append(_StartInput(iterator.initializer))
        result = iterator.get_next()
    if result is None or (isinstance(result, list | tuple) and len(result) != 2):
        got = "None" if result is None else f"{len(result)} values for each batch"
        raise UserError(
            f"The input function gave {got}. Return a tf.data.Dataset of (features, labels) "
            "pairs; the features may be a dict."
        )
    return (tuple(result) if isinstance(result, list | tuple) else (result, None)), hooks


def tensors_in(structure: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [x for x in flat if isinstance(x, tf.Tensor)]


def are_fed(inputs: Any) -> bool:
    """Whether the inputs come from placeholders, as a serving request's do."""
    kinds = {op.type for op in ancestors(tensors_in(inputs))}
    return bool(kinds & {"Placeholder", "PlaceholderWithDefault"}) and not _readers(inputs)


def dataset_batch_size(inputs: Any) -> int | None:
    """Returns the `n` of the pipeline's last `.batch(n)`, if it can be seen."""
    for reader in _readers(inputs):
        op: Any = _initializer(reader) or reader
        while op.inputs and not any(kind in op.type for kind in _REBATCHING):
            if op.type in _BATCH_SIZE_INPUT:
                size = tf.get_static_value(op.inputs[_BATCH_SIZE_INPUT[op.type]])
                return None if size is None else int(size)
            op = op.inputs[0].op
    return None


class Skip:
    """Moves the pipelines behind `inputs` past the batches that training has already taken."""

    def __init__(self, inputs: Any, batches: int) -> None:
        self._batches = batches
        self._restarts: list[tf.Operation] = []
        self._one_shots: list[tf.Operation] = []
        for reader in _readers(inputs) if batches else ():
            if initializer := _initializer(reader):
                self._restarts.append(_restart_after(batches, reader, initializer))
            else:
                self._one_shots.append(reader)

    def run(self, session: tf.Session) -> None:
        """Call this after the pipelines have been initialized."""
        if not (self._restarts or self._one_shots):
            return
        announce_skip(self._batches)
        session.run(self._restarts)
        for _ in range(self._batches if self._one_shots else 0):
            session.run(self._one_shots)


class ReadFirst(tf.train.SessionRunHook):
    """Reads each batch in a run of its own, and feeds it to the model's run.

    When the input ends inside a run, TensorFlow logs a line for each transfer that this cancels.
    """

    def __init__(self, inputs: Any) -> None:
        tensors = [x for reader in _readers(inputs) for x in reader.outputs]
        self._tensors = tensors if all(x.dtype.is_numpy_compatible for x in tensors) else []

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        values = run_context.session.run(self._tensors)
        return tf.train.SessionRunArgs(None, dict(zip(self._tensors, values)))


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


def _restart_after(batches: int, reader: tf.Operation, initializer: tf.Operation) -> tf.Operation:
    variant, iterator = initializer.inputs
    structure = tuple(tf.TensorSpec.from_tensor(x) for x in reader.outputs)
    with tf.device(initializer.device):
        rest = rest_of_pass(tf.data.experimental.from_variant(variant, structure), batches)
        return tf.raw_ops.MakeIterator(
            dataset=tf.data.experimental.to_variant(rest), iterator=iterator
        )


def _readers(inputs: Any) -> list[tf.Operation]:
    return [op for op in ancestors(tensors_in(inputs)) if op.type in _READERS]


def _initializer(reader: tf.Operation) -> tf.Operation | None:
    initializers = [op for op in reader.inputs[0].consumers() if op.type == "MakeIterator"]
    return initializers[0] if len(initializers) == 1 else None
