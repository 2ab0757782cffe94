"""Finds the line of the user's program that a call or an error has come from."""

import functools
import sys
import traceback
from types import FrameType
from typing import Literal

# A model calls these, and they call each other.
_LIBRARIES = (
    *("gin.", "keras.", "mesh_tensorflow.", "numpy.", "tensorflow.", "tf_keras."),
    *(f"{name}." for name in sys.stdlib_module_names),
    *("meshipu.activation.", "meshipu.compat.", "meshipu.named.", "meshipu.nn."),
)
# These call a model, or make operations of their own accord. No line outside them is to blame.
_CALLERS = "meshipu.named.corrections.gradients.", "meshipu.named.checking."
_BUILT_IN = "meshipu.models."


@functools.cache
def _role(module: str) -> Literal["model", "library", "caller"]:
    module += "."
    if module.startswith(_LIBRARIES) and not module.startswith(_CALLERS):
        return "library"
    return (
        "caller" if module.startswith("meshipu.") and not module.startswith(_BUILT_IN) else "model"
    )


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def current_line() -> str:
    """The model's innermost line that is running, as in "net.py, line 3", or "" if none is."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _role(frame.f_globals.get("__name__") or "") == "library":
        frame = frame.f_back
    if frame is None or _role(_module(frame)) == "caller":
        return ""
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def line_of(error: BaseException) -> str:
    """The last line of a user's model that an error has come through so far, or ""."""
    lines = [
        f"{frame.f_code.co_filename}, line {number}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if _role(_module(frame)) == "model" and not _module(frame).startswith(_BUILT_IN)
    ]
    return lines[-1] if lines else ""
