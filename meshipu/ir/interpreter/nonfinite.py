"""Follows a NaN or an infinity back to the instruction that made it.

A whole program runs once, and each value that is not finite carries its cause along. So one that
comes to nothing, such as a mask of minus infinity before a softmax, is never blamed.
"""

import enum
import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, Origin
from meshipu.ir.interpreter import Interpreter, Scope, kernels
from meshipu.ir.interpreter.arrays import Array, Slices, aligned, cast, typed
from meshipu.ir.program import Program, descendants, every_instruction, makers_of, needed
from meshipu.ir.types import DType, Symbol, Value

# Devices take a subnormal number for zero, which makes these functions infinite.
_POLES = frozenset(map(ops.Map, (Fn.DIVIDE, Fn.LOG, Fn.POW, Fn.RECIPROCAL, Fn.RSQRT, Fn.SQRT)))
# A value may wait on disk if it has this many bytes, for at least this many instructions.
_LARGE, _LONG = 2**24, 100


class Kind(enum.IntEnum):
    """Where a number came from. Of several that meet, the earlier kind is blamed."""

    COMPUTED = enum.auto()  # From finite numbers, and weights among them.
    DATA = enum.auto()
    VARIABLE = enum.auto()
    FIXED = enum.auto()  # From no weights, so it may be meant: a mask, or a schedule.


class Cause(NamedTuple):
    """The instruction at which a NaN or an infinity began.

    Attributes:
        moment: Counts the causes in the order in which they arose.
        event: What happened, to which entries.
        operands: What each was like.
        source: The cause of the infinity from which it made a NaN.
    """

    kind: Kind
    moment: int
    origin: Origin
    event: str
    operands: tuple[str, ...] = ()
    source: "Cause | None" = None


class _Marked(list[Array]):
    """The slices of a value that is not finite, with the causes of its NaNs and its infinities."""

    nan: Cause | None = None
    inf: Cause | None = None


def trace(
    program: Program, symbols: Mapping[Symbol, Any], keys: Mapping[bool, int], room: int
) -> tuple[Cause, Symbol | None] | None:
    """Finds why a result of a whole program is not finite, or why a write spoils a variable.

    Args:
        symbols: As for `interpret`.
        keys: The random key of this run, for each value of `Key.trains`.
        room: The bytes of memory to fill. Further large values wait in temporary files.

    Returns:
        The cause, with the variable if a write was at fault. None if all stays finite.
    """
    return _Tracer(program, symbols, keys).run(room)


def is_finite(x: Array) -> bool:
    return "float" not in x.dtype.name or bool(np.isfinite(x).all())


class _Tracer(Interpreter):
    def __init__(
        self, program: Program, symbols: Mapping[Symbol, Any], keys: Mapping[bool, int]
    ) -> None:
        super().__init__(program, symbols)
        self._keys, self._moments = keys, itertools.count()
        self._makers = makers_of(every_instruction(program.instructions))
        learned = descendants(program.instructions, lambda x: isinstance(x.op, ops.Read))
        self._fixed = makers_of(program.instructions).keys() - learned
        self._looped: list[Slices] = []  # The marked results of the blocks that are running.
        self._spoiled: tuple[Cause, Symbol] | None = None

    def run(self, room: int) -> tuple[Cause, Symbol | None] | None:
        results = set(self._program.results)
        instructions = needed(self._program.instructions, results)
        last_use = {x: at for at, each in enumerate(instructions) for x in each.values}
        scope: dict[Value, Slices] = {}
        held: dict[Value, int] = {}
        for at, instruction in enumerate(instructions):
            self._step(instruction, [self._find(x, scope) for x in instruction.inputs], scope)
            if self._spoiled:
                return self._spoiled
            for x in instruction.outputs:
                if x in results and isinstance(marked := scope[x], _Marked):
                    return _first([marked.nan or marked.inf]), None
                if x.bytes >= _LARGE and not isinstance(instruction.op, ops.Read):
                    if last_use[x] > at + _LONG and sum(held.values()) > room:
                        scope[x][0] = _on_disk(scope[x][0])  # type: ignore[index]
                    else:
                        held[x] = x.bytes
            for x in instruction.values:
                if last_use[x] == at:
                    scope.pop(x, None)
                    held.pop(x, None)
        return None

    def _apply(self, instruction: Instruction, inputs: list[Slices]) -> Sequence[Slices]:
        if isinstance(instruction.op, ops.Key):
            return [[np.uint64(self._keys[instruction.op.trains])]]
        if instruction.op in _POLES and instruction.output.dtype.accumulator == DType.FLOAT32:
            least = np.finfo(np.float32).tiny
            inputs = [[np.where(abs(cast(x, DType.FLOAT32)) < least, x * 0, x)] for (x,) in inputs]
        return super()._apply(instruction, inputs)

    def _call(self, block: Block, arguments: Sequence[Slices], captures: Scope) -> list[Slices]:
        results = super()._call(block, arguments, captures)
        for marked in (x for x in results if isinstance(x, _Marked)):
            self._looped.append(causes := _Marked())
            causes.nan, causes.inf = marked.nan, marked.inf
        return results

    def _step(self, instruction: Instruction, inputs: list[Slices], scope: Scope) -> None:
        outer, self._looped = self._looped, []
        super()._step(instruction, inputs, scope)
        inner, self._looped = self._looped, outer
        for x in instruction.outputs:
            if not is_finite(scope[x][0]):
                scope[x] = self._mark(instruction, inputs, x, scope[x][0], inner)

    def _write(self, op: ops.Write, instruction: Instruction, inputs: list[Slices]) -> None:
        for (variable, mode, _), x, given in zip(op.targets, instruction.inputs, inputs):
            old = typed(self._symbols[variable], x)
            new = given[0] if isinstance(mode, Symbol) else kernels.UPDATES[mode](old, given[0])
            if is_finite(old) and not is_finite(new) and not self._spoiled:
                marked = self._mark(instruction.beside(op, [x], [x]), [given], x, new, [])
                self._spoiled = _first([marked.nan or marked.inf]), variable

    def _mark(
        self,
        instruction: Instruction,
        inputs: list[Slices],
        x: Value,
        array: Array,
        inner: Sequence[Slices],
    ) -> _Marked:
        operands = [
            (y, slices if y.literal is None else self._constant(instruction, slices))
            for y, slices in zip(instruction.inputs, inputs)
        ]
        operands = operands[:1] if isinstance(instruction.op, ops.After | ops.Print) else operands

        def causes(entries: Array, nan: bool) -> tuple[list[Cause], Array]:
            """The operands' NaNs or infinities behind some entries, and the entries without any."""
            found, rest = list[Cause](), entries
            for y, marked in (*operands, *((x, each) for each in inner)):
                if isinstance(marked, _Marked) and (cause := marked.nan if nan else marked.inf):
                    own: Array = np.True_
                    if isinstance(instruction.op, ops.Map):
                        own = aligned((np.isnan if nan else np.isinf)(marked[0]), y.dims, x.dims)
                    if (entries & own).any():
                        found, rest = [*found, cause], rest & ~own
            return found, rest

        result = _Marked([array])
        if (nans := np.isnan(array)).any():
            found, rest = causes(nans, nan=True)
            if rest.any():
                sources, _ = causes(rest, nan=False)
                found.append(self._new(instruction, inputs, x, array, rest, sources))
            result.nan = _first(found)
        if (infinities := np.isinf(array)).any():
            found, rest = causes(infinities, nan=False)
            if rest.any():
                found.append(self._new(instruction, inputs, x, array, rest, []))
            result.inf = _first(found)
        return result

    def _constant(self, user: Instruction, slices: Slices) -> Slices:
        if is_finite(slices[0]):
            return slices
        marked, event = _Marked(slices), f"It uses the constant {float(slices[0])}"
        cause = Cause(Kind.FIXED, next(self._moments), user.origin, event)
        marked.nan, marked.inf = (cause, None) if np.isnan(slices[0]) else (None, cause)
        return marked

    def _new(
        self,
        instruction: Instruction,
        inputs: list[Slices],
        x: Value,
        array: Array,
        entries: Array,
        sources: Sequence[Cause],
    ) -> Cause:
        """Blames an instruction for some entries of its result."""
        op, index = instruction.op, np.unravel_index(np.argmax(entries), entries.shape)
        kind, what = Kind.FIXED if x in self._fixed else Kind.COMPUTED, f"Its {op.name} gives"
        if isinstance(op, ops.Read):
            kind, what = Kind.VARIABLE, "It holds"
        elif isinstance(op, ops.Input):
            kind, what = Kind.DATA if op.needs else Kind.FIXED, "It imports"
        elif isinstance(op, ops.Map):
            spread = (aligned(a, y.dims, x.dims) for y, (a,) in zip(instruction.inputs, inputs))
            numbers = ", ".join(f"{float(np.broadcast_to(a, x.shape)[index]):.6g}" for a in spread)
            what = f"{op.fn.label}({numbers}) gives"
        event = f"{what} {float(array[index])} in {x.dtype}"
        if x.dims:
            place = ", ".join(f"{dim.name}={at}" for dim, at in zip(x.dims, index))
            event += f" at {place}; {int(entries.sum())} of {entries.size} entries are affected"
        operands = tuple(
            self._summary(y, a) for y, (a,) in zip(instruction.inputs, inputs) if y.literal is None
        )
        source = _first(sources) if sources else None
        return Cause(kind, next(self._moments), instruction.origin, event, operands, source)

    def _summary(self, x: Value, array: Array) -> str:
        maker = f" from {self._makers[x].origin.described}" if x in self._makers else ""
        array = cast(array, DType.FLOAT64 if x.dtype == DType.FLOAT64 else DType.FLOAT32)
        finite = np.isfinite(array)
        ends = array.min(where=finite, initial=np.inf), array.max(where=finite, initial=-np.inf)
        facts = [" to ".join(dict.fromkeys(f"{end:.3g}" for end in ends))] if finite.any() else []
        counts = {"zero": array == 0, "infinite": np.isinf(array), "NaN": np.isnan(array)}
        facts += [f"{count} {name}" for name, found in counts.items() if (count := found.sum())]
        return f"{x.described}{maker}: {', '.join(facts)}"


def _first(causes: Iterable[Cause | None]) -> Cause:
    return min(filter(None, causes), key=lambda cause: cause[:2])


def _on_disk(array: Array) -> Array:
    with tempfile.TemporaryFile() as file:
        stored = np.memmap(file, np.uint8, "w+", shape=array.nbytes)
    copy = stored.view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
