"""Turns users' TensorFlow functions into StableHLO, or refuses what XLA cannot do by its name."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from meshipu.backends.xla.sites import signature
from meshipu.compat.internals import graphs
from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import every_instruction
from meshipu.ir.types import DType, Symbol
from meshipu.runtime.functions import spec

_PRINT_OPTIONS = ("first_n", "summarize")


class Calls:
    """Makes plain data of what a program's symbols stand for.

    Attributes:
        symbols: That data, for `backends.xla.tracing.Tracer`.
    """

    def __init__(self, symbols: Mapping[Symbol, Any]) -> None:
        self._given = symbols
        self.symbols: dict[Symbol, Any] = {}

    def add(self, instructions: Iterable[Instruction]) -> None:
        """Raises UserError for the first instruction that XLA cannot compile."""
        for instruction in every_instruction(instructions):
            if any(x.dtype == DType.STRING for x in instruction.outputs):
                _refuse(instruction, "it works on text")
            match op := instruction.op:
                case ops.Call():
                    known = self.symbols.setdefault(op.function, {})
                    if signature(instruction) not in known:
                        function = functools.partial(self._given[op.function], instruction)
                        known[signature(instruction)] = self._convert(instruction, function)
                case ops.Print() if op.options:
                    options = self._given[op.options]
                    self.symbols[op.options] = {x: options.get(x) for x in _PRINT_OPTIONS}
                case ops.Loop() if op.options and "maximum_iterations" in self._given[op.options]:
                    _refuse(instruction, "it has maximum_iterations", "Count in its condition")
                case ops.Write() if any(isinstance(x.mode, Symbol) for x in op.targets):
                    _refuse(instruction, "it has its own assign_fn", "Use mtf.assign")
                case ops.Foreign():
                    _refuse(instruction, "it lowers itself", "Build it from mtf operations")

    def _convert(self, instruction: Instruction, function: Callable[..., Any]) -> bytes:
        import jax
        from jax.experimental import jax2tf

        specs = [spec(x) for x in instruction.inputs]
        traced = graphs.trace(function, specs, "call")
        if any(map(tf.is_symbolic_tensor, traced.external_captures)):
            reason = f"its function uses the tensor {traced.external_captures[0].name!r}"
            _refuse(instruction, reason, "Pass that in, through mtf.import_tf_tensor")
        # XLA would drop an assertion, and draw the same random numbers in every step.
        if effect := next(filter(_has_effect, graphs.every_op(traced)), None):
            _refuse(instruction, f"its function runs {effect.type}")
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype.value) for x in instruction.values]
        given, results = types[: len(specs)], types[len(specs) :]
        call = jax2tf.call_tf(function, has_side_effects=False, output_shape_dtype=results)
        # TensorFlow compiles for its CPU, which gives HLO that suits any device.
        anywhere = [jax.export.DisabledSafetyCheck.platform()]
        export = jax.export.export(jax.jit(call), platforms=["cpu"], disabled_checks=anywhere)
        try:
            with graphs.eagerly(), jax.enable_x64():
                return bytes(export(*given).serialize())
        except (ValueError, tf.errors.OpError) as error:
            _refuse(instruction, _reason(error))


def _has_effect(op: Any) -> bool:
    has_body = any(x.HasField("func") for x in op.node_def.attr.values())
    return (graphs.is_stateful(op) or "PyFunc" in op.type) and not has_body


def _reason(error: BaseException) -> str:
    text = str(error.__cause__ or error)
    missing = re.search(r"No registered '(\w+)' OpKernel", text)
    return (
        f"its function runs {missing[1]}" if missing else text.strip().splitlines()[0].rstrip(".")
    )


def _refuse(instruction: Instruction, reason: str, advice: str = "Change that") -> NoReturn:
    raise UserError(
        f"XLA cannot compile operation {instruction.origin.name!r}: {reason}. {advice}, or choose "
        "the tensorflow back end."
    ) from None
