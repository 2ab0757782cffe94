"""A loop that decodes writes single rows of its caches."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.ir import ops
from meshipu.ir.program import every_instruction
from meshipu.passes.running import observing
from tests.engine.network import traced
from tests.engine.rewriting import rewriting
from tests.named.running import Model, dim, lower, normal, started

CACHE, ROWS, STARTS = normal(5, 7, 3), normal(5, 3), np.array([0, 5, -2, 3, 9])


def decoding(model, starts):
    """The first cache, and the last. Some positions lie before it, and some run past its end."""
    first = mtf.sin(model.tensor(CACHE, "batch memory width"))
    rows = model.tensor(ROWS, "batch width")

    def body(count, position, cache):
        hot = mtf.one_hot(position, dim(cache, "memory"))
        row = rows + mtf.reduce_sum(cache, reduced_dim=dim(cache, "memory"))
        return [count + 1, position + 1, cache * (1.0 - hot) + row * hot]

    initial = [model.tensor(0, ""), model.tensor(starts, "batch" * np.ndim(starts)), first]
    return [first, mtf.while_loop(lambda count, *_: mtf.less(count, 4), body, initial)[2]]


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("starts", "mesh_shape", "layout", "by_rows"),
    [
        (STARTS, "all:1", "", True),
        (STARTS, "a:2,b:2", "batch:a,width:b", True),
        (4, "a:2,idle:2", "batch:a", True),
        (STARTS, "all:2", "memory:all", False),
    ],
)
def test_rows_are_replaced_and_the_first_cache_is_spared(starts, mesh_shape, layout, by_rows):
    programs = []
    with Model() as model, rewriting(), observing(lambda _, program: programs.append(program)):
        first, last = model.run(decoding(model, starts), mesh_shape, layout)
    expected = np.sin(CACHE)
    np.testing.assert_allclose(first, expected, atol=1e-6)
    for cache, row, start in zip(expected, ROWS, np.broadcast_to(starts, 5)):
        for position in range(max(start, 0), min(start + 4, 7)):
            cache[position] = row + cache.sum(0)
    np.testing.assert_allclose(last, expected, atol=1e-5)
    work = every_instruction(x for program in programs for x in program.instructions)
    assert any(isinstance(x.op, ops.Overwrite) for x in work) == by_rows


@pytest.mark.conformance
def test_a_loop_may_write_the_same_rows_every_time():
    with Model() as model, rewriting():
        first = model.tensor(CACHE, "batch memory width")
        hot = mtf.one_hot(model.tensor(np.arange(5), "batch"), dim(first, "memory"))

        def body(count, cache):
            row = mtf.reduce_mean(cache, reduced_dim=dim(cache, "memory"))
            return [count + 1, cache * (1.0 - hot) + row * hot]

        initial = [model.tensor(0, ""), first]
        last = model.run(mtf.while_loop(lambda count, _: mtf.less(count, 3), body, initial)[1])
    expected = CACHE.copy()
    for _ in range(3):
        expected[range(5), range(5)] = expected.mean(1)
    np.testing.assert_allclose(last, expected, atol=1e-6)


def test_every_iteration_writes_into_the_same_memory():
    with Model() as model, rewriting():
        first = mtf.sin(model.tensor(CACHE, "batch memory width"))

        def body(position, cache):
            hot = mtf.one_hot(position, dim(cache, "memory"))
            return [position + 1, cache * (1.0 - hot) + mtf.cast(position, tf.float32) * hot]

        initial = [model.tensor(0, ""), first]
        last = mtf.while_loop(lambda position, _: mtf.less(position, 6), body, initial)[1]
        lowering, config = lower(model.mesh)
        exported = lowering.export_to_tf_tensor(last)
        with started(config) as session:
            ran = traced(session, exported)
    writes = [node.output[0] for _, kind, node in ran if kind == "ScatterNdNonAliasingAdd"]
    assert len(writes) == 12
    assert len({x.tensor_description.allocation_description.ptr for x in writes}) == 1
