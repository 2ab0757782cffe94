"""Nothing in a loop's body is dropped without a word."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose

from meshipu import UserError, mtf
from tests.named.running import Model, dim, lower, normal, started

pytestmark = pytest.mark.conformance


def repeat(m, times, work):
    """Calls `work` on the iteration's number, in a loop."""
    start = mtf.constant(m.mesh, 0, dtype=tf.int32)
    return mtf.while_loop(lambda i: mtf.less(i, times), lambda i: [(work(i), i + 1)[1]], [start])[0]


def summaries(m, *layout):
    _, config = lower(m.mesh, *layout)
    with started(config) as session:
        return session.run(dict(tf.get_collection(mtf.utils.SCALAR_SUMMARIES_COLLECTION_KEY)))


def test_a_summary_is_the_mean_over_the_iterations_of_nested_loops():
    with Model() as m:

        def outer(i):
            mtf.scalar_summary("outer", i * i)
            repeat(m, i, lambda j: mtf.scalar_summary("inner", mtf.to_float(i + j)))

        repeat(m, 4, outer)
        found = summaries(m)
    inner = np.mean([i + j for i in range(4) for j in range(i)])
    assert found == pytest.approx({"outer": 3.5, "inner": inner})


def test_a_summary_covers_all_parts_of_a_serialized_step():
    with Model() as m:
        x, w = m.tensor(normal(6, 4), "batch width"), m.variable("w", normal(4), "width")

        def part(features):
            loss = mtf.reduce_mean(mtf.square(features["x"] * w))
            mtf.scalar_summary("loss", loss)
            return {"loss": loss}

        mtf.serialize_training_step({"x": x}, part, dim(x, "batch"), 2)
        found = summaries(m, "x:2", "batch:x")
    assert_allclose(found["loss"], np.square(normal(6, 4) * normal(4)).mean(), rtol=1e-5)


def test_an_assignment_that_nothing_waits_for_is_refused():
    with Model() as m:
        total = m.variable("total", 0.0, "")
        count = repeat(m, 3, lambda i: mtf.assign_add(total, mtf.to_float(i)))
        with pytest.raises(UserError, match=r"to 'total' lies in loop .*mtf\.depend"):
            m.run(count)


def test_a_summary_in_the_condition_is_refused():
    with Model() as m:
        start = mtf.constant(m.mesh, 0, dtype=tf.int32)
        (count,) = mtf.while_loop(
            lambda i: mtf.less(mtf.scalar_summary("i", i).outputs[0], 2), lambda i: [i + 1], [start]
        )
        with pytest.raises(UserError, match="Move it to the loop's body"):
            m.run(count)


def test_a_print_runs_though_its_result_is_unused(capfd):
    with Model() as m:
        assert m.run(repeat(m, 3, lambda i: mtf.Print(i, [i], "round")), "x:2") == 3
    assert re.findall(r"round: int32\[\]\n(.*)", capfd.readouterr().err) == ["0", "1", "2"]
