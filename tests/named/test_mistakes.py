"""The usual mistakes in a first transformer, each told with its line and what would work."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf, nn
from meshipu.estimator.model import build_model
from meshipu.ir import stored
from meshipu.named.weightless import weightless
from tests.named.newcomer import edited, line_of, model_of
from tests.named.running import Model, corrects, lower, normal

ADD, AXIS, LOSS = "x = x + out", "-np.inf), memory)", "logits, targets, vocab"
OUT, SCORES = "reduced_dims=[heads, key]", "[batch, heads, length, memory]"


def build(*changes):
    ids = tf.zeros([4, 5], tf.int32)
    return build_model(model_of(edited(*changes)), ids, ids, "train")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (AXIS, "-np.inf), 'memroy')", "name 'memroy' in reduced_dim.* Did you mean 'memory'"),
        (AXIS, "-np.inf), -1)", "got -1 as reduced_dim, but dimensions go by name"),
        (AXIS, "-np.inf), axis=-1)", "'axis'. mtf.softmax takes x, reduced_dim"),
        (AXIS, "-np.inf), [memory])", "takes one dimension"),
        (SCORES, "[batch, heads, length, length]", "'length' is repeated.*rename_dimension"),
        (SCORES, "[batch, heads, length, hidden]", "'hidden' of size 7 as output_shape"),
        ("mtf.einsum([q, k],", "mtf.einsum(q, k,", "takes its tensors in a list"),
        ('"length", "memory"', '"len", "memory"', "Did you mean 'length'"),
        ('"length", "memory"', "length, hidden", "does not make a dimension of size 7"),
        ("[length, embed]", "[('length', 9), embed]", "'length' has two sizes, 5 and 9"),
        ("[length, embed]", "[5, 6]", "by name, not by position or size"),
        ("[length, embed]", "['length', embed]", r"needs a size: mtf.Dimension\('length', size"),
        ("[length, embed]", "[length, ('embed', 6.0)]", "has the size 6.0"),
        ("ids, vocab", "features, vocab", r"TensorFlow tensor of shape \(4, 5\) as indices"),
        (LOSS, "logits, labels, vocab", "TensorFlow tensor .* as targets"),
        ("mtf.relu(h)", "tf.nn.relu(h)", "A TensorFlow function got the mtf tensor"),
        ("mesh, features, [", "features, [", "takes a mesh first"),
        ("features, [batch, length]", "features, [length, batch]", "Incompatible Shape"),
        ("x, hidden, red", "x, batch, red", "cannot add the dimension 'batch'"),
        (ADD, "x = x + ids", "mtf.add needs tensors of one dtype, not float32 and int32"),
        (ADD, "x = x * seen", "mtf.multiply needs tensors of one dtype, not float32 and bool"),
        (ADD, "x = mtf.reduce_mean(x, embed)", "Write reduced_dim="),
        (ADD, "x = mtf.reduce_max(x, reduced_dim=hidden)", "'hidden' of size 7 as reduced_dim"),
        (ADD, "x = mtf.reshape(x, [batch, hidden])", "sizes differ"),
        (ADD, "x = mtf.split(x, embed, 4)", "mtf.split failed: .*size %"),
        (ADD, "x = x.shape.get_dim_by_name('e')", "Dimension e not found"),
        (ADD, "x = (x + out) // 2.0", "has no gradient"),
        (ADD, "x = mtf.cwise(tf.sin, [x + out], grad_function=lambda op, dy: [dy + ids])", "dtype"),
    ],
)
def test_a_mistake_in_building_has_its_line(old, new, message):
    with weightless(), pytest.raises(ValueError, match=f"{line_of(old)}: .*{message}"):
        build(old, new)


@pytest.mark.parametrize(
    ("old", "new", "history"),
    [
        (
            OUT,
            "reduced_dims=[key]",
            f"'heads' comes from .*{line_of('q, k, v =')}.* keeps it is .*{line_of(OUT)}., which "
            f"removes 'key'. Then .*{line_of(ADD)}. spreads it",
        ),
        ('[embed], name="logits"', '[], name="logits"', f"keeps it is .*{line_of('logits =')}"),
        (
            '[embed], name="logits"',
            "[embed, length]",
            f"'length' was removed by .*{line_of('logits =')}",
        ),
    ],
)
def test_a_wrong_reduction_is_traced_from_the_loss(old, new, history):
    with weightless(), pytest.raises(meshipu.UserError, match=f"^{line_of(LOSS)}: .*{history}"):
        build(old, new)


def test_an_error_lists_the_operands_with_their_lines():
    with weightless(), pytest.raises(meshipu.UserError) as caught:
        build(ADD, "x = x + ids")
    assert str(caught.value).splitlines()[1:] == [
        "mtf.add was given:",
        f"  x1: float32[batch=4, length=5, embed=6], from {line_of('positions')}",
        f"  x2: int32[batch=4, length=5], from {line_of('ids =')}",
    ]


def small(change):
    """Builds a model without an Estimator. Its `change` lies on line 2 of small.py."""
    members = {"mtf": mtf, "np": np, "tf": tf}
    exec(compile(f"def change(x, w):\n    return {change}", "small.py", "exec"), members)
    with Model() as m:
        x, w = m.tensor(normal(4, 3), "batch a"), m.variable("w", normal(3, 2), "a b")
        loss = mtf.reduce_sum(members["change"](mtf.einsum([x, w]), w))
        return m, loss, m.minimize(loss, mtf.optimize.SgdOptimizer(0.1))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ("np.ones(2) * x", {}, "with an array of shape"),
        ("mtf.slice(x, 1, 2, 'b')", {}, "which has only 2"),
        ("mtf.broadcast(x, ['b'])", {}, "without dimension 'batch'"),
        ("mtf.slicewise(lambda t: t[0], [x])", {}, r"returned float32\(2,\)"),
        ("mtf.slicewise(lambda t: tf.reshape(t, [7]), [x])", {}, "failed on slices of"),
        (
            "mtf.get_variable(x.mesh, 'v', [('p', 2), ('q', 2)])",
            {"mesh_shape": "m:2", "layout": "p:m,q:m"},
            "both split",
        ),
        (
            "mtf.softmax(mtf.softmax(x, 'batch') * w, 'batch') * w",
            {"micro_batches": 2},
            "Cannot train this model in micro-batches",
        ),
    ],
)
def test_a_mistake_that_lowering_finds_has_its_line(change, options, message):
    with pytest.raises(meshipu.UserError, match=f"^small.py, line 2: .*{message}"):
        m, loss, updates = small(change)
        with m:
            m.train(updates, 1, [loss], **options)


def test_a_stored_program_holds_no_line(tmp_path):
    m, _, _ = small("mtf.tanh(x)")
    with m:
        (placed,) = lower(m.mesh)[0]._programs.values()
    program = placed.whole.program
    phases = {x.origin.phase for x in program.step if x.origin.line == "small.py, line 2"}
    assert phases == {"forward", "backward"}
    stored.save(program, tmp_path / "program.json")
    assert ".py" not in (tmp_path / "program.json").read_text()


def test_names_stand_for_dimensions():
    def results(x, ids, a, b):
        return [
            *(f(x, b) for f in (mtf.softmax, mtf.log_softmax, mtf.reduce_logsumexp, mtf.cumsum)),
            *(f(x, reduced_dim=a) for f in (mtf.reduce_sum, mtf.reduce_mean, mtf.reduce_max)),
            *(mtf.argmax(x, b), mtf.top_k(x, b, ("k", 2))[0], mtf.gather(x, ids, b)),
            *(mtf.split(x, b, 2)[1], mtf.unstack(x, a)[2], mtf.shift(x, 1, b, wrap=True)),
            *(mtf.transpose(x, [b, a]), mtf.einsum([x, x], [b]), mtf.einsum([x], reduced_dims=a)),
            mtf.replace_dimensions(x, b, mtf.Dimension("c", 4)),
            mtf.layers.layer_norm(x, b, name="norm"),
            mtf.layers.dense(x, mtf.Dimension("c", 2), reduced_dims=[b], name="dense"),
            mtf.layers.softmax_cross_entropy_with_logits(x, ids, b),
            *(mtf.slice(x, 1, 2, b), mtf.pad(x, [1, 0], a), mtf.concat([x, x], a)),
        ]

    with Model() as m:
        x, ids = m.tensor(normal(3, 4), "a b"), m.tensor([3, 0, 1], "a")
        named, spelled = results(x, ids, "a", "b"), results(x, ids, *x.shape)
        assert [y.shape for y in named] == [y.shape for y in spelled]
        np.testing.assert_equal(*m.run([named, spelled]))


def test_a_name_with_two_sizes_is_not_guessed():
    with Model() as m, pytest.raises(meshipu.UserError, match="the sizes 2 and 3"):
        mtf.reduce_sum(m.tensor(normal(2, 3), "a a"), reduced_dim="a")


@corrects("ops.Shape.__sub__")
def test_a_name_can_be_taken_from_a_shape():
    shape = mtf.convert_to_shape("a:2,b:3")
    assert (shape - "a").dims == (shape - ["a", "c"]).dims == [("b", 3)]
    with pytest.raises(meshipu.UserError, match=re.escape("Cannot take 'c' from Shape[a=2, b=3]")):
        shape - "c"


def test_a_print_that_nothing_uses_is_pointed_out(caplog):
    with weightless():
        build(ADD, "x = x + out; mtf.Print(x)")
    assert f"{line_of(ADD)}: mtf.Print prints only if its result is used" in caplog.text


def test_a_decoder_that_returns_a_stray_dimension_is_told_where_it_was_kept():
    def decoder(text, params):
        embed, heads, vocab = mtf.convert_to_shape("embed:4,heads:2,vocab:256")
        x = mtf.gather(nn.weight(text.mesh, "table", [vocab, embed]), text.ids, vocab)
        x = nn.linear(x, "up", embed, [heads, mtf.Dimension("key", 3)])
        return nn.linear(x, "down", x.shape[-1], vocab)

    line = rf"test_mistakes.py, line {decoder.__code__.co_firstlineno + 4}"
    with weightless(), pytest.raises(meshipu.UserError, match=f"{line}: .*keeps it .*{line}"):
        ids = tf.zeros([2, 64], tf.int32)
        build_model(nn.language_model()(decoder), ids, ids, "train", nn.PARAMS)
