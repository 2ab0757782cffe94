"""The verifier refuses each kind of broken program, and says where and why."""

import re
import typing

import pytest

from meshipu.ir import ops, timetable
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, InvalidProgram, Origin
from meshipu.ir.layout import Mesh
from meshipu.ir.ops import Copy, Mode, Reduction, Role, Target, Work
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, DType, Symbol, Value, new_token
from meshipu.ir.verifier import verify

MESH = Mesh.parse("x:2,stage:2")
A, B, C = Dim("a", 3), Dim("b", 4), Dim("c", 5)
AX, BX = (dim._replace(axes=("x",), parts=2) for dim in (A, B))
NEG, SUM, NAME = ops.Map(Fn.NEG), Reduction.SUM, Symbol("name")


def floats(*dims, partial=()):
    return Value(dims, DType.FLOAT32, partial)


def ints(*dims):
    return Value(dims, DType.INT32)


def applying(op, inputs, *outputs, place=0):
    return Instruction(op, tuple(inputs), outputs, Origin("layer"), place)


def passing_on(x):
    return Block((x,), (), (x,))


def giving(x):
    return Block((), (), (x,))


V, STRANGER, YES = floats(A), floats(A), Value((), DType.BOOL, literal=True)
NEGATION, ELSEWHERE = (applying(NEG, [V], floats(A), place=place) for place in (0, 1))
TILE = applying(ops.Function((NEGATION,)), [V], NEGATION.output)
TIMETABLE = timetable.build("grouped", [0], training=False)


def pipeline(block, carried=(0,)):
    return ops.Pipeline(TIMETABLE, {(0, "F"): Work(block, carried, {})})


# An op, its inputs, its output, and a part of the complaint.
WHOLE = [
    (NEG, [V, V], floats(A), "It takes 1 operands"),
    (NEG, [V], floats(A, B), "has the dimensions of all its operands"),
    (NEG, [V], ints(A), "The result is of float32"),
    (NEG, [V], Value((A,), DType.FLOAT32, literal=1), "An output is a literal"),
    (NEG, [V], V, "An output has been made before"),
    (NEG, [floats(AX)], floats(AX), "'a' is not split as the mesh allows"),
    (ops.Map(Fn.ADD), [V, ints(A)], floats(A), "The operands have one type"),
    (ops.Contract(), [V], floats(A), "It takes 2 inputs"),
    (ops.Contract(), [floats(A, B), floats(B, C)], floats(A), "only dimensions that both"),
    (ops.Reduce(SUM), [floats(A, B, C)], floats(B, A), "keeps the operand's order"),
    (ops.Cumsum(1, False, False), [V], floats(A), "has a dimension at that position"),
    (ops.Accumulate(None, ""), [V], floats(B, A), "Only a stack takes a second operand"),
    (
        ops.Convolve(Role.RESPONSE, (1,), (0,)),
        [floats(A, B), floats(A, B, C)],
        floats(A, B),
        "joins the two sets of channels",
    ),
    (ops.Lookup(B), [V, ints(C)], floats(C), "The table has that dimension"),
    (ops.SegmentSum(A), [V, ints(A)], floats(A), "Only the result has that dimension"),
    (ops.TopK(0), [V], ints(B), "Keys are integers"),
    (ops.CheckRange("", "a", 3, 0), [ints(A)], ints(B), "like the operand"),
    (ops.Arrange(), [floats(A, B)], floats(A), "keeps every dimension"),
    (ops.Reshape(), [V], floats(B), "The entries stay the same"),
    (ops.Rename(), [floats(A, B)], floats(B, A), "Only the names change"),
    (ops.Window(0, (Copy(0, 1, 3, 0),)), [V], floats(B), "lies within its operand"),
    (ops.Window(0, (Copy(0, 0, 3, 2),)), [V], floats(B), "lies within the result"),
    (ops.Iota(), [], ints(A, B), "a vector of int32"),
    (ops.Key(True, NAME), [], ints(), "a scalar of uint64"),
    (ops.MicroBatch(), [], ints(A), "a scalar of int32"),
    (ops.Read((NAME, NAME)), [], floats(A), "each variable's value"),
    (ops.Write(NAME, (Target(NAME, Mode.ADD, True),)), [V], new_token(), "target has its input"),
    (ops.Attention("a", 1.0, False), [V, V], V.twin(), "It takes 3 operands"),
    (ops.AttentionGradient("a", 1.0, False), [V, V, V], V.twin(), "It takes 6 operands"),
    (ops.After(), [V], floats(B), "An output is like its input"),
    (ops.Loop(giving(YES), passing_on(floats(B))), [V], floats(B), "keeps its type"),
    (ops.Loop(passing_on(V), passing_on(V)), [V], floats(A), "The test gives a bool"),
    (ops.Loop(giving(YES), Block((V,), (), (STRANGER,))), [V], floats(A), "result is never made"),
    (ops.AllReduce(("x",), SUM), [V], floats(A), "no place in a whole program"),
]
LOCAL = [
    (ops.Rename(), [V], floats(A), "no place in a local program"),
    (
        ops.Arrange(),
        [V],
        floats(A, B._replace(axes=("x",), parts=4)),
        "'b' is not split as the mesh",
    ),
    (ops.Arrange(), [floats(AX)], floats(AX, BX), "An axis is used twice"),
    (ops.Arrange(), [floats(AX)], floats(AX, partial=("x",)), "An axis is used twice"),
    (NEG, [V], floats(A, partial=("stage",)), "partial over an axis that is not there"),
    (ops.Input(NAME), [], floats(A, partial=("x",)), "An input is complete"),
    (ops.Coordinate(("x",)), [], floats(), "a scalar of int32"),
    (ops.Gather(0, 0), [V, ints(B)], floats(A), "replace the one at that position"),
    (ops.Scatter(0), [V, ints(B)], floats(C), "an index for each row"),
    (ops.Overwrite(), [V, V, ints()], floats(A), "a row for each index"),
    (ops.Split(), [V, ints()], floats(A), "One dimension is split"),
    (ops.AllReduce(("y",), SUM), [V], floats(A), "runs over an axis that is not there"),
    (ops.AllReduce(("x",), SUM), [V, V], floats(A), "Each operand has a result"),
    (ops.AllReduce(("x",), SUM), [V], floats(A, partial=("x",)), "The result is complete"),
    (ops.ReduceScatter(("x",)), [V], floats(AX), "It finishes a sum"),
    (ops.AllGather(("x",)), [V], floats(A), "It joins the parts of a dimension"),
    (ops.AllToAll(("x",)), [floats(AX, B)], floats(AX, B), "move to another dimension"),
    (ops.Exchange(("x",), 0, ((),)), [floats(AX)], floats(BX), "along the axes has a route"),
    (
        ops.Write(NAME, (Target(NAME, Mode.SET),)),
        [floats(A, partial=("x",))],
        new_token(),
        "What is written is complete",
    ),
    (ops.Print(""), [V, floats(BX)], floats(A), "What is printed is whole"),
    (ops.Call(NAME, frozenset("a"), False), [floats(AX)], floats(AX), "It sees no padding"),
    (ops.Foreign(NAME), [floats(A, partial=("x",))], floats(A), "given complete values"),
    (ops.Native(NAME), [V], floats(A), "Its last output is a token"),
    (ops.Cond(giving(V), giving(YES)), [YES, V], floats(A), "Each branch gives its results"),
    (ops.Function((NEGATION,)), [], NEGATION.output, "An input is not made before its use"),
    (ops.Fused((ELSEWHERE,)), [V], ELSEWHERE.output, "It runs at its outputs' place"),
    (ops.Tiled(TILE, 2, (0,), (0,)), [V], floats(A), "The tiles make up each operand"),
    (pipeline(passing_on(V), carried=()), [ints(), V], floats(A), "One task carries each value"),
    (pipeline(giving(STRANGER)), [ints(), V], floats(A), "A result is never made"),
]
BROKEN = [*((None, *case) for case in WHOLE), *((MESH, *case) for case in LOCAL)]


@pytest.mark.parametrize(
    ("mesh", "op", "inputs", "output", "complaint"), BROKEN, ids=[x[1].name for x in BROKEN]
)
def test_a_broken_instruction_is_named(mesh, op, inputs, output, complaint):
    program = Program((applying(op, inputs, output),), (output,), tuple(inputs), mesh)
    with pytest.raises(InvalidProgram) as caught:
        verify(program)
    assert re.match(f"Instruction 0, {op.name} of 'layer': .*{complaint}", str(caught.value))


def test_every_op_has_a_broken_example():
    assert {type(op) for _, op, *_ in BROKEN} == set(typing.get_args(ops.AnyOp))


def test_a_value_is_made_before_it_is_used():
    second = applying(NEG, NEGATION.outputs, floats(A))
    verify(Program((NEGATION, second), second.outputs, (V,)))
    with pytest.raises(InvalidProgram, match="Instruction 0, map of 'layer': An input is not made"):
        verify(Program((second, NEGATION), second.outputs, (V,)))
    with pytest.raises(InvalidProgram, match="A result is never made"):
        verify(Program((NEGATION,), second.outputs, (V,)))


def test_a_fault_inside_a_block_is_traced_from_the_outside():
    inner = applying(NEG, [V], ints(A))
    branch = Block((), (NEGATION, inner), NEGATION.outputs)
    outer = applying(ops.Cond(giving(V), branch), [YES, V], floats(A))
    where = "Instruction 0, cond of 'layer': Instruction 1, map of 'layer': The result is of"
    with pytest.raises(InvalidProgram, match=where):
        verify(Program((outer,), outer.outputs, (V,), MESH))


def test_a_group_may_repeat_the_work_of_another_place():
    own = applying(NEG, ELSEWHERE.outputs, floats(A))
    group = applying(ops.Fused((ELSEWHERE, own)), [V], own.output)
    verify(Program((group,), group.outputs, (V,), MESH))
