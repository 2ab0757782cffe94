"""Traces stages into TensorFlow functions. Stages that are alike share one."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat import graphs
from meshipu.compat.control_flow import keep_whole
from meshipu.engine.kernels import COMPILED_KERNELS, KERNELS, constant, contract
from meshipu.engine.labels import label_key, label_scope
from meshipu.engine.products import Products
from meshipu.plan.program import Instruction, Value
from meshipu.runtime.control_flow import token
from meshipu.runtime.functions import DeviceFunction, Style, Tensor, spec


class Stages:
    """A cache of traced stages."""

    def __init__(self, products: Products) -> None:
        self._functions: dict[Hashable, DeviceFunction] = {}
        self._kernels = KERNELS | {
            "contract": functools.partial(contract, product=products.multiply)
        }

    def compute(self, stage: Instruction) -> DeviceFunction:
        """The function of a `stage` or `fused` instruction. See `evaluate` for its signature."""
        key = _signature(stage), label_key(stage)
        if key not in self._functions:
            style = _style(stage)
            self._functions[key] = DeviceFunction(
                lambda *arguments: self.evaluate(stage, arguments),
                [spec(x) for x in data(stage.inputs)],
                stage.kind,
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
        kernels = COMPILED_KERNELS if group.kind == "fused" else self._kernels
        tensors = dict(zip(data(group.inputs), arguments))
        for instruction in group.attrs["body"]:
            with tf.name_scope(scope_name(instruction)):
                for x in data(instruction.inputs):
                    if x not in tensors:
                        tensors[x] = constant(x)
                operands = [tensors[x] for x in data(instruction.inputs)]
                if instruction.kind == "op":
                    waits = [tensors[x] for x in _tokens(instruction.inputs) if x in tensors]
                    made = _plain_op(instruction.attrs["op"], operands, waits, device)
                    tensors.update(zip(instruction.outputs, made, strict=True))
                    continue
                if instruction.kind == "fused":
                    results = self.compute(instruction)("", operands)
                elif instruction.kind == "pieces":
                    results = self._in_turn(instruction, operands)
                else:
                    results = kernels[instruction.kind](instruction, *operands)
            for value, tensor in zip(instruction.outputs, tf.nest.flatten(results), strict=True):
                tensor.set_shape(spec(value).shape)
                tensors[value] = tensor
        done = [tensors[x] for x in _tokens(group.outputs)]
        return [*(tensors[x] for x in data(group.outputs)), *([token(done)] if done else [])]

    def _in_turn(self, pieces: Instruction, operands: Sequence[Tensor]) -> list[Tensor]:
        """Each piece waits for the one before, whose memory it can then use."""
        function, count = self.compute(pieces.attrs["piece"]), pieces.attrs["count"]
        columns = [
            [x] * count if cut is None else tf.split(x, count, cut)
            for x, cut in zip(operands, pieces.attrs["cuts"])
        ]
        rows: list[Sequence[Tensor]] = []
        for arguments in zip(*columns):
            with tf.control_dependencies(rows[-1][:1] if rows else []):
                rows.append(function("", arguments))
        return [
            functools.reduce(tf.add, parts) if join is None else tf.concat(parts, join)
            for parts, join in zip(zip(*rows), pieces.attrs["joins"])
        ]


def data(values: Sequence[Value]) -> list[Value]:
    return [x for x in values if x.dtype != "token"]


def _tokens(values: Sequence[Value]) -> list[Value]:
    return [x for x in values if x.dtype == "token"]


def _plain_op(like: Any, operands: list[Tensor], waits: list[Any], device: str) -> list[Any]:
    """The outputs of an `op` instruction, and the op that stands for its token.

    `like` is a TensorFlow op to copy, a function that makes ops, or None to wait and no more.
    """
    with tf.control_dependencies(waits if like else [*waits, *operands]):
        if callable(like):
            outputs = like(*operands)
            return [*outputs, outputs[0].op]
        op = graphs.copy_op(like, operands, device) if like else tf.no_op()
    keep_whole(op)
    return [*op.outputs, op]


def _style(stage: Instruction) -> Style:
    if stage.kind == "fused":
        return "compiled"
    # An error inside a call cancels the run, and "cancelled" may then be all that is reported.
    # Users' functions can fail on purpose, so they become ordinary ops of the graph.
    return "inlined" if stage.attrs["body"][0].kind == "call" else "opaque"


def scope_name(instruction: Instruction) -> str:
    """The user's name for an instruction, in the characters that TensorFlow allows."""
    allowed = (
        c if c.isascii() and (c.isalnum() or c in "_./-") else "_" for c in instruction.origin
    )
    return label_scope(instruction) or "".join(allowed).strip("_./-") or instruction.kind


def _work(member: Instruction) -> Hashable:
    if member.kind == "pieces":
        return tuple({**member.attrs, "piece": _signature(member.attrs["piece"])}.items())
    return _signature(member) if member.kind == "fused" else (member.kind, *member.attrs.items())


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
        for member in group.attrs["body"]
    )
    return group.kind, inputs, body, describe(group.outputs)
