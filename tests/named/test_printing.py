"""`mtf.Print` shows a tensor whole and once, however the run is laid out."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.named.running import Model, corrects, normal

X, V, W = normal(5, 3), normal(3, 7), normal(7, 2)


def printed(text, heading):
    """Each array below a heading."""
    found = re.findall(re.escape(heading) + r"\n(\[.*?\])\n(?!\s)", text, re.DOTALL)
    return [np.array(re.findall(r"[-+.e\d]+", x), float) for x in found]


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "options"),
    [
        ("a:2,b:2", "batch:a,hidden:b", {}),
        ("a:2", "batch:a", {"micro_batches": 2, "recompute": True, "shard_state": "weights"}),
        ("stage:2", "", {"micro_batches": 3}),
    ],
)
@pytest.mark.conformance
def test_values_and_gradients_come_whole_and_once(mesh_shape, layout, options, capfd):
    with Model() as m:
        x, v = m.tensor(X, "batch inputs"), m.variable("v", V, "inputs hidden")
        h = mtf.einsum([x, mtf.Print(v, "v")], ["hidden", "batch"])
        h = meshipu.stage_boundary(mtf.tanh(mtf.Print(h, "h", gradient=True)))
        loss = mtf.reduce_sum(mtf.einsum([h, m.variable("w", W, "hidden out")]))
        updates = m.minimize(loss, mtf.optimize.SgdOptimizer(0.5))
        _, state = m.train(updates, 1, [loss], mesh_shape, layout, **options)
    text, gradient = capfd.readouterr().err, (1 - np.tanh(X @ V) ** 2) * W.sum(1)
    expected = {
        "v: float32[inputs=3, hidden=7]": V,
        "h: float32[hidden=7, batch=5]": (X @ V).T,
        "Gradient of h: float32[hidden=7, batch=5]": gradient.T,
    }
    for heading, array in expected.items():
        (shown,) = printed("\n" + text, "\n" + heading)
        np.testing.assert_allclose(shown, array.ravel(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(state["v"], V - 0.5 * X.T @ gradient, atol=1e-5)


@pytest.mark.conformance
def test_the_text_is_the_same_on_both_back_ends(capfd):
    with Model() as m:
        small = m.tensor([[0.5, -np.inf], [1e-7, 3]], "a b")
        long = mtf.range(m.mesh, mtf.Dimension("n", 1001), tf.int32)
        shown = [small, mtf.cast(small * 0 + 1.5, tf.bfloat16), mtf.greater(small, 0), long]
        x = mtf.Print(m.variable("x", 2.0, ""), shown, "some: ", first_n=2)
        x = mtf.Print(x, [long], "ends", summarize=1, first_n=1)
        m.train([mtf.assign(x.graph.all_variables[0], x)], 3, [], "all:2", "n:all")
    text = capfd.readouterr().err
    assert text.count("ends: int32[n=1001]\n[0 ... 1000]\n") == 1
    some = (
        "some: float32[a=2, b=2]\n[[0.5 -inf]\n [1e-07 3]]\n"
        "some: bfloat16[a=2, b=2]\n[[1.5 nan]\n [1.5 1.5]]\n"
        "some: bool[a=2, b=2]\n[[1 0]\n [1 1]]\n"
        "some: int32[n=1001]\n[0 1 2 ... 998 999 1000]\n"
    )
    assert text.replace("-nan", "nan").count(some) == 2, text


def test_the_heading_is_the_line_by_default(capfd):
    with Model() as m:
        m.run(mtf.Print(m.tensor(2.5, "")))
    assert re.search(r"test_printing.py, line \d+: float32\[\]\n2.5\n", capfd.readouterr().err)


@corrects("ops.Print")
def test_what_cannot_be_printed_is_refused():
    with Model() as m:
        x = m.tensor([1], "n")
        with pytest.raises(meshipu.UserError, match="Put text in `message`"):
            mtf.Print(x, ["x is", x], "")
        with pytest.raises(meshipu.UserError, match="summarize is 'all'"):
            mtf.Print(x, summarize="all")
