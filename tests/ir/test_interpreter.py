"""The interpreter against NumPy that is written out. `test_passes` ties local ops to whole ones."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.algebra import Algebra
from meshipu.ir.builder import close
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, InvalidProgram
from meshipu.ir.interpreter import Interpreter, interpret
from meshipu.ir.layout import Mesh
from meshipu.ir.ops import Mode, Reduction, Role, Target
from meshipu.ir.program import Program
from meshipu.ir.symbols import SymbolTable
from meshipu.ir.types import Dim, DType, Value, new_token
from meshipu.ir.verifier import verify

A, B, C = Dim("a", 3), Dim("b", 5), Dim("c", 4)


class Sketch(Algebra):
    """Builds a program on arrays, and runs it."""

    def __init__(self, mesh=None):
        super().__init__()
        self.symbols, self.mesh = SymbolTable(), mesh and Mesh.parse(mesh)
        self._numbers = np.random.default_rng(0)

    def given(self, array, *dims):
        op = ops.Input(self.symbols.add("input", array))
        return self.source(op, dims, DType(array.dtype.name))

    def random(self, *dims):
        array = self._numbers.normal(size=[dim.size for dim in dims])
        return array, self.given(array, *dims)

    def coordinate(self, axis):
        return self.source(ops.Coordinate((axis,)), (), DType.INT32)

    def write(self, targets, inputs, assignment=None):
        op = ops.Write(assignment or self.symbols.add("assignment", None), tuple(targets))
        return self.effect(op, inputs, [new_token()])[0]

    def program(self, *results, **fields):
        program = Program(tuple(self.instructions), results, mesh=self.mesh, **fields)
        verify(program)
        return program

    def run(self, *results, **fields):
        return interpret(self.program(*results, **fields), self.symbols)

    def value_of(self, x):
        return self.run(x).results[0]

    def slices_of(self, x):
        return np.array(Interpreter(self.program(x), self.symbols).slices()[0])


def test_operands_pair_up_by_name():
    s = Sketch()
    (u, x), (v, y), (w, z) = s.random(A, B), s.random(C, B), s.random(C, A)
    product = s.map(Fn.SUB, s.emit(ops.Contract(), [x, y], (A, C)), z)
    assert_allclose(s.value_of(product), u @ v.T - w.T)
    assert_array_equal(s.value_of(s.reduce(y, (C,), Reduction.MIN)), v.min(0))
    assert_allclose(s.value_of(s.reduce(y, (B,), Reduction.SUM)), v.sum(1))
    assert_array_equal(s.value_of(s.arrange(x, (B, C, A))), np.stack([u.T] * 4, 1))


def test_windows_and_reshapes_move_entries():
    s = Sketch()
    u, x = s.random(A, B)
    assert_array_equal(s.value_of(s.resize(x, B, 6, -2)), np.c_[np.zeros((3, 2)), u[:, :4]])
    assert_array_equal(s.value_of(s.reshape(x, (B, A))), u.reshape(5, 3))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_running_sums(exclusive, reverse):
    s = Sketch()
    u, x = s.random(A, B)
    counted = np.tri(5, k=-exclusive) if reverse else np.tri(5, k=-exclusive).T
    assert_allclose(s.value_of(s.emit(ops.Cumsum(1, exclusive, reverse), [x], x.dims)), u @ counted)


def test_lookups_and_their_gradients_skip_an_index_out_of_range():
    s, numbers = Sketch(), np.array([[4, 0, -1, 4], [1, 5, 2, 2], [3, 3, 3, 0]], np.int32)
    (u, table), (v, rows), indices = s.random(B, A), s.random(C, A), s.given(numbers, A, C)
    hot = numbers[..., None] == np.arange(5)
    assert_allclose(s.value_of(s.gather(table, indices, B)), np.einsum("acb,ba->ac", hot, u))
    for dims, names in (((A, B), "ab"), ((B,), "b")):
        total = s.emit(ops.SegmentSum(B), [rows, indices], dims)
        assert_allclose(s.value_of(total), np.einsum(f"acb,ca->{names}", hot, v))


def test_top_k_ranks_nan_first_and_gives_ties_to_the_lower_index():
    s = Sketch()
    x = s.given(np.array([-0.0, 2, 0.0, np.nan, -3]), B)
    assert s.value_of(s.top_k(x, B, C)[1]).tolist() == [3, 1, 0, 2]


def test_a_convolution_and_its_gradients():
    s, strides, leads = Sketch(), (2, 1), (1, 0)
    u, image = s.random(A, Dim("rows", 7), Dim("columns", 6), C)
    v, kernel = s.random(Dim("high", 3), Dim("wide", 2), C, B)
    w, response = s.random(A, Dim("rows", 4), Dim("columns", 5), B)

    def computed(role):
        a, b, result = role.sorted([image, kernel, response])
        return s.value_of(s.emit(ops.Convolve(role, strides, leads), [a, b], result.dims))

    def convolved(u, v):
        seen = sliding_window_view(np.pad(u, [(0, 0), (1, 1), (0, 0), (0, 0)]), (3, 2), (1, 2))
        return np.einsum("arcihw,hwio->arco", seen[:, ::2], v)

    def gradient(function, like):
        units = np.eye(like.size).reshape(-1, *like.shape)
        return np.reshape([np.vdot(function(unit), w) for unit in units], like.shape)

    assert_allclose(computed(Role.RESPONSE), convolved(u, v))
    assert_allclose(computed(Role.IMAGE), gradient(lambda unit: convolved(unit, v), u))
    assert_allclose(computed(Role.FILTER), gradient(lambda unit: convolved(u, unit), v))


def test_a_result_is_rounded_to_its_type():
    s = Sketch()
    x = s.given(np.array([256, 258, 1], "bfloat16"), A)
    assert s.value_of(s.map(Fn.ADD, x, 1)).tolist() == [256, 260, 2]


def test_a_loop_carries_some_values_and_sums_the_others():
    s = Sketch()
    u, x = s.random(B)
    initial = [s.literal(0, DType.INT32), x]
    count, power = parameters = [y.twin() for y in initial]
    with s.inside_loop(parameters) as scope:
        condition = close(scope, parameters, [s.map(Fn.LESS, count, 3)])
    with s.inside_loop(parameters) as scope:
        body = close(scope, parameters, [s.map(Fn.ADD, count, 1), s.map(Fn.MUL, power, x), power])
    _, final, total = s.run(*s.loop(initial, condition, body)).results
    assert_allclose([final, total], [u**4, u + u**2 + u**3])


def test_work_on_a_micro_batch_is_repeated_up_to_its_total():
    s = Sketch()
    (u, x), number = s.random(A, B), s.source(ops.MicroBatch(), (), DType.INT32)
    row, now = s.gather(x, number, A), s.map(Fn.EQUAL, s.iota(A), number)
    (row,) = s.effect(ops.Print("row"), [row, number], [row.twin()])
    largest = s.emit(ops.Accumulate(Reduction.MAX, ""), [row], (B,))
    stack = s.emit(ops.Accumulate(None, ""), [row, now], (A, B))
    outcome = s.run(largest, stack, micro_batches=3)
    np.testing.assert_equal(outcome.results, [u.max(0), u])
    assert outcome.printed == [("row", [0]), ("row", [1]), ("row", [2])]


def test_writes_add_up_once_each_and_no_read_sees_them():
    s, start = Sketch(), np.arange(5.0)
    u, x = s.random(B)
    weight, other, unasked = (s.symbols.add(name, start) for name in ("weight", "other", "unasked"))
    twice, product = s.symbols.add("twice", None), s.symbols.add("product", np.multiply)
    tokens = [s.write([Target(weight, Mode.SUB)], [x], twice) for _ in range(2)]
    tokens.append(s.write([Target(weight, product), Target(other, Mode.SET)], [x, x]))
    s.write([Target(unasked, Mode.SET)], [x])
    outcome = s.run(s.source(ops.Read((weight,)), (B,), DType.FLOAT64), *tokens)
    assert_array_equal(outcome.results[0], np.arange(5))
    np.testing.assert_equal(outcome.written, {weight: (start - u) * u, other: u})


def test_an_index_out_of_range_stops_the_run():
    s = Sketch()
    x = s.given(np.array([-1, 5, 4], np.int32), A)
    with pytest.raises(UserError, match="The labels have 5, but dimension b has size 5"):
        s.run(s.emit(ops.CheckRange("The labels have", "b", 5, -1), [x], x.dims))


def test_slices_are_padded_with_nan_and_joined_without_it():
    s = Sketch("y:3,stage:2,x:2")
    u, x = s.random(B._replace(axes=("x",), parts=2))
    assert_array_equal(s.slices_of(x), [u[:3], [*u[3:], np.nan]] * 3)
    assert_array_equal(s.value_of(x), u)


def test_collectives_meet_along_their_axes_only():
    s = Sketch("x:2,y:3")
    by_x, by_y = C._replace(axes=("x",), parts=2), Dim("d", 6, ("y",), 3)
    u, x = s.random(by_x, by_y)
    whole = s.emit(ops.AllGather(("y",)), [x], (by_x, by_y.whole))
    assert_array_equal(s.slices_of(whole), [u[:2]] * 3 + [u[2:]] * 3)
    moved = s.emit(ops.AllToAll(("x",)), [whole], (C, by_y._replace(axes=("x",), parts=2)))
    assert_array_equal(s.slices_of(moved), [u[:, :3]] * 3 + [u[:, 3:]] * 3)
    terms = s.emit(ops.Reduce(Reduction.SUM), [whole], (by_y.whole,), partial=("x",))
    assert_allclose(s.value_of(terms), u.sum(0))
    shares = s.emit(ops.ReduceScatter(("x",)), [terms], moved.dims[1:])
    assert_allclose(s.slices_of(shares), [u.sum(0)[:3]] * 3 + [u.sum(0)[3:]] * 3)


def test_replicas_meet_in_groups():
    s = Sketch("x:4")
    total = s.emit(ops.AllReduce(("x",), Reduction.SUM, group_size=2), [s.coordinate("x")], ())
    assert s.slices_of(total).tolist() == [1, 1, 5, 5]
    with pytest.raises(InvalidProgram, match="disagree about them"):
        s.run(total)


def test_only_devices_that_go_apart_may_take_different_branches():
    s = Sketch("x:3")
    number = s.coordinate("x")
    negation = Instruction(ops.Map(Fn.NEG), (number,), (number.twin(),))
    blocks = Block((), (), (number,)), Block((), (negation,), negation.outputs)
    inputs = [s.map(Fn.LESS, number, 2), number]
    apart, together = (s.emit(ops.Cond(*blocks, x), inputs, (), DType.INT32) for x in (True, False))
    assert s.slices_of(apart).tolist() == [0, 1, -2]
    with pytest.raises(InvalidProgram, match="disagree on the condition"):
        s.slices_of(together)


def test_functions_stand_in_for_the_host_frameworks_code():
    s = Sketch("x:3")
    number, wait = s.coordinate("x"), s.effect(ops.Native(None), [], [new_token()])[0]
    native = ops.Native(s.symbols.add("square", lambda x: [x * x]))
    square, _ = s.effect(native, [number, wait], [number.twin(), new_token()])
    foreign = ops.Foreign(s.symbols.add("reverse", lambda instruction, inputs: [inputs[0][::-1]]))
    call = ops.Call(s.symbols.add("minus", lambda instruction, x, y: [x - y]), frozenset(), False)
    difference = s.emit(call, [s.emit(foreign, [square], ()), number], ())
    assert s.slices_of(difference).tolist() == [4, 0, -2]


def test_an_array_of_the_wrong_shape_is_refused():
    s = Sketch()
    with pytest.raises(InvalidProgram, match=r"shape \(5,\) is given an array of \(4,\)"):
        s.run(s.given(np.zeros(4), B))


def test_a_gather_does_not_wrap_around():
    s = Sketch("x:1")
    picked = s.emit(ops.Gather(0, 0), [s.random(B)[1], Value((), DType.INT32, literal=-1)], ())
    with pytest.raises(InvalidProgram, match="out of range"):
        s.run(picked)
