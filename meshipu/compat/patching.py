"""The one way to change another library's modules and classes. Each change can be taken back."""

import functools
from collections.abc import Callable
from typing import Any

Undo = Callable[[], object]


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Sets an attribute of a module or class, whether or not it has one."""
    if name in vars(owner):
        undo = functools.partial(setattr, owner, name, vars(owner)[name])
    else:
        undo = functools.partial(delattr, owner, name)
    setattr(owner, name, value)
    return undo


def supply(owner: Any, name: str, value: Any) -> Undo:
    """Sets an attribute only if the owner has none of that name."""
    return together() if name in vars(owner) else replace(owner, name, value)


def together(*undos: Undo) -> Undo:
    return lambda: [undo() for undo in reversed(undos)]


def divert_construction(stock: type, divert: Callable[..., Any]) -> Undo:
    """Lets `divert(cls, *args, **kwargs)` supply the instance of `stock` or of a subclass.

    The class stays the same object, so it does not matter how or when a program imported it.
    If `divert` returns None, construction goes on as before. As with any `__new__`, Python then
    initializes the result only if it is an instance of `cls`.
    """
    if stock.__new__ is object.__new__:
        # CPython cannot give a class `object.__new__` back, so this equivalent stays for good.
        replace(stock, "__new__", staticmethod(_allocate))
    before: Callable[..., Any] = stock.__new__

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        instance = divert(cls, *args, **kwargs)
        return before(cls, *args, **kwargs) if instance is None else instance

    return replace(stock, "__new__", staticmethod(new))


def _allocate(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return object.__new__(cls)
