"""A program as a JSON file. docs/formats.md describes the format.

The fields of the program's classes are the format: their annotations say what to make of each part
of a file. So a new op needs no code here, and a file can make only the classes that those
annotations name. Renaming a field, an op or a member of an enumeration takes a new `VERSION`.
"""

import base64
import contextlib
import dataclasses
import enum
import functools
import json
import math
import os
import reprlib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from meshipu import durable
from meshipu.errors import UserError, suggest
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, InvalidProgram, Op, Origin, Phase
from meshipu.ir.program import Program
from meshipu.ir.types import DType, Value
from meshipu.ir.verifier import verify

FORMAT = "meshipu.program"
VERSION = 1

_OPS = {kind.name: kind for kind in typing.get_args(ops.AnyOp)}
# What holds an array of a type that NumPy lacks, without changing an entry.
_HOLDERS = {
    DType.STRING: "object",
    DType.BFLOAT16: "float32",
    DType.FLOAT8_E4M3FN: "float32",
    DType.FLOAT8_E5M2: "float32",
}
# A shape rule takes for granted that an instruction has the right number of outputs, and so on.
_DAMAGE = InvalidProgram, ArithmeticError, AssertionError, LookupError, TypeError, ValueError


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """Writes a program. Of each symbol it keeps the name and number, not what it stands for."""
    writer = _Writer()
    body = writer.fields(program, Program)
    values = [writer.value(x) for x in writer.numbers]
    document = {"format": FORMAT, "version": VERSION, "values": values, "program": body}
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    durable.replace(Path(path), f"{text}\n".encode())


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a program and verifies it. Raises UserError for any file that does not hold one."""
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the program '{path}': {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"'{path}' is cut short, or is not a stored program: it is not JSON ({error})."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UserError(f"'{path}' is not a stored program: its `format` is not {FORMAT!r}.")
    try:
        version = _Reader().read(document.get("version"), int, "version")
        if version <= VERSION:
            program = _Reader().program(document)
            verify(program)
            return program
    except (*_DAMAGE, RecursionError) as error:
        raise UserError(f"The program '{path}' is damaged. {error}") from error
    raise UserError(
        f"The program '{path}' has format version {version}, and this meshipu reads up to version "
        f"{VERSION}. Upgrade meshipu."
    )


@functools.cache
def _annotations(kind: type) -> dict[str, Any]:
    """The type of each field of a dataclass or a named tuple."""
    hints = typing.get_type_hints(kind, localns={"AnyOp": Op})
    if dataclasses.is_dataclass(kind):
        return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    return hints


def _holder(dtype: DType) -> str:
    return _HOLDERS.get(dtype, dtype.removeprefix("q"))


class _Writer:
    """Turns the parts of a program into JSON's types.

    Attributes:
        numbers: Each value's position in the file's table. Instructions refer to it by that.
    """

    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def write(self, x: Any) -> Any:
        match x:
            case Value():
                return self.numbers.setdefault(x, len(self.numbers))
            case Instruction():
                parts = x.op, x.inputs, x.outputs, x.origin, x.place, x.turn, x.lane
                return dict(zip(_annotations(Instruction), map(self.write, parts), strict=True))
            case Origin():  # Its line holds a path of the machine that built the program.
                return self.write((x.name, x.phase, x.rank))
            case Op():
                return {"kind": x.name, **self.fields(x, type(x))}
            case enum.Enum():
                return x.name.lower()
            case tuple():
                return [self.write(item) for item in x]
            case frozenset():
                return self.write(tuple(sorted(x)))
            case Mapping():
                return self.write(tuple(x.items()))
            case _ if dataclasses.is_dataclass(x):
                return self.fields(x, type(x))
            case _:
                return _write_scalar(x)

    def fields(self, x: Any, kind: type) -> dict[str, Any]:
        return {name: self.write(vars(x)[name]) for name in _annotations(kind)}

    def value(self, x: Value) -> dict[str, Any]:
        own = {"dims": x.dims, "dtype": x.dtype, "partial": x.partial, "static": x.static}
        written = {name: self.write(part) for name, part in own.items()}
        if isinstance(x.literal, np.ndarray):
            entries = x.literal.astype(_holder(x.dtype)).ravel().tolist()
            written["literal"] = {"shape": x.literal.shape, "entries": self.write(tuple(entries))}
        elif x.literal is not None:
            written["literal"] = _write_scalar(x.literal)
        return written


def _write_scalar(x: Any) -> Any:
    """What JSON has no form for becomes an object, whose one key says what it is."""
    match x:
        case np.generic():
            return _write_scalar(x.item())
        case bytes():
            return {"bytes": base64.b64encode(x).decode()}
        case complex():
            return {"complex": repr(x)}
        case float() if not math.isfinite(x):
            return {"float": repr(x)}
        case None | int() | float() | str():
            return x
    raise TypeError(f"A program cannot hold {x!r}. A symbol must stand for it.")


def _read_scalar(data: Any) -> Any:
    match data:
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"complex": str(text)}:
            return complex(text)
        case {"float": str(text)}:
            return float(text)
        case int() | float() | str():
            return data
    raise InvalidProgram(f"A constant is {reprlib.repr(data)}, which is no number or text.")


class _Reader:
    """Makes the parts of a program from JSON's types. `where` names a part, for messages."""

    def __init__(self) -> None:
        self._values: list[Value] = []

    def program(self, document: Mapping[str, Any]) -> Program:
        table = self.read(document.get("values"), list, "values")
        self._values = [self._value(x, f"values[{i}]") for i, x in enumerate(table)]
        return self.read(document.get("program"), Program, "program")

    def read(self, data: Any, hint: Any, where: str) -> Any:
        form, arguments = typing.get_origin(hint), typing.get_args(hint)
        if form in (types.UnionType, typing.Union):
            for choice in arguments:
                with contextlib.suppress(InvalidProgram):
                    return self.read(data, choice, where)
        elif form is Literal:
            if data in arguments:
                return data
        elif form is not None:
            return self._collection(self.read(data, list, where), form, arguments, where)
        elif hint is Value:
            if 0 <= self.read(data, int, where) < len(self._values):
                return self._values[data]
        elif hint is Op:
            fields = dict(self.read(data, dict, where))
            name = self.read(fields.pop("kind", None), str, f"{where}.kind")
            if name not in _OPS:
                raise InvalidProgram(f"{where}: There is no op {name!r}.{suggest(name, _OPS)}")
            return self._record(fields, _OPS[name], where)
        elif hint is Origin:
            return Origin(*self.read(data, tuple[str, Phase, int | None], where))
        elif dataclasses.is_dataclass(hint):
            return self._record(self.read(data, dict, where), hint, where)
        elif issubclass(hint, tuple):
            return hint(*self.read(data, _items(hint), where))
        elif issubclass(hint, enum.Enum):
            if isinstance(data, str) and data.upper() in hint.__members__:
                return hint[data.upper()]
        elif hint is float:
            if type(number := _read_scalar(data)) in (int, float):
                return number
        elif type(data) is hint:
            return data
        raise InvalidProgram(f"{where} cannot be {reprlib.repr(data)}.")

    def _collection(self, data: list[Any], form: Any, hints: tuple[Any, ...], where: str) -> Any:
        if form is Mapping:
            form, hints = dict, (types.GenericAlias(tuple, hints),)
        if form is not tuple or hints[-1] is ...:
            hints = hints[:1] * len(data)
        if len(data) != len(hints):
            raise InvalidProgram(f"{where} has {len(data)} items, and needs {len(hints)}.")
        return form(self.read(x, hints[i], f"{where}[{i}]") for i, x in enumerate(data))

    def _record(self, data: Mapping[str, Any], kind: Any, where: str) -> Any:
        """A field that has a default may be absent, so that such a field can be added."""
        hints = _annotations(kind)
        required = {x.name for x in dataclasses.fields(kind) if x.default is dataclasses.MISSING}
        if unknown := data.keys() - hints.keys():
            raise InvalidProgram(f"{where} has an unknown key {min(unknown)!r}.")
        if missing := required - data.keys():
            raise InvalidProgram(f"{where} lacks the key {min(missing)!r}.")
        return kind(**{key: self.read(x, hints[key], f"{where}.{key}") for key, x in data.items()})

    def _value(self, data: Any, where: str) -> Value:
        fields = dict(self.read(data, dict, where))
        literal = fields.pop("literal", None)
        x = self._record(fields, Value, where)
        match literal:
            case None:
                return x
            case {"shape": list(shape), "entries": list(entries)}:
                literal = np.array([*map(_read_scalar, entries)], _holder(x.dtype)).reshape(shape)
            case _:
                literal = _read_scalar(literal)
        return dataclasses.replace(x, literal=literal)


@functools.cache
def _items(kind: type) -> Any:
    """The plain tuple type that has the fields of a named one."""
    return types.GenericAlias(tuple, tuple(_annotations(kind).values()))
