"""What infeed and outfeed queues share."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError


def read_options(
    queue: str,
    current: Sequence[str],
    old: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> dict[str, Any]:
    """Names a queue's arguments. They are those of older releases if a string comes first."""
    names = old if args and isinstance(args[0], str) else current
    if len(args) > len(names):
        raise TypeError(f"{queue} takes at most these arguments: {', '.join(names)}.")
    options = dict(zip(names, args))
    for name, value in kwargs.items():
        if name in options:
            raise TypeError(f"{queue} got multiple values for argument {name!r}.")
        if name not in (*current, *old):
            raise TypeError(f"{queue} has no argument {name!r}. It takes {', '.join(current)}.")
        options[name] = value
    if options.get("device_ordinal", 0) < 0:
        raise UserError(f"Device ordinal must be >= 0, but it is {options['device_ordinal']}.")
    return options


def check_replicas(name: str, options: Mapping[str, Any], replicas: int) -> None:
    """Older programs state the number of replicas. They count on it, so it has to be right."""
    if options.get("replication_factor", replicas) != replicas:
        raise tf.errors.FailedPreconditionError(
            None,
            None,
            f"The queue {name!r} has replication_factor={options['replication_factor']}, but the "
            f"program has {replicas} replicas: the configured IPUs divided by its shards. Make "
            "them agree, or leave the argument out.",
        )


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Leaves any device scope, loop and control dependency."""
    if tf.executing_eagerly():
        raise UserError(
            "A feed queue is part of a graph, but eager execution is on. Call "
            "tf.compat.v1.disable_eager_execution(), or use `meshipu run --tf1`."
        )
    with tf.init_scope(), tf.device(None):
        yield
