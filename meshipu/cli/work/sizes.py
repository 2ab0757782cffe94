"""Refuses a job that is too large before it is built, and clears up after one that is refused."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from meshipu import paths
from meshipu.cost import room

if TYPE_CHECKING:
    from meshipu.cli.work.job import Job

# A parameter may count layers if its default is small, and is worth a look once it is large.
_FEW, _MANY = 32, 100
# Less than the Python objects of one operation take.
_OPERATION_BYTES = 1000
# Less than the shuffle holds for each example of a batch, while it works out which they are.
_SHUFFLE_BYTES = 64


def require_batches(job: "Job", count: int = 1) -> None:
    """Raises TooLargeError unless this process can hold `count` training batches."""
    import tensorflow as tf

    example = tf.nest.flatten(job.train.batch(job.seed, 0, 1))
    each = max(count * sum(x.nbytes for x in example if x is not None), _SHUFFLE_BYTES)
    available = room.of_process()
    room.require(
        available,
        f"--batch_size={job.batch_size}",
        {f"{count * job.batch_size:,} examples": job.batch_size * each},
        f"Lower it to well under {int(available.bytes) // each:,}. The model's "
        f"default is {job.recipe.batch_size}.",
    )


def require_depth(job: "Job", training: bool) -> None:
    """Raises TooLargeError if the model has too many layers, which would take hours to build.

    It builds the model with a few, and sees what each further one adds.
    """
    few = {
        name: default
        for name, default in job.recipe.params.items()
        if type(default) is int and 0 < default <= _FEW and job.params[name] >= _MANY
    }
    for name, default in few.items():
        if each := _growth(job, few, name, training):
            from meshipu.runtime import servers

            available = servers.room()
            room.require(
                available,
                f"The model with {name}={job.params[name]}",
                {"its variables and its graph": (job.params[name] - default) * each},
                f"Lower {name} to well under {default + int(available.bytes) // each:,}.",
            )


def _growth(job: "Job", few: Mapping[str, int], name: str, training: bool) -> int:
    """The bytes that raising a parameter by 1 adds, if that steadily adds operations. Else 0."""

    def weigh(more: int) -> np.ndarray:
        small = dataclasses.replace(job, params={**job.params, **few, name: few[name] + more})
        return np.array(small.weigh(job.parts[0].batch(0, 0, 2), training), object)

    # The model need not take these values. A real fault shows when it is built.
    with contextlib.suppress(Exception):
        first, second = weigh(0), weigh(1)
        variables, operations = second - first
        if operations > 0 and all(weigh(2) - second == second - first):
            return max(variables + operations * _OPERATION_BYTES, 0)
    return 0


@contextlib.contextmanager
def leaving_nothing(folder: paths.AnyPath) -> Iterator[None]:
    """If the work is too large, removes the folders that were made for it."""
    from meshipu import checkpoint
    from meshipu.checkpoint.lock import FolderLock

    above = folder.parents if isinstance(folder, Path) else ()
    new = [path for path in (folder, *above) if not path.exists()]
    try:
        yield
    except (room.TooLargeError, MemoryError):
        if new:
            with FolderLock(folder):
                if not checkpoint.latest(folder):
                    paths.remove(folder)
            with contextlib.suppress(OSError):  # Another run has moved in.
                for parent in new[1:]:
                    parent.rmdir()
        raise
