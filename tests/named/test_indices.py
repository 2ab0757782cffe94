"""Labels and indices into tables stop a run when they are out of range, under every layout."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

import meshipu
from meshipu import mtf
from tests.named.running import Model, corrects, dim, lower, normal, started

pytestmark = pytest.mark.conformance

BATCH, VOCAB, CLASSES = map(mtf.Dimension, ("batch", "vocab", "classes"), (5, 7, 3))
IDS, LABELS = [6, 0, -1, 3, 2], [2, -1, 0, 1, 2]
Refused = tf.errors.InvalidArgumentError


def classifier(m, ids, labels):
    x = mtf.gather(m.variable("table", normal(7, 4), "vocab embed"), ids, VOCAB)
    x = meshipu.stage_boundary(mtf.tanh(x))
    logits = mtf.matmul(x, m.variable("kernel", normal(4, 3), "embed classes"))
    return mtf.reduce_sum(mtf.layers.softmax_cross_entropy_with_logits(logits, labels, CLASSES))


@pytest.mark.parametrize(
    ("shape", "layout", "options"),
    [
        ("all:1", "", {}),
        ("x:2,y:2", "batch:x,vocab:y,classes:y", {}),
        ("x:2", "batch:x", {"transport": "ring"}),
        ("x:2", "batch:x", {"micro_batches": 2, "shard_state": "weights"}),
        ("stage:2,x:2", "vocab:x", {"micro_batches": 3, "recompute": True}),
        ("x:3", "batch:x", {"steps": 2}),
    ],
)
def test_a_refused_step_names_the_index_and_writes_nothing(shape, layout, options):
    options = dict(options)
    steps = options.pop("steps", None)
    with Model() as m:
        step = tf.train.get_or_create_global_step()
        fed = [tf.placeholder(dtype, [5]) for dtype in (tf.int64, tf.int32)]
        ids, labels = (mtf.import_tf_tensor(m.mesh, x, [BATCH]) for x in fed)
        # The subtraction leaves an index out of range in the padding of an uneven split.
        loss = classifier(m, ids - 100, labels)
        updates = m.minimize(loss, mtf.optimize.MomentumOptimizer(0.0, 0.9))
        updates += m.minimize(loss, mtf.optimize.SgdOptimizer(0.01))
        lowering, config = lower(m.mesh, shape, layout, **options)
        train, _ = lowering.train_step(updates, steps=steps)
        value = lowering.export_to_tf_tensor(loss)
        state = [tf.convert_to_tensor(v) for v in tf.global_variables()]
        with started(config) as session:

            def run(fetch, ids=IDS, labels=LABELS):
                return session.run(fetch, {fed[0]: np.array(ids) + 100, fed[1]: labels})

            before = session.run(state)
            for wrong, words in [
                ({"labels": [0, 1, 2, 1, 3]}, "softmax_cross.* label 3, .* classes has size 3"),
                ({"labels": [-2, 1, 2, 1, 0]}, "label -2, "),
                ({"ids": [0, 1, 7, 1, 0]}, "looks up table, got the index 7, .* vocab has size 7"),
                ({"ids": [0, 1, 2, 2**32, 0]}, f"index {2**32}, "),
            ]:
                for fetch in (train, value):
                    with pytest.raises(Refused, match=words):
                        run(fetch, **wrong)
            tf.nest.map_structure(assert_array_equal, session.run(state), before)
            logits = np.tanh(normal(7, 4)[IDS] * (np.array(IDS) >= 0)[:, None]) @ normal(4, 3)
            each = np.log(np.exp(logits).sum(1)) - logits[range(5), LABELS]
            assert_allclose(run(value), each[np.array(LABELS) >= 0].sum(), rtol=1e-5)
            run(train)
            assert session.run(step) == (steps or 1)


def in_a_loop(table, ids):
    def body(i, table, total):
        return [i + 1, table, total + mtf.reduce_sum(mtf.gather(table, ids - 1 + i, CLASSES))]

    start = [mtf.constant(ids.mesh, 0, dtype=tf.int32), table, mtf.zeros(ids.mesh, [])]
    return mtf.while_loop(lambda i, *_: mtf.less(i, 2), body, start)[2]


def cross_entropy(logits, targets):
    return mtf.layers.softmax_cross_entropy_with_logits(logits, targets, CLASSES)


TABLES = {
    "cast": lambda w, i: mtf.gather(mtf.cast(w, tf.bfloat16), i, CLASSES),
    "read": lambda w, i: mtf.gather(mtf.read_variable(w.operation), i, CLASSES),
    "scaled": lambda w, i: mtf.gather(mtf.dropout(w * 2, rate=0.1), i, CLASSES),
    "layer": lambda w, i: mtf.layers.embedding(i, CLASSES, VOCAB, mtf.VariableDType()),
    "product": lambda w, i: mtf.matmul(mtf.one_hot(i, CLASSES), w),
    "loop": in_a_loop,
}
LOSSES = {
    "one-hot": lambda x, i: cross_entropy(x, mtf.one_hot(i, CLASSES)),
    "smoothed": lambda x, i: cross_entropy(x, mtf.one_hot(i, CLASSES) * 0.7 + 0.1),
    "picked": lambda x, i: mtf.gather(mtf.log_softmax(x, CLASSES), i, CLASSES),
    "by hand": lambda x, i: mtf.log_softmax(x, CLASSES) * mtf.one_hot(i, CLASSES),
}


@pytest.mark.parametrize("name", TABLES | LOSSES)
def test_every_way_of_looking_up_is_checked(name):
    with Model() as m:
        source = m.variable("w", normal(3, 2), "classes embed")
        if name in LOSSES:
            source = m.tensor(normal(5, 3), "batch classes")
        y = (TABLES | LOSSES)[name](source, m.tensor([1, 2, 3, 1, 2], "batch"))
        with pytest.raises(Refused, match=" 3, but dimension classes has size 3"):
            m.run(y, "x:2", "batch:x")


def test_activations_and_bare_one_hots_still_give_zeros():
    with Model() as m:
        x = m.tensor(normal(5, 3), "batch classes") * m.variable("w", np.ones(3), "classes")
        ids = m.tensor([0, 3, -2, 2, 9], "batch")
        picked, hot = m.run([mtf.gather(x, ids, CLASSES), mtf.one_hot(ids, CLASSES)])
    assert_array_equal(picked, [normal(5, 3)[0, 0], 0, 0, normal(5, 3)[3, 2], 0])
    assert_array_equal(hot.sum(1), [1, 0, 0, 1, 0])


def test_checks_add_no_collective():
    with Model() as m:
        table = m.variable("table", normal(7, 4), "vocab embed")
        rows = mtf.gather(table, m.tensor(IDS, "batch"), dim(table, "vocab"))
        assert lower(m.mesh, "x:2", "batch:x")[0].collectives(rows) == []


@corrects("ops.OneHotOperation.lower")
def test_a_stock_mesh_checks_too():
    with Model() as m:
        loss = cross_entropy(m.tensor(normal(2, 3), "batch classes"), m.tensor([1, 3], "batch"))
        impl = mtf.placement_mesh_impl.PlacementMeshImpl("x:2", "batch:x", ["", ""])
        value = mtf.Lowering(m.graph, {m.mesh: impl}).export_to_tf_tensor(loss)
        with started(None) as session, pytest.raises(Refused, match="label 3"):
            session.run(value)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda z, y: mtf.reduce_logsumexp(z, CLASSES) - mtf.gather(z, y, CLASSES),
        lambda z, y: -mtf.gather(z, y, CLASSES) + mtf.reduce_logsumexp(z, CLASSES),
        lambda z, y: -mtf.gather(mtf.log(mtf.softmax(z, CLASSES) + 1e-9), y, CLASSES),
        lambda z, y: (
            -mtf.reduce_sum(
                mtf.one_hot(y, CLASSES) * mtf.log(mtf.softmax(z, CLASSES)), reduced_dim=CLASSES
            )
        ),
    ],
)
def test_a_cross_entropy_that_is_written_out_refuses_a_label_too(loss_of):
    logits, right = normal(5, 3), [2, 1, 0, 1, 2]
    with Model() as m:
        fed = tf.placeholder(tf.int32, [5])
        z = mtf.import_tf_tensor(m.mesh, logits, [BATCH, CLASSES])
        loss = loss_of(z, mtf.import_tf_tensor(m.mesh, fed, [BATCH]))
        lowering, config = lower(m.mesh, "x:2", "classes:x")
        value = lowering.export_to_tf_tensor(loss)
        with started(config) as session:
            expected = np.log(np.exp(logits).sum(1)) - logits[range(5), right]
            assert_allclose(session.run(value, {fed: right}), expected, rtol=1e-5)
            with pytest.raises(Refused, match="label 3, "):
                session.run(value, {fed: [1, 2, 3, 1, 2]})
