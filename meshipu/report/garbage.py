"""Keeps Python's cycle collector away from large programs."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 100_000


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A large program is a million live objects, which Python would search over and over.

    A plan has no cycles, so it is freed all the same.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Makes all objects old, or the next collection of young ones would search them.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


@contextlib.contextmanager
def rare_collection() -> Iterator[None]:
    """For building a TensorFlow graph, which leaves cycles behind and so needs some collections."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _NEW_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
