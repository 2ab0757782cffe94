"""Makes the rewrites, which are meant for large tensors, apply to those of tests."""

import contextlib
import random
from unittest import mock

from meshipu.backends.tensorflow.passes import lanes, tiles
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.passes import fusible, row_writes


@contextlib.contextmanager
def rewriting(count=1, tile=None, fuse=False, seed=None):
    """Gives every device `count` lanes, and tiles of so many entries.

    With a seed, lanes divide each instruction at random, instead of as is cheapest.
    """
    rng = random.Random(seed)

    def at_random(self, instruction):
        return rng.choice([None, *(x for x in instruction.divisions * 2 if x.size >= count)])

    settings = [
        (Rewrites, "for_cpus", lambda *_: Rewrites(fuse, tile is not None, count, True)),
        (fusible, "LARGE", 1),
        (lanes, "_HANDOVER", 0),
        (lanes, "_OPERATIONS_PER_COPY", 1),
        (tiles, "TILE", tile),
        (row_writes, "LARGE_TABLE", 1),
        *([] if seed is None else [(lanes._Lanes, "_choose", at_random), (tiles, "GROWTH", 0)]),
    ]
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.enter_context(mock.patch.object(*setting))
        yield
