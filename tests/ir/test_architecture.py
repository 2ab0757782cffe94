"""docs/architecture.md shows the compiler's real output, and the guide's pass works.

`python -m tests.ir.test_architecture` brings the page's listings up to date.
"""

import re
import typing
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.backends.tensorflow.passes import PASSES as REQUEST_PASSES
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.plan import StepPlan
from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.layout import Layout
from meshipu.ir.printer import render
from meshipu.ir.program import Program, needed
from meshipu.ir.types import Dim, DType, Symbol
from meshipu.ir.verifier import verify
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.named.weightless import weightless
from meshipu.passes import PASSES, compile_program, eliminate_dead_code
from meshipu.passes.options import Context, Options
from meshipu.passes.running import observing

ROOT = Path(__file__).parents[2]
PAGE, GUIDE = ROOT / "docs/architecture.md", ROOT / "docs/extending.md"
LISTING = re.compile(r"<!-- listing: (.*?) -->\n```text\n(.*?)```", re.DOTALL)


def executed(page, **names):
    """The names that a page's one Python example defines."""
    (code,) = re.findall("```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile(code, page.name, "exec"), names)
    return names


def whole_programs():
    """That of the example's loss, and that of its training step."""
    with weightless():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        features = tf.placeholder(tf.float32, [4096, 15], "features")
        loss = executed(PAGE, meshipu=meshipu, mtf=mtf, tf=tf, mesh=mesh, features=features)["loss"]
        whole = Translation(mesh.graph, mesh.graph.operations, None, TABLE).finish([loss])
    step = whole.program
    forward = step.with_results([step.results[whole.positions[loss]]])
    return [x.with_instructions(needed(x.instructions, x.results)) for x in (forward, step)]


def after_each_pass(whole, mesh_shape, layout, rewrites=None, **options):
    texts = {}
    with observing(lambda name, program: texts.update({name: render(program)})):
        context = Context(Layout.parse(mesh_shape, layout), Options(**options))
        local = compile_program(whole, context)
        if rewrites:
            StepPlan(local, rewrites).prepare(local)
    return texts


def excerpt(text, first, last):
    """From the first line that has `first`, to the next that has `last`."""
    lines = text.splitlines()
    start = next(i for i, line in enumerate(lines) if first in line)
    stop = next(i for i in range(start, len(lines)) if last in lines[i])
    return "\n".join(["  ...", *lines[start : stop + 1], "  ..."])


def listings():
    forward, step = whole_programs()
    split = "rows:2,cols:2", "batch:rows,out:cols"
    summed = after_each_pass(forward, split[0], "batch:rows,inner:cols")
    fused = after_each_pass(forward, *split, Rewrites(fuse=True))
    tiled = after_each_pass(forward, *split, Rewrites(fuse=True, tiles=True))
    laned = after_each_pass(forward, *split, Rewrites(lanes=2))
    sharded = after_each_pass(step, *split, shard_state="weights")
    staged = after_each_pass(step, "stage:2,cols:2", "out:cols", micro_batches=2)
    repeated = after_each_pass(step, "stage:2,cols:2", "out:cols", micro_batches=2, recompute=True)
    return {
        "whole": render(forward),
        "partition": fused["partition"],
        "partition along inner": summed["partition"],
        "split_batch": staged["split_batch"],
        "assign_stages": excerpt(staged["assign_stages"], "= contract", "= write"),
        "rematerialize": excerpt(repeated["rematerialize"], "= after", "= contract"),
        "gather_weights_late": sharded["eliminate_dead_code"],
        "form_pipelines": staged["form_pipelines"],
        "spread_over_lanes": laned["spread_over_lanes"],
        "tile": tiled["tile"],
        "fuse": excerpt(fused["fuse"], "= contract", "= reduce"),
        "form_steps": fused["form_steps"],
    }


def test_the_listings_are_what_the_passes_make():
    shown = {name: text.rstrip("\n") for name, text in LISTING.findall(PAGE.read_text())}
    assert shown == listings(), "Run `python -m tests.ir.test_architecture`, and check the prose."


def test_every_pass_and_every_op_is_named():
    names = [x.__name__ for x in (*PASSES, *REQUEST_PASSES)]
    names += [x.name for x in typing.get_args(ops.AnyOp)]
    missing = [name for name in names if f"`{name}`" not in PAGE.read_text()]
    assert not missing, "Add these to the table of passes or of ops in docs/architecture.md."


@pytest.mark.parametrize("page", [PAGE, GUIDE], ids=lambda page: page.name)
def test_the_files_that_are_named_exist(page):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page.read_text())
    assert paths
    assert [x for x in paths if not ((ROOT / x).exists() or (ROOT / "meshipu" / x).exists())] == []


def test_the_guides_pass_cancels_pairs_of_negations():
    cancel, b = executed(GUIDE)["cancel_negations"], Builder()
    values = [b.source(ops.Input(Symbol("x")), (Dim("n", 3),), DType.FLOAT32)]
    for _ in range(4):
        values.append(b.map(Fn.NEG, values[-1]))
    results = b.map(Fn.EXP, values[3]), values[4]
    program = cancel(Program(tuple(b.instructions), results), Context())
    verify(program)
    program = eliminate_dead_code(program, Context())
    assert render(program).splitlines()[2:] == [
        "  b:f32[n=3] = neg a",
        "  c:f32[n=3] = exp b",
        "  return c a",
    ]
    assert cancel(program, Context()) is program


if __name__ == "__main__":
    real = listings()
    PAGE.write_text(
        LISTING.sub(
            lambda x: f"<!-- listing: {x[1]} -->\n```text\n{real[x[1]]}\n```", PAGE.read_text()
        )
    )
