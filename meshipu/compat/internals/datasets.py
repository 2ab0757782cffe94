"""Reading a dataset on the thread that wants the element."""

from typing import Any

import tensorflow.compat.v1 as tf


def next_element(iterator: Any) -> list[Any]:
    """An iterator's next tensors, without the two changes of thread that `get_next` makes.

    This blocks one of the session's threads, which may be its only one. So the dataset has to come
    from `with_own_threads`.
    """
    specs = tf.nest.flatten(iterator.element_spec)
    return tf.raw_ops.IteratorGetNextSync(
        iterator=iterator._iterator_resource,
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
