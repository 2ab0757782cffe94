"""What the passes decide, seen without TensorFlow. The numbers are checked in tests/named."""

import collections
import subprocess
import sys

import pytest

from meshipu.backends.tensorflow.passes import steps
from meshipu.backends.tensorflow.passes.fusion import with_fused_groups
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.ir import ops
from meshipu.ir.algebra import Algebra
from meshipu.ir.elementwise import Fn
from meshipu.ir.layout import Layout
from meshipu.ir.program import Program, needed
from meshipu.ir.types import Dim, DType, Symbol
from meshipu.passes import compile_program
from meshipu.passes.options import Context

A, B, C = Dim("a", 12), Dim("b", 6), Dim("c", 4)
ROWS, COLUMNS = Dim("rows", 256), Dim("columns", 512)
NO_NEEDS = collections.defaultdict(frozenset)


def read(program, *dims, dtype=DType.FLOAT32):
    return program.source(ops.Read((Symbol("w", len(program.instructions)),)), dims, dtype)


def compiled(builder, results, mesh, rules):
    whole = Program(tuple(builder.instructions), tuple(results))
    return compile_program(whole, Context(Layout.parse(mesh, rules)))


def local(builder, value, mesh="", rules=""):
    program = compiled(builder, [value], mesh, rules)
    return program.instructions, program.results[0]


def kinds(instructions):
    return [instruction.op.name for instruction in instructions]


def collectives(*arguments):
    return kinds(x for x in local(*arguments)[0] if isinstance(x.op, ops.Collective))


def test_planning_loads_no_tensorflow():
    code = "import sys, meshipu.passes, meshipu.backends.tensorflow.schedule\n"
    code += "sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_one_hot_products_become_gathers_and_scatters():
    p = Algebra()
    hot = p.one_hot(
        read(p, A, dtype=DType.INT32), B, p.literal(1, DType.FLOAT32), p.literal(0, DType.FLOAT32)
    )
    picked = p.einsum([hot, read(p, B, C)], (B,), (A, C))
    summed = p.einsum([hot, read(p, A, C)], (A,), (B, C))
    assert kinds(needed(p.instructions, [picked])) == ["read", "read", "lookup"]
    assert kinds(needed(p.instructions, [summed])) == ["read", "read", "segment_sum"]


def test_a_matrix_product_transposes_nothing():
    p = Algebra()
    product = p.einsum([read(p, A, B), read(p, C, A)], (A,), (C, B))
    instructions, value = local(p, product)
    assert kinds(instructions) == ["read", "read", "contract"]
    assert value.dims == (C, B)


def test_partial_sums_are_added_before_they_are_reduced():
    p = Algebra()
    first, second = (p.einsum([read(p, A, B), read(p, B, C)], (B,), (A, C)) for _ in range(2))
    total = p.map(Fn.MUL, p.map(Fn.ADD, first, second), 0.5)
    assert collectives(p, total, "m:2", "b:m") == ["all_reduce"]


@pytest.mark.parametrize(
    ("new", "rules", "expected"),
    [
        ((Dim("x", 12), Dim("y", 6)), "a:m,x:m", []),
        ((Dim("x", 12), Dim("y", 6)), "x:m", []),
        ((Dim("x", 12), Dim("y", 6)), "a:m", ["all_gather"]),
        ((Dim("x", 12), Dim("y", 6)), "a:m,y:m", ["all_to_all"]),
        ((Dim("x", 72),), "a:m,x:m", []),
        ((Dim("x", 72),), "b:m,x:m", ["all_to_all"]),
        ((Dim("x", 3), Dim("y", 24)), "a:m,x:m", ["all_gather"]),
    ],
)
def test_a_reshape_uses_the_cheapest_collective(new, rules, expected):
    p = Algebra()
    assert collectives(p, p.regroup(read(p, A, B), (A, B), new), "m:2", rules) == expected


def test_a_shift_sends_only_the_edge():
    p = Algebra()
    instructions, _ = local(p, p.resize(read(p, A, B), A, 12, -1), "m:3", "a:m")
    routes = instructions[-1].op.routes
    sent = [
        (sender, copy.length)
        for to, route in enumerate(routes)
        for sender, copy in route
        if sender != to
    ]
    assert sent == [(0, 1), (1, 1)]


def test_top_k_gathers_only_candidates():
    p = Algebra()
    _, indices = p.top_k(read(p, B, Dim("vocab", 1000)), Dim("vocab", 1000), Dim("k", 3))
    instructions, _ = local(p, indices, "m:2", "vocab:m")
    assert [i.output.shape for i in instructions if isinstance(i.op, ops.Collective)] == [
        (6, 6),
        (6, 6),
    ]


@pytest.mark.parametrize(("mesh", "masked"), [("m:3", False), ("m:5", True)])
def test_only_uneven_splits_pay_for_a_mask(mesh, masked):
    p = Algebra()
    instructions, _ = local(p, p.reduce(read(p, A), (A,), ops.Reduction.MAX), mesh, "a:m")
    assert any(i.op == ops.Map(Fn.SELECT) for i in instructions) == masked


def test_a_cheap_intermediate_is_recomputed_instead_of_stored():
    p = Algebra()
    x = read(p, ROWS, COLUMNS)
    inner = p.map(Fn.TANH, x)
    hidden = p.einsum([p.map(Fn.MUL, inner, x), read(p, COLUMNS, C)], (COLUMNS,), (ROWS, C))
    back = p.einsum([hidden, read(p, COLUMNS, C)], (C,), (ROWS, COLUMNS))
    result = p.map(Fn.MUL, back, inner)
    blocks = [
        i
        for i in with_fused_groups(p.instructions, [result], (), NO_NEEDS)
        if isinstance(i.op, ops.Fused)
    ]
    assert [[i.op.fn for i in block.op.body] for block in blocks] == [[Fn.TANH, Fn.MUL]] * 2
    assert all(inner not in block.outputs for block in blocks)


def test_small_tensors_are_not_compiled():
    p = Algebra()
    result = p.map(Fn.EXP, p.map(Fn.TANH, read(p, A, B)))
    assert kinds(with_fused_groups(p.instructions, [result], (), NO_NEEDS)) == [
        "read",
        "map",
        "map",
    ]


def test_buckets_and_functions_respect_their_sizes(monkeypatch):
    p = Algebra()
    sums = [p.reduce(read(p, A, COLUMNS), (A,), ops.Reduction.SUM) for _ in range(6)]
    program = compiled(p, sums, "m:2", "a:m")
    monkeypatch.setattr(steps, "BUCKET_BYTES", 3 * 2048)
    monkeypatch.setattr(steps, "FUNCTION_BYTES", 2 * 2048)
    sizes = [
        (x.op.name, len(x.outputs)) for x in Schedule(program, Rewrites(fuse=True)).steps(program)
    ]
    assert sizes == [("read", 6), *[("function", 2)] * 3, *[("all_reduce", 3)] * 2]


def test_a_narrow_product_is_summed_wide_but_keeps_its_operands_narrow():
    p = Algebra()
    operands = [read(p, *dims, dtype=DType.BFLOAT16) for dims in [(A, B), (B, C)]]
    instructions, value = local(p, p.einsum(operands, (B,), (A, C)), "m:2", "b:m")
    assert [(i.op.name, i.output.dtype) for i in instructions[2:]] == [
        ("contract", DType.FLOAT32),
        ("all_reduce", DType.FLOAT32),
        ("map", DType.BFLOAT16),
    ]
    assert value.dtype == DType.BFLOAT16
