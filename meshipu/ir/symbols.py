"""The side table of a program's symbols, which its front end owns and a back end reads."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from meshipu.ir.types import Symbol


class SymbolTable(Mapping[Symbol, Any]):
    """What each symbol stands for: a tensor, a variable or a function of the host framework."""

    def __init__(self) -> None:
        self._things: dict[Symbol, Any] = {}
        self._symbols: dict[Hashable, Symbol] = {}

    def add(self, name: str, thing: Any, key: Hashable = None) -> Symbol:
        """Returns a new symbol for `thing`, or else the one that was added under the same `key`."""
        if key is not None and key in self._symbols:
            return self._symbols[key]
        symbol = self._symbols[key] = Symbol(name, len(self._things))
        self._things[symbol] = thing
        return symbol

    def __getitem__(self, symbol: Symbol) -> Any:
        return self._things[symbol]

    def __iter__(self) -> Iterator[Symbol]:
        return iter(self._things)

    def __len__(self) -> int:
        return len(self._things)
