"""Updates only the rows of a table that a step has looked up, where the others stay as they are."""

from dataclasses import replace
from typing import NamedTuple

from meshipu.plan.builder import Builder
from meshipu.plan.program import Instruction, Value

# Going through a smaller table takes less time than compiling the write would.
LARGE_TABLE = 2**18


class Rows(NamedTuple):
    """The mode of a write that has two inputs: rows to "add" or "sub", and their indices."""

    how: str


def by_rows(write: Instruction, builder: Builder) -> Instruction:
    """Returns `write`, with `Rows` for each target to which it adds a multiple of a scatter.

    That is what gradient descent does to an embedding, unless replicas have to sum its gradient.
    """
    targets = []
    inputs: list[Value] = []
    for (variable, mode), x in zip(write.attrs["targets"], write.inputs, strict=True):
        found = _scattered(x, builder) if mode in ("add", "sub") else None
        targets.append((variable, Rows(mode) if found else mode))
        inputs += found or [x]
    return replace(write, inputs=tuple(inputs), attrs={"targets": tuple(targets)})


def _scattered(x: Value, builder: Builder) -> tuple[Value, Value] | None:
    """The rows and the indices whose scatter is `x`."""
    maker = builder.producer(x)
    if maker is None or x.size < LARGE_TABLE or x.dtype not in ("float32", "float64"):
        return None
    if maker.kind == "scatter" and not maker.attrs["batch"]:
        rows, indices = maker.inputs
        return (rows, indices) if rows.size < x.size else None
    if maker.attrs.get("op") == "Mul":
        factor, table = sorted(maker.inputs, key=lambda operand: operand.size)
        if not factor.dims and table.dims == x.dims and (found := _scattered(table, builder)):
            builder.origin = maker.origin
            return builder.map("Mul", found[0], factor), found[1]
    return None
