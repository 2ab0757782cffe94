"""Writes a program as text, for people to read. docs/architecture.md explains the notation.

    c:f32[batch=8/rows,out=4]{partial=cols} = contract a b  # einsum
    d:f32[batch=8/rows,out=4] = all_reduce[axes=(cols) how=sum] c

Equal programs give equal text. It rounds numbers and abridges arrays, so it is never read back:
`stored` has the exact form.
"""

import collections
import dataclasses
import enum
import itertools
import re
import string
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, Origin, Phase
from meshipu.ir.layout import axes_text
from meshipu.ir.program import Program
from meshipu.ir.timetable import Task
from meshipu.ir.types import Dim, DType, Symbol, Value

_WIDTH = 100
_INDENT = "  "
_SHOWN_ENTRIES = 6  # Of a literal array.


def render(program: Program) -> str:
    """The program's text, with an instruction on each line."""
    return "\n".join(_Printer().program(program))


def _type(x: Value) -> str:
    if x.dtype == DType.TOKEN:
        return "token"
    dtype = re.sub(r"float|uint|int|complex", lambda word: word[0][0], x.dtype)
    dims = ",".join(map(_dim, x.dims)) if x.static else "?"
    return f"{dtype}[{dims}]" + (f"{{partial={','.join(x.partial)}}}" if x.partial else "")


def _dim(dim: Dim) -> str:
    return f"{_word(dim.name)}={dim.size}" + (f"/{axes_text(dim.axes)}" if dim.axes else "")


def _word(text: str) -> str:
    return text if re.fullmatch(r"[\w/.:-]+", text) else repr(text)


def _number(x: Any) -> str:
    return f"{x:.7g}" if isinstance(x, float | complex) else repr(x)


def _literal(x: Value) -> str:
    array = np.asarray(x.literal, object if x.dtype == DType.STRING else None)
    entries = list(map(_number, array.flat[:_SHOWN_ENTRIES].tolist()))
    if not array.ndim:
        return entries[0]
    return f"{_type(x)}({','.join(entries + ['...'] * (array.size > _SHOWN_ENTRIES))})"


def _task(task: Task) -> str:
    return f"{task[1]}{task[0]}"


def _names() -> Iterator[str]:
    """a to z, then aa, ab and so on, but none that reads as a number."""
    for length in itertools.count(1):
        words = map("".join, itertools.product(string.ascii_lowercase, repeat=length))
        yield from (word for word in words if word not in ("inf", "nan"))


def _attributes(op: ops.AnyOp) -> dict[str, Any]:
    """Those that differ from their defaults, and that show neither as its name nor below it."""
    if isinstance(op, ops.Pipeline):
        return {"schedule": op.timetable.name, "places": op.timetable.places}
    if isinstance(op, ops.Group):
        return {}
    fields, own = sorted(dataclasses.fields(op), key=lambda x: x.kw_only is True), vars(op)
    changed = (x.name for x in fields if own[x.name] != x.default)
    return {x: own[x] for x in changed if not isinstance(own[x], Block | Fn | Instruction)}


def _where(instruction: Instruction | None) -> dict[str, int]:
    if instruction is None:
        return {"place": 0, "turn": 0, "lane": 0}
    return {"place": instruction.place, "turn": instruction.turn, "lane": instruction.lane}


def _comment(origin: Origin) -> str:
    phase = "" if origin.phase == Phase.FORWARD else f"({origin.phase})"
    return " ".join(f"{origin.name} {phase}".split())


def _line(depth: int, *parts: str, comment: str = "") -> list[str]:
    margin, text = _INDENT * depth, " ".join(parts)
    lines = [margin + text]
    if len(lines[0]) > _WIDTH:
        lines = textwrap.wrap(
            lines[0],
            _WIDTH,
            subsequent_indent=margin + 3 * _INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return [*lines[:-1], lines[-1] + (f"  # {comment}" if comment else "")]


class _Printer:
    """Names values and symbols in the order in which it meets them."""

    def __init__(self) -> None:
        self._values: dict[Value, str] = collections.defaultdict(_names().__next__)
        self._namesakes: dict[str, dict[Symbol, int]] = collections.defaultdict(dict)

    def program(self, program: Program) -> Iterator[str]:
        facts: dict[str, Any] = {}
        if program.mesh is not None:
            facts["mesh"] = tuple(f"{axis}:{size}" for axis, size in program.mesh.axes)
        if program.micro_batches > 1:
            facts["micro_batches"] = program.micro_batches
        if program.boundaries:
            facts["boundaries"] = program.boundaries
        title = ("whole" if program.mesh is None else "local") + self._bracket(facts)
        block = Block(program.parameters, program.instructions, program.results)
        return self._block(title, block, None, 0)

    def _block(
        self, title: str, block: Block, outer: Instruction | None, depth: int
    ) -> Iterator[str]:
        parameters = " ".join(map(self._typed, block.parameters))
        yield from _line(depth, f"{title}({parameters}):" if parameters else f"{title}:")
        yield from self._sequence(block.instructions, outer, depth + 1)
        yield from _line(depth + 1, "return", *map(self._operand, block.results))

    def _sequence(
        self, instructions: Iterable[Instruction], outer: Instruction | None, depth: int
    ) -> Iterator[str]:
        """Shows an origin where it changes, and a place, turn or lane that is not `outer`'s."""
        last, around = "", _where(outer)
        for instruction in instructions:
            op = instruction.op
            name = op.fn.label if isinstance(op, ops.Map) else op.name
            call = [name + self._bracket(_attributes(op)), *map(self._operand, instruction.inputs)]
            if where := [f"{k}={n}" for k, n in _where(instruction).items() if n != around[k]]:
                call += ["on", *where]
            if isinstance(op, ops.Group):
                # Its outputs are values of its body, which names them and shows their types.
                body, last = list(self._sequence(op.body, instruction, depth + 1)), ""
                yield from _line(depth, *map(self._operand, instruction.outputs), "=", *call)
                yield from body
                continue
            outputs, origin = map(self._typed, instruction.outputs), _comment(instruction.origin)
            yield from _line(depth, *outputs, "=", *call, comment="" if origin == last else origin)
            last = origin
            for title, block in self._blocks(op):
                yield from self._block(title, block, instruction, depth + 1)

    def _blocks(self, op: ops.AnyOp) -> Iterator[tuple[str, Block]]:
        if isinstance(op, ops.Tiled):
            yield "tile", Block(op.tile.inputs, op.body, op.tile.outputs)
        elif isinstance(op, ops.Pipeline):
            delays = {slot.task: slot.delay for slot in op.timetable.slots}
            for task in op.timetable.tasks:
                work = op.work[task]
                sends = tuple(_task(to) for to, values in work.sends.items() for _ in values)
                facts = {"delay": delays[task], "carries": work.carried, "sends": sends}
                yield _task(task) + self._bracket({k: x for k, x in facts.items() if x}), work.block
        else:
            yield from ((name, x) for name, x in vars(op).items() if isinstance(x, Block))

    def _operand(self, x: Value) -> str:
        return self._values[x] if x.literal is None else _literal(x)

    def _typed(self, x: Value) -> str:
        return f"{self._values[x]}:{_type(x)}"

    def _bracket(self, attributes: Mapping[str, Any]) -> str:
        pairs = " ".join(f"{name}={self._attribute(x)}" for name, x in attributes.items())
        return f"[{pairs}]" if pairs else ""

    def _attribute(self, x: Any) -> str:
        match x:
            case Symbol():
                namesakes = self._namesakes[x.name]
                ordinal = namesakes.setdefault(x, len(namesakes))
                return f"@{_word(x.name)}" + (f"'{ordinal}" if ordinal else "")
            case Dim():
                return f"[{_dim(x)}]"
            case ops.Target():
                return self._attribute((x.variable, x.mode, *["by_rows"] * x.by_rows))
            case ops.Copy():
                return f"{x.operand}[{x.source}:{x.source + x.length}]->{x.target}"
            case enum.Enum():
                return x.name.lower()
            case str():
                return _word(x)
            case tuple():
                return f"({' '.join(map(self._attribute, x))})"
            case frozenset():
                return self._attribute(tuple(sorted(x)))
            case np.generic():
                return _number(x.item())
            case _:
                return _number(x)
