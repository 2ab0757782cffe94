"""Turns users' TensorFlow functions into StableHLO, or refuses what XLA cannot do by its name."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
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
            subject = f"operation {instruction.origin.described}"
            if any(x.dtype == DType.STRING for x in instruction.outputs):
                _refuse(subject, "it works on text")
            match op := instruction.op:
                case ops.Call():
                    known = self.symbols.setdefault(op.function, {})
                    if signature(instruction) not in known:
                        function = functools.partial(self._given[op.function], instruction)
                        specs = [spec(x) for x in instruction.inputs]
                        known[signature(instruction)] = to_stablehlo(function, specs, subject)
                case ops.Print() if op.options:
                    options = self._given[op.options]
                    self.symbols[op.options] = {x: options.get(x) for x in _PRINT_OPTIONS}
                case ops.Loop() if op.options and "maximum_iterations" in self._given[op.options]:
                    _refuse(subject, "it has maximum_iterations", "Count in its condition")
                case ops.Write() if any(isinstance(x.mode, Symbol) for x in op.targets):
                    _refuse(subject, "it has its own assign_fn", "Use mtf.assign")
                case ops.Foreign():
                    _refuse(subject, "it lowers itself", "Build it from mtf operations")


def to_stablehlo(function: Callable[..., Any], specs: Sequence[Any], subject: str) -> bytes:
    """A function of tensors that returns a list of them, as `jax.export` serializes it."""
    import jax
    from jax.experimental import jax2tf

    from meshipu.backends.xla.settings import portable

    traced = graphs.trace(function, specs, "call")
    if outer := next(filter(tf.is_symbolic_tensor, traced.external_captures), None):
        reason = f"its function uses the tensor {outer.name!r}"
        _refuse(subject, reason, "Pass that in, through mtf.import_tf_tensor")
    if any(x.dtype == tf.string for x in (*specs, *traced.outputs)):
        _refuse(subject, "it works on text")
    # XLA would drop an assertion, and draw the same random numbers in every step.
    for op in filter(_has_effect, graphs.every_op(traced)):
        _refuse(subject, f"its function runs {op.type}")
    # Otherwise its products would leave it to each accelerator to round their operands.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    types = (jax.ShapeDtypeStruct(x.shape.as_list(), x.dtype.name) for x in specs)
    call = jax2tf.call_tf(lambda *xs: list(function(*xs)), has_side_effects=False)
    try:
        with graphs.eagerly():
            return bytes(portable(call, *types).serialize())
    except (ValueError, tf.errors.OpError) as error:
        text = str(error.__cause__ or error).strip()
        missing = re.search(r"No registered '(\w+)' OpKernel", text)
        _refuse(subject, f"its function runs {missing[1]}" if missing else text.splitlines()[0])


def _has_effect(op: Any) -> bool:
    has_body = any(x.HasField("func") for x in op.node_def.attr.values())
    return (graphs.is_stateful(op) or "PyFunc" in op.type) and not has_body


def _refuse(subject: str, reason: str, advice: str = "Change that") -> NoReturn:
    raise UserError(
        f"XLA cannot compile {subject}: {reason.rstrip('.')}. {advice}, or choose the tensorflow "
        "back end."
    ) from None
