"""Turns instructions into JAX operations on one device's slices."""

import collections
import itertools
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, assert_never

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from meshipu.backends.xla import cpu
from meshipu.backends.xla.attention.kernels import attend
from meshipu.backends.xla.collectives import Collectives
from meshipu.backends.xla.elementwise import exact_quotient
from meshipu.backends.xla.kernels import add_rows, elementwise, emit_kernel
from meshipu.backends.xla.sites import Site, signature
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, InvalidProgram, expect
from meshipu.ir.interpreter.arrays import cast
from meshipu.ir.program import needed
from meshipu.ir.types import DType, Symbol, Value

Scope = MutableMapping[Value, Any]
_TOKEN = np.True_
NO_FAULT = np.zeros(3, np.int32)


class Tracer:
    """Traces the work of one compiled function.

    Args:
        symbols: For each `Call`, its function as `jax.export` serializes it, by `signature`.
            For each `Print`, any options.
        checks: The ranges that the devices check. The others are the host's to check.

    Attributes:
        fault: Which of `checks` has failed first, counted from 1, and the two halves of its index.
    """

    def __init__(
        self, site: Site, symbols: Mapping[Symbol, Any], checks: Sequence[ops.CheckRange]
    ) -> None:
        self._site, self._symbols, self._checks = site, symbols, checks
        self._collectives = Collectives(site)
        self._forms = cpu.Forms((), {}) if site.platform == "cpu" else None
        self.fault: Any = NO_FAULT

    def run(self, instructions: Sequence[Instruction], scope: Scope) -> None:
        """Adds the outputs of the instructions to `scope`."""
        rounded = {x.inputs[0] for x in instructions if _rounds_off(x)}
        for instruction in (cpu.in_buckets if self._forms else _narrowed)(instructions):
            inputs = [self.find(x, scope) for x in instruction.inputs]
            with jax.named_scope(instruction.origin.name or instruction.op.name):
                if instruction.outputs[0] in rounded and instruction.op == ops.Map(Fn.DIVIDE):
                    made: Sequence[Any] = [elementwise(instruction, exact_quotient, inputs)]
                else:
                    made = self._apply(instruction, inputs, scope)
            scope.update(zip(instruction.outputs, made))

    def find(self, x: Value, scope: Scope) -> Any:
        if x.dtype == DType.TOKEN:
            return _TOKEN
        return scope[x] if x.literal is None else _constant(x)

    def agree(self) -> None:
        """Gives every device of the site the same `fault`."""
        meet, axes, highest = self._collectives, tuple(self._site.mesh.sizes), ops.Reduction.MAX
        own = jnp.where(self.fault[0] > 0, meet.coordinate(*axes), -1)
        is_chosen = own == meet.reduce(own, highest, axes)
        self.fault = meet.reduce(jnp.where(is_chosen, self.fault, 0), ops.Reduction.SUM, axes)

    def written(self, target: ops.Target, old: Array, *given: Array) -> Array:
        """A variable's new value, which after a fault is its old one."""
        expect(isinstance(target.mode, ops.Mode), "A user's own kind of write needs TensorFlow.")
        is_sound = self.fault[0] == 0
        if target.by_rows:
            rows, indices = given
            indices = jnp.where(is_sound, indices, -1) if self._checks else indices
            return add_rows(old, -rows if target.mode == ops.Mode.SUB else rows, indices)
        (new,) = given
        if target.mode != ops.Mode.SET:
            new = lax.add(old, new) if target.mode == ops.Mode.ADD else lax.sub(old, new)
        return jnp.where(is_sound, new, old) if self._checks else new

    def _apply(self, instruction: Instruction, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        op = instruction.op
        if self._forms and (faster := self._forms.emit(instruction, *inputs)) is not None:
            return [faster]
        if isinstance(op, ops.AnyKernel):
            return [emit_kernel(instruction, op, *inputs)]
        if isinstance(op, ops.AnyCollective):
            return self._collectives.emit(instruction, op, *inputs)
        if isinstance(op, ops.AnyAbstract):
            raise InvalidProgram(f"A local program holds no {op.name}.")
        match op:
            case ops.Coordinate():
                return [self._collectives.coordinate(*op.axes)]
            case ops.Attention() | ops.AttentionGradient():
                return attend(instruction, op, self._site, *inputs)
            case ops.After():
                return self._after(instruction, inputs, scope)
            case ops.CheckRange():
                self._check(op, *inputs)
                return inputs
            case ops.Print():
                self._print(op, instruction, inputs[1:])
                return inputs[:1]
            case ops.Call():
                function = jax.export.deserialize(
                    bytearray(self._symbols[op.function][signature(instruction)])
                ).call
                if self._site.folds:
                    function = jax.custom_batching.sequential_vmap(function)
                return function(*inputs)
            case ops.Loop():
                return self._loop(op, inputs, scope)
            case ops.Pipeline():
                return self._accumulate(
                    op, inputs[0], inputs[1 : 1 + len(instruction.outputs)], scope
                )
            case ops.Input() | ops.Key() | ops.Read() | ops.Write():
                raise InvalidProgram(f"A {op.name} belongs at the top level of a program.")
            case ops.Cond() | ops.Foreign() | ops.Native():
                raise InvalidProgram(f"A {op.name} needs TensorFlow.")
            case ops.Function() | ops.Fused() | ops.Tiled():
                raise InvalidProgram(f"A {op.name} is the TensorFlow back end's.")
            case _:
                assert_never(op)

    def _call(self, block: Block, arguments: Sequence[Any], outer: Scope) -> list[Any]:
        scope = {**outer, **dict(zip(block.parameters, arguments))}
        self.run(needed(block.instructions, block.results), scope)
        return [self.find(x, scope) for x in block.results]

    def _after(self, instruction: Instruction, inputs: list[Any], scope: Scope) -> list[Any]:
        """XLA drops from a barrier what nothing reads after it, so the awaited values pass too."""
        count, values = len(instruction.outputs), instruction.inputs
        awaited = [x for x in values[count:] if x in scope and x.dtype != DType.TOKEN]
        if not awaited:
            return inputs[:count]
        passed, later = lax.optimization_barrier((inputs[:count], [scope[x] for x in awaited]))
        scope.update(zip(awaited, later))
        return passed

    def _check(self, op: ops.CheckRange, indices: Array) -> None:
        if op not in self._checks or not indices.size:
            return
        wide = indices.astype(jnp.int64 if indices.dtype.itemsize > 4 else jnp.int32)
        worst = jnp.where(wide.min() < op.lowest, wide.min(), wide.max())
        fails = (self.fault[0] == 0) & ((worst < op.lowest) | (worst >= op.size))
        halves = lax.bitcast_convert_type(worst.astype(jnp.int64), jnp.int32)
        self.fault = jnp.where(
            fails, jnp.append(jnp.int32(self._checks.index(op) + 1), halves), self.fault
        )

    def _print(self, op: ops.Print, instruction: Instruction, shown: Sequence[Array]) -> None:
        options = self._symbols[op.options] if op.options else {}
        printer = _Printer(op.headings(instruction), *map(options.get, ("summarize", "first_n")))
        jax.debug.callback(printer, self._collectives.coordinate(*self._site.mesh.sizes), *shown)

    def _loop(self, op: ops.Loop, inputs: list[Any], scope: Scope) -> list[Any]:
        def holds(state: tuple[Any, list[Any]]) -> Array:
            self.fault, carried = state
            return self._call(op.condition, carried, scope)[0].reshape(())

        def advance(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            self.fault, carried = state
            if self._checks:  # A test cannot hand on what it finds wrong.
                self._call(op.condition, carried, scope)
            results = self._call(op.body, carried, scope)
            return self.fault, results

        initial = self.fault, inputs[: len(op.body.parameters)]
        forms = self._forms
        self._forms = forms and cpu.Forms(op.body.instructions, scope)
        self.fault, final = lax.while_loop(holds, advance, initial)
        self._forms = forms
        return final

    def _accumulate(
        self, op: ops.Pipeline, count: Any, initial: list[Any], scope: Scope
    ) -> list[Any]:
        """A pipeline of one stage takes one micro-batch after another."""

        def advance(number: Array, state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            self.fault, carried, sent = state[0], list(state[1]), dict(scope)
            for block, positions, _ in map(op.work.__getitem__, op.timetable.tasks):
                results = self._call(block, [number, *(carried[i] for i in positions)], sent)
                sent.update(zip(block.results, results))
                for position, x in zip(positions, results):
                    carried[position] = x
            return self.fault, carried

        self.fault, final = lax.fori_loop(np.int32(0), count, advance, (self.fault, initial))
        return final


def _narrowed(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Has a 16-bit product that is rounded at once give that type, and not write float32 first.

    An accelerator still sums in float32. XLA drops the wide product, unless it is a result.
    """
    uses = collections.Counter(x for instruction in instructions for x in instruction.inputs)
    products = {x.output: x for x in instructions if isinstance(x.op, ops.Contract | ops.Convolve)}
    for instruction in instructions:
        if instruction.op == ops.Map(Fn.CAST) and uses[wide := instruction.inputs[0]] == 1:
            product = products.get(wide)
            if product and {x.dtype for x in product.inputs} == {instruction.output.dtype}:
                instruction = product.beside(product.op, product.inputs, instruction.outputs)
        yield instruction


def _rounds_off(instruction: Instruction) -> bool:
    """Whether the last bit of its operand can change its result by 1."""
    fn = instruction.op.fn if isinstance(instruction.op, ops.Map) else None
    return fn in (Fn.CEIL, Fn.FLOOR) or (fn == Fn.CAST and instruction.output.dtype.is_integer)


def _constant(x: Value) -> Any:
    with np.errstate(all="ignore"):
        return lax.convert_element_type(cast(x.literal, x.dtype), x.dtype.value)


class _Printer:
    """Prints as the TensorFlow back end does, for the first device alone."""

    def __init__(self, headings: Sequence[str], summarize: int | None, times: int | None) -> None:
        self._headings, self._summarize = headings, summarize
        self._left = -1 if times is None else times

    def __call__(self, device: Any, *arrays: Any) -> None:
        if device or not self._left:
            return
        self._left -= 1
        pairs = itertools.zip_longest(self._headings, map(self._text, arrays))
        print(*filter(None, itertools.chain(*pairs)), sep="\n", file=sys.stderr, flush=True)

    def _text(self, array: Any) -> str:
        edge, is_float = ops.Print.edge(array.size, self._summarize), "float" in array.dtype.name
        if array.ndim and not edge:
            return "[...]"
        return np.array2string(
            np.asarray(array, float if is_float else None),
            max_line_width=sys.maxsize,
            formatter={"float": "{:g}".format, "int": str, "bool": "{:b}".format},
            threshold=sys.maxsize if edge < 0 else 0,
            edgeitems=edge,
        )
