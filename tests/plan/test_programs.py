"""What the planner decides, seen without TensorFlow. The numbers are checked in tests/named."""

import collections
import subprocess
import sys

import pytest

from meshipu.plan import schedule
from meshipu.plan.algebra import Algebra
from meshipu.plan.fusion import fuse
from meshipu.plan.layout import Layout
from meshipu.plan.program import COLLECTIVES, Dim, needed
from meshipu.plan.rewrites import Rewrites
from meshipu.plan.rules import partition
from meshipu.plan.schedule import Schedule, steps_for

A, B, C = Dim("a", 12), Dim("b", 6), Dim("c", 4)
ROWS, COLUMNS = Dim("rows", 256), Dim("columns", 512)
NO_NEEDS = collections.defaultdict(frozenset)


def read(program, *dims, dtype="float32"):
    return program.source("read", dims, dtype, variable=object())


def local(program, value, mesh="", rules=""):
    result = partition(program.instructions, Layout.parse(mesh, rules))
    value = result.fetch(value)
    return needed(result.instructions, [value]), value


def kinds(instructions):
    return [instruction.kind for instruction in instructions]


def collectives(*arguments):
    return [kind for kind in kinds(local(*arguments)[0]) if kind in COLLECTIVES]


def test_planning_loads_no_tensorflow():
    code = "import sys, meshipu.plan.rules, meshipu.plan.schedule\n"
    code += "sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_one_hot_products_become_gathers_and_scatters():
    p = Algebra()
    hot = p.one_hot(read(p, A, dtype="int32"), B, p.literal(1, "float32"), p.literal(0, "float32"))
    picked = p.einsum([hot, read(p, B, C)], (B,), (A, C))
    summed = p.einsum([hot, read(p, A, C)], (A,), (B, C))
    assert kinds(needed(p.instructions, [picked])) == ["read", "read", "gather"]
    assert kinds(needed(p.instructions, [summed])) == ["read", "read", "scatter"]


def test_a_matrix_product_transposes_nothing():
    p = Algebra()
    product = p.einsum([read(p, A, B), read(p, C, A)], (A,), (C, B))
    instructions, value = local(p, product)
    assert kinds(instructions) == ["read", "read", "contract"]
    assert value.dims == (C, B)


def test_partial_sums_are_added_before_they_are_reduced():
    p = Algebra()
    first, second = (p.einsum([read(p, A, B), read(p, B, C)], (B,), (A, C)) for _ in range(2))
    total = p.map("Mul", p.map("AddV2", first, second), 0.5)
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
    routes = instructions[-1].attrs["routes"]
    sent = [
        (sender, piece.length)
        for to, route in enumerate(routes)
        for sender, piece in route
        if sender != to
    ]
    assert sent == [(0, 1), (1, 1)]


def test_top_k_gathers_only_candidates():
    p = Algebra()
    _, indices = p.top_k(read(p, B, Dim("vocab", 1000)), Dim("vocab", 1000), Dim("k", 3))
    instructions, _ = local(p, indices, "m:2", "vocab:m")
    assert [i.output.shape for i in instructions if i.kind in COLLECTIVES] == [(6, 6), (6, 6)]


@pytest.mark.parametrize(("mesh", "masked"), [("m:3", False), ("m:5", True)])
def test_only_uneven_splits_pay_for_a_mask(mesh, masked):
    p = Algebra()
    instructions, _ = local(p, p.reduce(read(p, A), (A,), "max"), mesh, "a:m")
    assert any(i.attrs.get("op") == "SelectV2" for i in instructions) == masked


def test_a_cheap_intermediate_is_recomputed_instead_of_stored():
    p = Algebra()
    x = read(p, ROWS, COLUMNS)
    inner = p.map("Tanh", x)
    hidden = p.einsum([p.map("Mul", inner, x), read(p, COLUMNS, C)], (COLUMNS,), (ROWS, C))
    back = p.einsum([hidden, read(p, COLUMNS, C)], (C,), (ROWS, COLUMNS))
    result = p.map("Mul", back, inner)
    blocks = [i for i in fuse(p.instructions, [result], (), NO_NEEDS) if i.kind == "fused"]
    assert [[i.attrs["op"] for i in block.attrs["body"]] for block in blocks] == [
        ["Tanh", "Mul"]
    ] * 2
    assert all(inner not in block.outputs for block in blocks)


def test_small_tensors_are_not_compiled():
    p = Algebra()
    result = p.map("Exp", p.map("Tanh", read(p, A, B)))
    assert kinds(fuse(p.instructions, [result], (), NO_NEEDS)) == ["read", "map", "map"]


def test_buckets_and_stages_respect_their_sizes(monkeypatch):
    p = Algebra()
    sums = [p.reduce(read(p, A, COLUMNS), (A,), "sum") for _ in range(6)]
    result = partition(p.instructions, Layout.parse("m:2", "a:m"))
    wanted = [result.fetch(x) for x in sums]
    monkeypatch.setattr(schedule, "BUCKET_BYTES", 3 * 2048)
    monkeypatch.setattr(schedule, "STAGE_BYTES", 2 * 2048)
    steps = steps_for(Schedule(result.instructions, Rewrites(fuse=True)).provide(wanted))
    sizes = [(step.instruction.kind, len(step.instruction.outputs)) for step in steps]
    assert sizes == [("read", 6), *[("stage", 2)] * 3, *[("all_reduce", 3)] * 2]


def test_a_narrow_product_is_summed_wide_but_keeps_its_operands_narrow():
    p = Algebra()
    operands = [read(p, *dims, dtype="bfloat16") for dims in [(A, B), (B, C)]]
    instructions, value = local(p, p.einsum(operands, (B,), (A, C)), "m:2", "b:m")
    assert [(i.kind, i.output.dtype) for i in instructions[2:]] == [
        ("contract", "float32"),
        ("all_reduce", "float32"),
        ("map", "bfloat16"),
    ]
    assert value.dtype == "bfloat16"
