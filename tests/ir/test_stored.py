"""`program_v1.json` holds `sample()` as version 1 wrote it. Never rewrite it."""

import json
import math
import pickle
import typing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_array_equal

import meshipu
from meshipu import UserError, ipu, mtf
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.plan import StepPlan
from meshipu.ipu._core import system
from meshipu.ir import ops, stored
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Layout, Mesh
from meshipu.ir.printer import render
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, DType, Symbol, Value, new_token
from meshipu.models import gpt, mnist
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.passes import compile_program
from meshipu.passes.attention.recognition import fuse_attention
from meshipu.passes.options import Context, Options
from meshipu.passes.running import observing
from meshipu.report.explaining import Explainer
from tests.ipu.running import compiled, configure, started
from tests.ir.sample import floats, sample
from tests.named.running import Model, dim, normal

VERSION_1 = Path(__file__).with_name("program_v1.json")


def passes_over(whole, mesh_shape, layout, rewrites=None, **options):
    """A program, and what each pass makes of it."""
    programs = [whole]
    with observing(lambda _, program: programs.append(program)):
        context = Context(Layout.parse(mesh_shape, layout), Options(**options))
        local = compile_program(whole, context)
        if rewrites:
            StepPlan(local, rewrites).prepare(local)
    return programs


def pipelined_gpt():
    tokens = tf.TensorSpec([4, 5], tf.int32)
    params = {"layers": 1, "width": 8, "heads": 2, "d_ff": 6, "length": 5, "vocab": 11}
    whole = Explainer(gpt.model, (tokens, tokens), params).whole.program
    saving = {"micro_batches": 2, "recompute": True, "shard_state": "weights"}
    programs = passes_over(whole, "stage:2,a:2,b:2", "batch:a,vocab:b,d_ff:b", **saving)
    return [*programs[:2], programs[-1]]


def fused_attention():
    tokens = tf.TensorSpec([4, 5], tf.int32)
    params = {"layers": 1, "width": 8, "heads": 2, "d_ff": 6, "length": 5, "dropout": 0.0}
    return [fuse_attention(Explainer(gpt.model, (tokens, tokens), params).whole.program, Context())]


def fused_mnist():
    batch = tf.TensorSpec([64, 28, 28]), tf.TensorSpec([64], tf.int32)
    whole = Explainer(mnist.model, batch).whole.program
    return passes_over(whole, "a:2", "hidden:a", Rewrites(fuse=True, lanes=2))


def other_operations():
    with Model() as m:
        x = mtf.tanh(m.tensor(normal(6, 4), "rows columns"))
        rows, columns = x.shape.dims
        moved = mtf.reshape(x, [mtf.Dimension("tall", 6), mtf.Dimension("wide", 4)])
        results = [
            mtf.shift(x, 1, rows, wrap=False),
            mtf.cumsum(x, rows),
            *mtf.top_k(x, columns, mtf.Dimension("k", 2)),
            mtf.Print(moved, [x], "x is"),
            mtf.reduce_sum(moved, reduced_dim=dim(moved, "tall")),
            mtf.slicewise(lambda y: tf.reverse(y, [1]), [x], splittable_dims=[rows]),
            *mtf.while_loop(lambda y: mtf.less(mtf.reduce_sum(y), 9.0), lambda y: [y + 1], [x]),
        ]
        program = Translation(m.graph, m.graph.operations, None, TABLE).finish(results).program
    return passes_over(program, "a:2", "rows:a,wide:a")


def tiled_product():
    with Model() as m:
        x, w = m.tensor(normal(2048, 3), "rows inner"), m.tensor(normal(3, 2048), "inner out")
        y = mtf.reduce_sum(mtf.tanh(mtf.einsum([x, w], [dim(x, "rows"), dim(w, "out")])))
        program = Translation(m.graph, m.graph.operations, None, TABLE).finish([y]).program
    return passes_over(program, None, None, Rewrites(fuse=True, tiles=True))


def ipu_loop_and_branch():
    def body(x):
        total = ipu.cross_replica_ops.cross_replica_sum(x * [0.1, -np.inf])
        due = tf.get_variable("count", initializer=0).assign_add(1) > 1
        with tf.control_dependencies([tf.cond(due, lambda: outfeed.enqueue(total), tf.no_op)]):
            return tf.identity(total)

    programs = []
    with meshipu.activate(), tf.Graph().as_default(), observing(lambda _, x: programs.append(x)):
        try:
            configure(2)
            outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            result = compiled(lambda x: ipu.loops.repeat(3, body, [x]), np.ones(2, np.float32))
            with started() as session:
                session.run(result)
        finally:
            system.configure(None)
    return programs


def by_hand():
    rows, indices = floats(Dim("n", 2)), Value((Dim("n", 2),), DType.INT32)
    target = ops.Target(Symbol("table"), Symbol("update", 1), by_rows=True)
    write = Instruction(ops.Write(Symbol("assign", 2), (target,)), (rows, indices), (new_token(),))
    cache = floats(*rows.dims, Dim("memory", 3))
    overwrite = Instruction(ops.Overwrite(), (cache, rows, indices), (cache.twin(),))
    return [sample(), *(Program((x,), x.outputs, x.inputs, Mesh()) for x in (write, overwrite))]


SOURCES = (
    pipelined_gpt,
    fused_attention,
    fused_mnist,
    other_operations,
    tiled_product,
    ipu_loop_and_branch,
    by_hand,
)


@pytest.fixture(scope="module")
def programs():
    return {source: source() for source in SOURCES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.json"


def flattened(instructions):
    for x in instructions:
        yield x
        if isinstance(x.op, ops.Group):
            yield from flattened(x.op.body)
        elif isinstance(x.op, ops.Tiled):
            yield from flattened([x.op.tile])
        tasks = x.op.work.values() if isinstance(x.op, ops.Pipeline) else ()
        for block in (*x.op.blocks, *(work.block for work in tasks)):
            yield from flattened(block.instructions)


def assert_same(loaded, program):
    """The text rounds and abridges, so this also compares the parts."""
    assert render(loaded) == render(program)
    twins = {}
    for a, b in zip(flattened(loaded.instructions), flattened(program.instructions), strict=True):
        assert (a.origin[:3], a.place, a.turn, a.lane) == (b.origin[:3], b.place, b.turn, b.lane)
        if isinstance(a.op, ops.Pipeline):
            assert a.op.timetable == b.op.timetable
        elif not (a.op.blocks or isinstance(a.op, ops.Group | ops.Tiled)):
            assert a.op == b.op
        for x, y in zip(a.values, b.values, strict=True):
            assert twins.setdefault(y, x) is x
            assert (x.dims, x.dtype, x.partial, x.static) == (y.dims, y.dtype, y.partial, y.static)
            if y.literal is not None:
                assert_array_equal(x.literal, y.literal, strict=True)


@pytest.mark.parametrize("source", SOURCES)
def test_a_program_comes_back_as_it_was(source, programs, path):
    assert programs[source]
    for program in programs[source]:
        stored.save(program, path)
        assert_same(stored.load(path), program)


def test_those_programs_have_every_kind_of_op(programs):
    everything = (x for own in programs.values() for y in own for x in flattened(y.instructions))
    assert {type(x.op) for x in everything} == set(typing.get_args(ops.AnyOp))


def test_version_1_is_read():
    assert_same(stored.load(VERSION_1), sample())


@pytest.mark.parametrize(
    ("dtype", "literal"),
    [
        ("float32", 0.1),
        ("float32", -0.0),
        ("float64", np.array([[math.nan, -math.inf], [5e-324, 1 / 3]])),
        ("float16", np.array(0.1, np.float16)),
        ("bfloat16", np.array([0.1, 3e38], tf.bfloat16.as_numpy_dtype)),
        ("uint64", np.array([1, 2**64 - 1], np.uint64)),
        ("int32", np.zeros([0, 3], np.int32)),
        ("qint8", np.array([-3, 7], np.int8).astype(tf.qint8.as_numpy_dtype)),
        ("bool", np.True_),
        ("complex64", np.array([1 - 0.1j, complex(math.inf, 2)], np.complex64)),
        ("string", np.array([b"\xff\0", b""], object)),
        ("string", "na\u00efve"),
    ],
)
def test_a_constant_keeps_every_bit(dtype, literal, path):
    stored.save(Program((), (Value((), DType(dtype), literal=literal),)), path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    (x,) = stored.load(path).results
    got, wanted = (np.asarray(y, tf.as_dtype(dtype).as_numpy_dtype) for y in (x.literal, literal))
    assert got.shape == wanted.shape
    if dtype == "string":
        assert got.tolist() == wanted.tolist()
    else:
        assert got.tobytes() == wanted.tobytes()


def test_a_live_object_is_not_stored_and_the_old_file_stays(path):
    stored.save(sample(), path)
    call = Instruction(ops.Foreign(print), (), (new_token(),))
    with pytest.raises(TypeError, match="A symbol must stand for it"):
        stored.save(replace(sample(), instructions=(call,)), path)
    assert_same(stored.load(path), sample())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "cut short"),
        (VERSION_1.read_bytes()[:-40], "cut short"),
        (pickle.dumps([1]), "not a stored program"),
        (b"[1]", "not a stored program"),
        (b'{"format": "meshipu.checkpoint", "version": 1}', "not a stored program"),
        (b'{"format": "meshipu.program", "version": 2}', "version 2, .* Upgrade meshipu"),
        (b'{"format": "meshipu.program", "version": "1"}', "damaged. version cannot be '1'"),
        (b'{"format": "meshipu.program", "version": 1}', "damaged. values cannot be None"),
        (None, "Cannot read .* No such file"),
    ],
    ids=range(9),
)
def test_another_file_is_refused(contents, message, path):
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(UserError, match=message) as caught:
        stored.load(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"all_reduce"', '"all_reduse"', r"instructions\[3\].op: .* Did you mean 'all_reduce'"),
        ('"all_reduce"', '"collective"', "There is no op 'collective'"),
        ('"maximum"', '"most"', r"body\[0\].op.fn cannot be 'most'"),
        ('"keep":true', '"keep":1', "keep cannot be 1"),
        ('"keep":', '"kept":', "unknown key 'kept'"),
        ('"axes":["x"],', "", "lacks the key 'axes'"),
        ('"inputs":[0]', '"inputs":[-1]', r"inputs\[0\] cannot be -1"),
        ('"inputs":[0]', '"inputs":[1]', "An input is not made before its use"),
        ('[1,"F",1]', '[1,"F",-1]', "before the forward pass of stage 0"),
        ('["x",2]]', '["x",3]]', "not split as the mesh allows"),
    ],
)
def test_damage_is_named(old, new, message, path):
    assert old in VERSION_1.read_text()
    path.write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=f"is damaged. .*{message}"):
        stored.load(path)


def parts(node):
    """Each container in a JSON document, with each of its keys."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from parts(node[key])


@pytest.mark.parametrize("wrong", [None, [], 99])
def test_any_wrong_part_gives_a_program_or_a_clear_error(wrong, path):
    document, refused = json.loads(VERSION_1.read_text()), []
    for node, key in list(parts(document)):
        right, node[key] = node[key], wrong
        path.write_text(json.dumps(document))
        node[key] = right
        try:
            render(stored.load(path))
            refused.append(False)
        except UserError:
            refused.append(True)
    assert np.mean(refused) > 0.7
