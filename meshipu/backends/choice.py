"""Which back end runs a mesh: the one that it names, the process's, or the machine's default."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from meshipu import accelerators
from meshipu.backends import Backend
from meshipu.backends.bridge import XlaBackend
from meshipu.backends.tensorflow import TensorFlowBackend
from meshipu.errors import UserError, suggest

BACKENDS: dict[str, Backend] = {x.name: x for x in (TensorFlowBackend(), XlaBackend())}

_chosen: list[str | None] = [None]


def check(name: Any) -> str | None:
    """Returns a back end's name in lower case, or None for no choice."""
    if name is not None and not (isinstance(name, str) and name.lower() in BACKENDS):
        raise UserError(
            f"There is no back end {name!r}.{suggest(str(name), BACKENDS)} The back ends are: "
            f"{', '.join(BACKENDS)}."
        )
    return name and name.lower()


def choose(name: str | None) -> Callable[[], object]:
    """Makes this the back end of every mesh that names none, and returns what takes that back."""
    _chosen.append(check(name) or chosen())
    return _chosen.pop


@contextlib.contextmanager
def choosing(name: str | None) -> Iterator[None]:
    undo = choose(name)
    try:
        yield
    finally:
        undo()


def chosen() -> str | None:
    return _chosen[-1]


def accelerator() -> str | None:
    """What JAX can use where meshes run: "gpu", "tpu" or None. That is on the workers, if any."""
    servers = sys.modules.get("meshipu.runtime.servers")
    if servers and servers.workers():
        kinds = {worker.accelerator for worker in servers.workers()}
        return kinds.pop() if len(kinds) == 1 else None
    return accelerators.usable()


def resolve(name: str | None, suits_xla: bool = True) -> Backend:
    """The back end for a mesh that is to run. One that does not suit xla never gets it unasked."""
    if name := check(name) or chosen():
        return BACKENDS[name]
    import tensorflow as tf

    if accelerator() and suits_xla and not tf.compat.v1.executing_eagerly_outside_functions():
        return BACKENDS["xla"]
    if not accelerator() and not tf.config.list_physical_devices("GPU"):
        accelerators.report_idle()
    return BACKENDS["tensorflow"]
