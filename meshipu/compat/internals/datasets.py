"""Reading a dataset on the thread that wants the element."""

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator


def start_iterator(dataset: Any) -> Any:
    """The handle of a new eager iterator, which lasts as long as the handle does."""
    return handle_of(OwnedIterator(dataset))


def restart_iterator(handle: Any, dataset: Any) -> None:
    tf.raw_ops.MakeIterator(dataset=dataset._apply_debug_options()._variant_tensor, iterator=handle)


def handle_of(iterator: Any) -> Any:
    return iterator._iterator_resource


def next_element(handle: Any, element_spec: Any) -> list[Any]:
    """An iterator's next tensors, without the two changes of thread that `get_next` makes.

    This blocks one of the session's threads, which may be its only one. So the dataset has to come
    from `with_own_threads`.
    """
    specs = tf.nest.flatten(element_spec)
    return tf.raw_ops.IteratorGetNextSync(
        iterator=handle,
        output_types=[x.dtype for x in specs],
        output_shapes=[x.shape for x in specs],
    )


def with_own_threads(dataset: Any) -> Any:
    # The public `options()` logs a warning in a graph.
    if dataset._options_attr.threading.private_threadpool_size is not None:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0
    return dataset.with_options(options)
