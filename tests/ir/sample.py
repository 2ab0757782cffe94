"""A small local program, built by hand, with every sort of part that a program can have."""

import math

import numpy as np

from meshipu.ir import ops, timetable
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, Origin, Phase
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, DType, Symbol, Value, new_token

ROWS, COLUMNS = Dim("rows", 7, ("x",), 2), Dim("two words", 3)


def floats(*dims, **more):
    return Value(dims, DType.FLOAT32, **more)


def sample():
    x, w, count = floats(ROWS, COLUMNS), floats(COLUMNS), Value((), DType.INT32)
    low, partial, total = x.twin(), floats(COLUMNS, partial=("x",)), w.twin()
    lowest = floats(literal=-math.inf)
    body = (
        Instruction(ops.Map(Fn.MAXIMUM), (x, lowest), (low,), Origin("clip", rank=1), lane=1),
        Instruction(ops.Reduce(ops.Reduction.SUM), (low,), (partial,), Origin("clip"), lane=2),
    )

    i, j, less, k, end = (
        count.twin(),
        count.twin(),
        Value((), DType.BOOL),
        count.twin(),
        count.twin(),
    )
    one = Value((), DType.INT32, literal=1)
    test = Block((i,), (Instruction(ops.Map(Fn.LESS), (i, count), (less,)),), (less,))
    loop = ops.Loop(test, Block((j,), (Instruction(ops.Map(Fn.ADD), (j, one), (k,)),), (k,)))

    number, before, sent, after, final = count.twin(), w.twin(), w.twin(), w.twin(), w.twin()
    leak = Instruction(ops.Map(Fn.LEAKY_RELU, (0.2,)), (total,), (sent,))
    add = Instruction(ops.Map(Fn.ADD), (before, sent), (after,), place=1, turn=1)
    work = {
        (0, "F"): ops.Work(Block((number,), (leak,), (sent,)), (), {(1, "F"): (sent,)}),
        (1, "F"): ops.Work(Block((number, before), (add,), (after,)), (0,), {}),
    }
    pipeline = ops.Pipeline(timetable.build("grouped", [0, 1], training=False), work)

    weight, token, text = Symbol("w", 1), new_token(), Value((), DType.STRING, literal=b"\xff")
    table = floats(Dim("n", 8), literal=np.arange(8, dtype=np.float32) / 4)
    shapeless, done = floats(static=False), new_token()
    write = ops.Write(Symbol("w", 2), (ops.Target(weight, ops.Mode.SUB),))
    instructions = (
        Instruction(ops.Input(Symbol("x"), frozenset({"b:0", "a:0"})), (), (x,), Origin("x")),
        Instruction(ops.Read((weight,)), (), (w,), Origin("x")),
        Instruction(ops.Fused(body), (x,), (partial,), lane=1),
        Instruction(
            ops.AllReduce(("x",), ops.Reduction.SUM, joins_bucket=False), (partial,), (total,)
        ),
        Instruction(loop, (one, count), (end,), Origin("count")),
        Instruction(pipeline, (end, w, total), (final,)),
        Instruction(write, (final,), (token,), Origin("assign", Phase.UPDATE)),
        Instruction(ops.Native(None, keep=True), (text, table, token), (shapeless, done)),
    )
    return Program(instructions, (done, shapeless), (count,), Mesh((("stage", 2), ("x", 2))))
