"""Runs a list of passes, and lets tests and tools watch."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from meshipu.ir.program import Program

P = TypeVar("P", bound=Program)
C = TypeVar("C")

# Is given each pass's name and the program that it has returned.
Observer = Callable[[str, Program], object]

_observers: list[Observer] = []


def run(passes: Iterable[Callable[[P, C], P]], program: P, context: C) -> P:
    for each in passes:
        given, program = program, each(program, context)
        for observer in _observers if program is not given else ():
            observer(each.__name__, program)
    return program


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows `observer` the result of every pass that changes its program meanwhile."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
