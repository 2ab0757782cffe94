"""Graphcore's reader of profiles. Programs import it whether or not they profile."""

from typing import Any, NoReturn


def openReport(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "pva.openReport needs a report from Poplar, Graphcore's compiler, and meshipu has none. "
        "Run without the program's profiling option, or use TensorFlow's own profiler."
    )
