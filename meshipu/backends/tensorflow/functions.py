"""Traces groups of instructions into TensorFlow functions. Groups that are alike share one."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.kernels import constant, emit_kernel
from meshipu.backends.tensorflow.labels import label_key, label_scope
from meshipu.backends.tensorflow.products import Products
from meshipu.compat.internals import graphs
from meshipu.compat.internals.control_flow import keep_whole
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, InvalidProgram
from meshipu.ir.types import DType, Symbol, Value
from meshipu.runtime.control_flow import token
from meshipu.runtime.functions import DeviceFunction, Style, Tensor, spec


class Functions:
    """A cache of traced `Function` and `Fused` instructions."""

    def __init__(self, products: Products, symbols: Mapping[Symbol, Any]) -> None:
        self._products, self._symbols = products, symbols
        self._functions: dict[Hashable, DeviceFunction] = {}

    def of(self, group: Instruction) -> DeviceFunction:
        """See `evaluate` for its signature."""
        op = _as_group(group)
        key = _signature(group), label_key(op)
        if key not in self._functions:
            style = _style(op)
            self._functions[key] = DeviceFunction(
                lambda *arguments: self.evaluate(group, arguments),
                [spec(x) for x in data(group.inputs)],
                op.name,
                style,
                effects=style == "inlined",
            )
        return self._functions[key]

    def evaluate(
        self, group: Instruction, arguments: Sequence[Tensor], device: str = ""
    ) -> list[Tensor]:
        """Adds a group's ops to the default graph: a function, or with a `device`, any graph.

        Tokens are no arguments: the caller waits for them. If the group gives out any tokens, one
        last result stands for them all.
        """
        tensors, compiled = (
            dict(zip(data(group.inputs), arguments)),
            isinstance(group.op, ops.Fused),
        )
        for instruction in _as_group(group).body:
            with tf.name_scope(scope_name(instruction)):
                for x in data(instruction.inputs):
                    if x not in tensors:
                        tensors[x] = constant(x)
                operands = [tensors[x] for x in data(instruction.inputs)]
                if isinstance(op := instruction.op, ops.Native):
                    waits = [tensors[x] for x in _tokens(instruction.inputs) if x in tensors]
                    made = _native(op.op and self._symbols[op.op], operands, waits, device)
                    tensors.update(zip(instruction.outputs, made, strict=True))
                    continue
                results = self._member(instruction, operands, compiled)
            for value, tensor in zip(instruction.outputs, results, strict=True):
                tensor.set_shape(spec(value).shape)
                tensors[value] = tensor
        done = [tensors[x] for x in _tokens(group.outputs)]
        return [*(tensors[x] for x in data(group.outputs)), *([token(done)] if done else [])]

    def _member(
        self, instruction: Instruction, operands: Sequence[Tensor], compiled: bool
    ) -> Sequence[Tensor]:
        op = instruction.op
        if isinstance(op, ops.AnyKernel):
            return [emit_kernel(instruction, op, operands, self._products, compiled)]
        if isinstance(op, ops.Fused):
            return self.of(instruction)("", operands)
        if isinstance(op, ops.Tiled):
            return self._in_turn(op, operands)
        if isinstance(op, ops.Call):
            return self._symbols[op.function](instruction, *operands)
        raise InvalidProgram(f"A function cannot hold a {op.name}.")

    def _in_turn(self, op: ops.Tiled, operands: Sequence[Tensor]) -> list[Tensor]:
        """Each tile waits for the one before and for the sums so far, and can use their memory."""
        function = self.of(op.tile)
        columns = [
            [x] * op.count if cut is None else tf.split(x, op.count, cut)
            for x, cut in zip(operands, op.cuts)
        ]
        rows: list[Sequence[Tensor]] = []
        for arguments in zip(*columns):
            with tf.control_dependencies(rows[-1] if rows else []):
                row = function("", arguments)
            if rows:
                row = [x + y if at is None else y for x, y, at in zip(rows[-1], row, op.joins)]
            rows.append(row)
        return [
            parts[-1] if join is None else tf.concat(parts, join)
            for parts, join in zip(zip(*rows), op.joins)
        ]


def _as_group(instruction: Instruction) -> ops.Group:
    assert isinstance(instruction.op, ops.Group)
    return instruction.op


def data(values: Sequence[Value]) -> list[Value]:
    return [x for x in values if x.dtype != DType.TOKEN]


def _tokens(values: Sequence[Value]) -> list[Value]:
    return [x for x in values if x.dtype == DType.TOKEN]


def _native(like: Any, operands: list[Tensor], waits: list[Any], device: str) -> list[Any]:
    """The outputs of a `Native` instruction, and the op that stands for its token.

    `like` is a TensorFlow op to copy, a function that makes ops, or None to wait and no more.
    """
    with tf.control_dependencies(waits if like else [*waits, *operands]):
        if callable(like):
            outputs = like(*operands)
            return [*outputs, outputs[0].op]
        op = graphs.copy_op(like, operands, device) if like else tf.no_op()
    keep_whole(op)
    return [*op.outputs, op]


def _style(op: ops.Group) -> Style:
    if isinstance(op, ops.Fused):
        return "compiled"
    # An error inside a call cancels the run, and "cancelled" may then be all that is reported.
    # Users' functions can fail on purpose, so they become ordinary ops of the graph. So does an
    # overwrite, since a call holds on to its arguments, and it would have to copy them.
    return "inlined" if isinstance(op.body[0].op, ops.Call | ops.Overwrite) else "opaque"


def scope_name(instruction: Instruction) -> str:
    """The user's name for an instruction, in the characters that TensorFlow allows."""
    allowed = (
        c if c.isascii() and (c.isalnum() or c in "_./-") else "_" for c in instruction.origin.name
    )
    return label_scope(instruction) or "".join(allowed).strip("_./-") or instruction.op.name


def _work(member: Instruction) -> Hashable:
    if isinstance(op := member.op, ops.Tiled):
        return _signature(op.tile), op.count, op.cuts, op.joins
    return _signature(member) if isinstance(op, ops.Fused) else op


def _signature(group: Instruction) -> Hashable:
    """Equal for two groups that compute the same function, such as those of repeated layers."""
    numbers: dict[Value, int] = {}

    def describe(values: Sequence[Value]) -> Hashable:
        return tuple(
            (numbers.setdefault(x, len(numbers)), x.dims, x.dtype, x.static, repr(x.literal))
            for x in values
        )

    inputs = describe(group.inputs)
    body = tuple(
        (
            _work(member),
            describe(member.inputs),
            describe(member.outputs),
        )
        for member in _as_group(group).body
    )
    return group.op.name, inputs, body, describe(group.outputs)
