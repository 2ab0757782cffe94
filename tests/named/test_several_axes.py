"""A dimension may have several mesh axes, and an axis may have several dimensions that meet."""

import numpy as np
import pytest

import meshipu
from meshipu import mtf
from meshipu.backends.choice import choosing
from meshipu.named.stock import StockMeshImpl
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice
from tests.library import models
from tests.named.running import Model, dim, lower, normal, started


def test_the_first_axis_is_the_major_one():
    with Model() as model:
        x = model.tensor(np.arange(12), "n")
        lowering, config = lower(model.mesh, "a:2,b:3", "n:b+a")
        with started(config) as session:
            slices = session.run(lowering.tensors[x].tensor_list)
    assert [own[0] for own in slices] == [0, 4, 8, 2, 6, 10]


def test_a_stock_program_names_several_axes_and_may_lack_some():
    rules = mtf.convert_to_layout_rules("batch:a+absent+b;hidden:absent+other")
    with pytest.warns(meshipu.LayoutWarning, match=r"split nothing: 'hidden:absent\+other'"):
        impl = StockMeshImpl("a:2;b:2", rules, ["cpu:0"] * 4)
    assert impl.plan.splits == {"batch": ("a", "b")}
    assert meshipu.MeshImpl(impl.shape, impl.layout_rules).plan == impl.plan


@pytest.mark.parametrize(
    ("size", "collectives"),
    [
        (8, [("all_to_all", ("b",))]),
        (7, [("all_to_all", ("b",))]),
        # Halves of 3 entries are not made of quarters of 2.
        (6, [("all_gather", ("a", "b"))]),
    ],
)
def test_the_last_axis_moves_alone_if_the_parts_fit_together(size, collectives):
    values = normal(size, 5)
    with Model() as model:
        x = mtf.sin(model.tensor(values, "batch columns"))
        y = mtf.reshape(x, [("rows", size), ("experts", 5)])
        lowering, config = lower(model.mesh, "a:2,b:2", "batch:a+b,experts:b")
        assert [(c.kind, c.axes) for c in lowering.collectives(y)] == collectives
        with started(config) as session:
            found = session.run(lowering.export_to_tf_tensor(y))
    np.testing.assert_allclose(found, np.sin(values), rtol=1e-6)


@pytest.mark.parametrize("backend", ["tensorflow", "xla"])
@pytest.mark.parametrize("mesh_shape", ["a:2,b:3", pytest.param("a:4,b:3", marks=pytest.mark.full)])
def test_each_collective_keeps_the_order_of_its_axes(backend, mesh_shape):
    """The names `p` to `t` stand for the same two dimensions, split in different ways."""
    x, terms = normal(11, 23), normal(7, 11, 23)
    with Model() as model, choosing(backend):
        start = mtf.sin(model.tensor(x, "p columns"))
        total = mtf.reduce_sum(
            model.tensor(terms, "terms rows columns"), output_shape=[("rows", 11), ("columns", 23)]
        )
        names = [("rows", "columns"), ("rows", "q"), ("r", "s"), ("t", "columns")]
        moved = [mtf.reshape(start, list(zip(pair, x.shape))) for pair in names]
        back = mtf.reshape(mtf.abs(moved[2]), start.shape)
        scattered = mtf.reshape(total, start.shape)
        shifted = mtf.shift(start, 3, dim(start, "p"), wrap=True)
        rules = "p:b+a,terms:a+b,q:b+a,r:b,s:a,t:a+b"
        found = model.run([*moved, back, scattered, shifted], mesh_shape, rules)
        lowering, _ = lower(model.mesh, mesh_shape, rules)
        kinds = [[c.kind for c in lowering.collectives(y)] for y in (*moved[:3], scattered)]
    assert kinds == [["all_gather"], ["all_to_all"], ["all_to_all"], ["reduce_scatter"]]
    expected = [*[np.sin(x)] * 4, abs(np.sin(x)), terms.sum(0), np.roll(np.sin(x), 3, 0)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def experts_loss(m, layout):
    layer = models.experts(group_size=6)
    return models.language_loss(m, models.unitransformer([layer], layout))


def test_experts_on_part_of_the_batchs_axes_give_the_same_answer():
    layout = "a:2,b:2", "batch:a+b,experts:b"
    models.assert_same(models.train(experts_loss, layout), models.train(experts_loss, models.ONE))


def transformer_loss(m, layout):
    parts = [models.attention(relative_attention_type="bias"), models.dense()]
    return models.language_loss(m, models.unitransformer(parts, layout), masked=True)


@pytest.mark.parametrize(
    "layout",
    [
        ("t:4", "length:t,heads:t,d_ff:t,vocab:t"),
        pytest.param(("b:2,a:2,t:2", "batch:a+b,length:t,heads:t,d_ff:t"), marks=pytest.mark.full),
    ],
)
def test_the_librarys_transformer_gives_the_same_answer_in_sequence_parallel(layout):
    found, expected = (models.train(transformer_loss, x) for x in (layout, models.ONE))
    models.assert_same(found, expected)


def test_partial_sums_meet_once_even_if_a_complete_term_comes_between_them():
    arrays = [normal(5, 6, seed=seed) for seed in range(3)]
    with Model() as model:
        a, b, c = (mtf.reduce_sum(model.tensor(x, "n k"), output_shape=[("n", 5)]) for x in arrays)
        between = (model.tensor(np.arange(5.0), "n") + a) + 2 * b
        total = (between + model.tensor(1.0, "")) + c
        lowering, _ = lower(model.mesh, "t:4", "k:t")
        assert [x.tensors for x in lowering.collectives(total)] == [1]
        found = model.run([between, total], "t:4", "k:t")
    a, b, c = (x.sum(1) for x in arrays)
    expected = np.arange(5) + a + 2 * b
    np.testing.assert_allclose(found, [expected, expected + 1 + c], atol=1e-5)


def test_eight_experts_on_64_devices_repeat_no_work():
    def model(mesh, features, labels):
        tokens = mtf.import_tf_tensor(mesh, features, [("batch", 64), ("length", 8)])
        layer = models.experts(num_experts=8, group_size=8)
        loss = models.unitransformer([layer], models.ONE).call_simple(tokens, tokens, True)[1]
        return meshipu.ModelOutput(loss, optimizer=mtf.optimize.SgdOptimizer(0.1))

    batch = (np.ones((64, 8), np.int32),) * 2
    x = Explainer(model, batch).explain(Choice("a:8,b:8", "batch:a+b,experts:b"))
    assert x.repeated_share == 0
    others = [(c.kind, c.axes) for c in x.collectives if c.kind != "all_reduce"]
    assert others == [("all_to_all", ("b",))] * 4


class Doubling(mtf.Operation):
    """Lowers itself, and notes the shape that stock's calculation gives its slices."""

    def __init__(self, x):
        super().__init__([x], name="doubling")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

    def lower(self, lowering):
        impl, x = lowering.mesh_impl(self), self.inputs[0]
        self.slice_shape = impl.slice_shape(x.shape)
        doubled = impl.slicewise(lambda own: 2 * own, lowering.tensors[x])
        lowering.set_tensor_lowering(self.outputs[0], doubled)


@pytest.mark.parametrize(
    ("rules", "shape"), [("batch:a+b,hidden:c", [4, 3]), ("batch:c,hidden:c,other:a", [4, 3])]
)
def test_an_operation_that_lowers_itself_sees_only_what_stock_could_split(rules, shape):
    x, w = normal(4), normal(6)
    with Model() as model:
        op = Doubling(model.tensor(x, "batch") * model.variable("w", w, "hidden"))
        found = model.run(op.outputs[0], "a:2,b:2,c:2", rules)
    assert op.slice_shape == shape
    np.testing.assert_allclose(found, 2 * np.outer(x, w), rtol=1e-6)


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ("embed:a+t,hidden:t", r"'embed:a\+t' and 'hidden:t' .* 't'. Variable 'w' has both"),
        ("batch:t,length:t", "The input never has one without the other"),
    ],
)
def test_sharing_an_axis_is_refused_where_it_must_be_a_mistake(rules, reason):
    with Model() as model:
        x = model.tensor(normal(2, 4, 3), "batch length embed")
        w = model.variable("w", normal(3, 6), "embed hidden")
        mtf.matmul(x, w, reduced_dims=[dim(x, "embed")])
        with pytest.raises(meshipu.LayoutError, match=reason):
            lower(model.mesh, "a:2,t:2", rules)
