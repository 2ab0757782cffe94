"""Stages and micro-batches change the cost of a run, never its answer."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

import meshipu
from meshipu import LayoutError, LayoutWarning, UserError, mtf
from meshipu.backends.choice import chosen
from meshipu.ir import timetable
from tests.named import staged
from tests.named.running import Model, dim, lower, normal, started
from tests.named.staged import WEIGHTS, Tied, executed, pipelines_among, plain_sgd

pytestmark = pytest.mark.conformance

RATE, STEPS = 0.3, 3
SGD = mtf.optimize.SgdOptimizer(RATE)


def assert_trains_as(m, loss, plain_loss, weights, *placement, optimizer=SGD, passes=1, **options):
    losses, expected = plain_sgd(plain_loss, weights, RATE, STEPS)
    with m:
        updates = m.minimize(loss, optimizer)
        lowering, config = lower(m.mesh, *placement, **options)
        step = lowering.train_step(updates, [loss])
        with started(config) as session:
            found = [session.run(step, getattr(m, "feeds", None))[1][0] for _ in range(STEPS)]
            stored = session.run({v.op.name: v.read_value() for v in tf.trainable_variables()})
    assert_allclose(found, losses, rtol=1e-5)
    for name, x in expected.items():
        assert_allclose(stored[name], x, atol=1e-5, err_msg=name)
    if chosen() == "tensorflow":
        assert pipelines_among(op.name for op in m.tf_graph.get_operations()) == passes


@pytest.mark.parametrize(
    "mesh_shape, layout, options",
    [
        ("", "", {"micro_batches": 3}),
        ("stage:3", "", {"passes": 0}),
        ("stage:2", "", {"micro_batches": 7, "schedule": "sequential"}),
        ("stage:4", "", {"micro_batches": 2, "schedule": "grouped", "recompute": True}),
        ("x:2,stage:3", "batch:x", {"micro_batches": 5, "transport": "ring"}),
        ("stage:2,x:2,y:2", "batch:x,hidden:y,vocab:y", {"micro_batches": 3, "recompute": True}),
        ("stage:2,x:3", "length:x", {"micro_batches": 2, "folded": True}),
    ],
    ids=str,
)
def test_tied_weights_and_unequal_token_counts_train_as_plain_tensorflow(
    mesh_shape, layout, options
):
    m = Tied()
    assert_trains_as(m, m.loss, staged.plain_loss, WEIGHTS, mesh_shape, layout, **options)


def flattened(function, x):
    """Applies a layer to one list of tokens, as mixtures of experts do."""
    flat = mtf.reshape(x, [("tokens", staged.BATCH * staged.LENGTH), x.shape[-1]])
    return mtf.reshape(function(flat), x.shape)


@pytest.mark.parametrize(
    "layer",
    [flattened, lambda function, x: mtf.recompute_grad(function, [x])],
    ids=["flat", "again"],
)
def test_reshaped_batches_and_recomputed_layers_take_one_pass(layer):
    m = Tied(layer=layer)
    options = {"optimizer": meshipu.LossScaleOptimizer(SGD), "micro_batches": 3}
    assert_trains_as(m, m.loss, staged.plain_loss, WEIGHTS, "stage:2,x:2", "batch:x", **options)


INPUTS = normal(8, 4)
TWO = {"first": normal(4, 5) / 2, "second": normal(5, 3) / 2}


def two_layers(m, between=lambda x: x):
    tf.train.get_or_create_global_step()
    x = mtf.matmul(m.tensor(INPUTS, "batch a"), m.variable("first", TWO["first"], "a b"))
    return mtf.matmul(mtf.tanh(between(x)), m.variable("second", TWO["second"], "b c"))


def plain_two_layers(w, between=lambda x: x):
    return tf.tanh(between(INPUTS.astype(np.float64) @ w["first"])) @ w["second"]


def contrastive(y):
    others = mtf.rename_dimension(y, "batch", "other")
    scores = mtf.einsum([y, others], [y.shape[0], others.shape[0]])
    return mtf.reduce_mean(mtf.reduce_logsumexp(scores, others.shape[0]))


@pytest.mark.parametrize(
    "ours, plain",
    [
        (lambda y: mtf.sqrt(mtf.reduce_mean(y * y)), lambda y: tf.sqrt(tf.reduce_mean(y * y))),
        (
            lambda y: mtf.reduce_sum(y * y) / mtf.reduce_sum(mtf.exp(y)),
            lambda y: tf.reduce_sum(y * y) / tf.reduce_sum(tf.exp(y)),
        ),
        (contrastive, lambda y: tf.reduce_mean(tf.reduce_logsumexp(y @ tf.transpose(y), 1))),
    ],
    ids=["root", "ratio", "contrastive"],
)
def test_a_loss_that_combines_learned_values_takes_a_second_pass(ours, plain, caplog):
    with Model() as m:
        loss = ours(two_layers(m))
    placement = ("stage:2,x:2", "batch:x")
    options = {"micro_batches": 3, "passes": 2}
    assert_trains_as(m, loss, lambda w: plain(plain_two_layers(w)), TWO, *placement, **options)
    assert "goes through its micro-batches twice" in caplog.text


def normalized(m, groups):
    """Batch norm over each of some groups of examples, or over the batch if there is one group."""

    def norm(x):
        if groups == 1:
            return mtf.layers.batch_norm(x, True, 0.9, 1e-3)[0]
        grouped = mtf.reshape(x, [("batch", groups), ("member", 8 // groups), x.shape[-1]])
        centred = grouped - mtf.reduce_mean(grouped, reduced_dim=dim(grouped, "member"))
        variance = mtf.reduce_mean(mtf.square(centred), reduced_dim=dim(grouped, "member"))
        return mtf.reshape(centred * mtf.rsqrt(variance + 1e-3), x.shape)

    def plain_norm(x, w):
        grouped = tf.reshape(x, [groups, -1, 5])
        mean, variance = tf.nn.moments(grouped, [1], keepdims=True)
        x = tf.reshape((grouped - mean) * tf.rsqrt(variance + 1e-3), x.shape)
        return x * w.get("batch_norm/batch_norm_scale", 1) + w.get("batch_norm/batch_norm_bias", 0)

    with m:
        loss = mtf.reduce_mean(mtf.square(two_layers(m, norm)))
    return loss, lambda w: tf.reduce_mean(plain_two_layers(w, lambda x: plain_norm(x, w)) ** 2)


@pytest.mark.parametrize("infinite", [0, 1], ids=["inputs", "cotangents"])
@pytest.mark.parametrize("image", [False, True], ids=["product", "convolution"])
def test_an_infinity_in_the_last_example_stays_one_beside_the_padding(image, infinite):
    x, dy = factors = np.abs(normal(7, 2, 2, 4)), np.abs(normal(7, 2, 2, 3))
    factors[infinite][-1, 1, 0, 2] = np.inf
    with Model() as m:
        inputs, w = m.tensor(x, "batch h w a"), m.variable("w", normal(1, 1, 4, 3), "i j a b")
        cotangents = m.tensor(dy, "batch h w b")
        if image:
            (y,) = mtf.Conv2dOperation(inputs, w, [1] * 4, "VALID").outputs
        else:
            y = mtf.einsum([inputs, w], cotangents.shape)
        # Through a weight, or else the cotangents would not be computed in parts.
        (gradient,) = mtf.gradients([y], [w], [cotangents * m.variable("one", [1] * 3, "b")])
        found = m.run(gradient, micro_batches=3)
    assert_allclose(found[0, 0], np.einsum("nhwa,nhwb->ab", x, dy), rtol=1e-5)


def test_batch_norm_is_exact_over_stages_and_refused_in_micro_batches():
    own = {"batch_norm/batch_norm_scale": np.ones(5), "batch_norm/batch_norm_bias": np.zeros(5)}
    m = Model()
    assert_trains_as(m, *normalized(m, 1), TWO | own, "stage:2,x:2", "batch:x", passes=0)
    m = Model()
    with pytest.raises(LayoutError, match=r"operation 'batch_norm/.*combines the examples"):
        assert_trains_as(m, *normalized(m, 1), TWO | own, micro_batches=2)


def test_statistics_over_groups_work_in_micro_batches():
    m = Model()
    assert_trains_as(m, *normalized(m, 2), TWO, "stage:2", micro_batches=2)
    m = Model()
    assert_trains_as(m, *normalized(m, 2), TWO, micro_batches=3, passes=2)


def test_layers_that_work_along_the_batch_are_refused_by_name():
    with Tied(layer=lambda function, x: function(mtf.shift(x, 1, dim(x, "batch"), True))) as m:
        m.minimize(m.loss, SGD)
        with pytest.raises(LayoutError, match="operation 'shift' needs all examples at once"):
            lower(m.mesh, micro_batches=2)


def test_any_subset_can_be_fetched_and_a_hand_made_step_takes_one_pass():
    losses, expected = plain_sgd(staged.plain_loss, WEIGHTS, RATE, 1)
    plain_logits = staged.plain_logits({k: tf.constant(x) for k, x in WEIGHTS.items()})
    with Tied() as m:
        updates = m.minimize(m.loss, SGD)
        lowering, config = lower(m.mesh, "stage:2,x:2", "batch:x", micro_batches=3)
        loss, logits = map(lowering.export_to_tf_tensor, (m.loss, m.logits))
        train = tf.group([lowering.lowered_operation(op) for op in updates])
        embedding = tf.trainable_variables()[0].read_value()
        with started(config) as session:
            assert_allclose(session.run(logits, {m.tokens: staged.TOKENS}), plain_logits, atol=1e-5)
            assert_allclose(session.run(loss, m.feeds), losses[0], rtol=1e-5)
            assert_array_equal(session.run(embedding), WEIGHTS["embedding"])
            ran = executed(session, [loss, train], m.feeds)
            assert_allclose(session.run(embedding), expected["embedding"], atol=1e-5)
    if chosen() == "tensorflow":
        assert pipelines_among(name for _, name in ran) == 1


def test_a_loop_of_steps_holds_a_pipeline():
    losses, _ = plain_sgd(staged.plain_loss, WEIGHTS, RATE, STEPS)
    with Tied() as m:
        updates = m.minimize(m.loss, SGD)
        lowering, config = lower(m.mesh, "stage:2,x:2", "batch:x", micro_batches=2)
        step = lowering.train_step(updates, [m.loss], steps=STEPS)
        with started(config) as session:
            assert_allclose(session.run(step, m.feeds)[1], losses[-1:], rtol=1e-5)


@pytest.mark.conformance(only="tensorflow")
def test_an_eager_lowering_runs_its_pipeline():
    m = Model()
    x = mtf.matmul(m.tensor(INPUTS, "batch a"), m.variable("first", TWO["first"], "a b"))
    y = mtf.matmul(mtf.tanh(x), m.variable("second", TWO["second"], "b c"))
    lowering = meshipu.Lowering(m.graph, {m.mesh: meshipu.MeshImpl("stage:2", "")}, micro_batches=3)
    assert_allclose(lowering.export_to_tf_tensor(y), plain_two_layers(TWO), atol=1e-5)


def test_an_assignment_that_is_awaited_happens_once_a_run():
    with Model() as m:
        y = two_layers(m)
        total = m.variable("total", 0.0, "", trainable=False)
        add = mtf.assign_add(total, mtf.reduce_sum(y))
        fetches = [mtf.depend(x, [add]) for x in (y, mtf.reduce_max(y))]
        lowering, config = lower(m.mesh, "stage:2", micro_batches=3)
        exported = [*map(lowering.export_to_tf_tensor, fetches), lowering.lowered_operation(add)]
        with started(config) as session:
            rows, largest, _ = session.run(exported)
            stored = session.run(total.operation.get_master().read_value())
    expected = plain_two_layers(TWO).numpy()
    assert_allclose([stored, largest], [expected.sum(), expected.max()], rtol=1e-5)
    assert_allclose(rows, expected, atol=1e-5)


@pytest.mark.parametrize("mesh_shape", ["", "stage:2"])
def test_assignments_happen_if_only_the_rows_that_await_them_are_fetched(mesh_shape):
    expected = plain_two_layers(TWO).numpy()
    with Model() as m:
        y = two_layers(m)
        kept = m.variable("kept", 0 * expected, "batch c", trainable=False)
        runs = m.variable("runs", 0.0, "", trainable=False)
        counted = mtf.depend(runs + 1, [mtf.assign(runs, runs + 1)])
        y = mtf.depend(kept + y, [mtf.assign(kept, kept + y), counted])
        lowering, config = lower(m.mesh, mesh_shape, micro_batches=3)
        rows = lowering.export_to_tf_tensor(y)
        with started(config) as session:
            for run in (1, 2, 3):
                assert_allclose(session.run(rows), run * expected, atol=1e-5)
            assert session.run(runs.operation.get_master().read_value()) == 3


@pytest.mark.parametrize(
    "mesh_shape, layout, options, complaint",
    [
        ("stage:2", "batch:stage", {}, "names the pipeline axis"),
        ("stage:5", "", {}, "5 stages, but the model's boundaries give work to only 4"),
        ("", "", {"micro_batches": 8}, "Cannot make 8 micro-batches of a batch of 7"),
        ("", "", {"micro_batches": 0}, "micro_batches is 0; it must be a whole number"),
        ("", "", {"micro_batches": 2.0}, "micro_batches is 2.0"),
        ("", "", {"schedule": "group"}, "Did you mean 'grouped'"),
        ("", "", {"recompute": "no"}, "recompute is 'no'"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(mesh_shape, layout, options, complaint):
    with Tied() as m, pytest.raises(UserError, match=complaint):
        m.minimize(m.loss, SGD)
        lower(m.mesh, mesh_shape, layout, **options)


def test_a_missing_batch_dimension_and_a_wrong_mark_are_refused():
    with Model() as m:
        x = m.tensor(INPUTS, "examples a") * m.variable("w", normal(4), "a")
        with pytest.raises(LayoutError, match=r"dimension 'batch'.* It has: a, examples"):
            lower(m.mesh, micro_batches=2)
        with pytest.raises(UserError, match="takes one Mesh TensorFlow tensor"):
            meshipu.stage_boundary([x, x])


def test_a_batch_dimension_that_only_a_result_is_broadcast_to_is_no_batch():
    with Model() as m:
        w = m.variable("w", normal(4), "a")
        mtf.broadcast(w, [mtf.Dimension("batch", 6), *w.shape.dims])
        with pytest.raises(LayoutError, match=r"dimension 'batch'.* It has: a\.$"):
            lower(m.mesh, micro_batches=2)


def test_a_stage_without_work_is_pointed_out():
    with Model() as m, pytest.warns(LayoutWarning, match="layers give work to only 2"):
        two_layers(m)
        meshipu.Lowering(m.graph, {m.mesh: meshipu.MeshImpl("stage:3", "")})


@pytest.mark.parametrize(
    ("mesh_shape", "options", "message"),
    [
        ("stage:2", {"schedule": "grouped"}, "'grouped' has no effect"),
        ("", {"schedule": "sequential", "micro_batches": 2}, "'sequential' has no effect"),
        ("stages:2", {}, "A pipeline's axis is 'stage'"),
    ],
)
def test_a_pipeline_that_is_none_is_pointed_out(mesh_shape, options, message):
    with Tied() as m, pytest.warns(LayoutWarning, match=message):
        m.minimize(m.loss, SGD)
        meshipu.Lowering(m.graph, {m.mesh: meshipu.MeshImpl(mesh_shape, "")}, **options)


def test_two_optimizers_need_only_their_own_inputs():
    with Model() as m:
        fed = [tf.placeholder(tf.float32, INPUTS.shape) for _ in range(2)]
        updates = []
        for i, x in enumerate(fed):
            w = m.variable(f"w{i}", TWO["first"], "a b")
            y = mtf.matmul(mtf.import_tf_tensor(m.mesh, x, [("batch", 8), ("a", 4)]), w)
            updates.append(mtf.assign_sub(w, mtf.gradients([mtf.reduce_sum(y * y)], [w])[0]))
        lowering, config = lower(m.mesh, "stage:2", micro_batches=3)
        second = lowering.lowered_operation(updates[1])
        with started(config) as session:
            session.run(second, {fed[1]: INPUTS})
            stored = session.run([v.read_value() for v in tf.trainable_variables()])
    w = TWO["first"]
    assert_allclose(stored, [w, w - 2 * INPUTS.T @ INPUTS @ w], atol=1e-5)


class Doubled(mtf.Operation):
    """An operation that lowers itself."""

    def __init__(self, x):
        super().__init__([x], name="doubled")
        self._outputs, self.devices = [mtf.Tensor(self, x.shape, x.dtype)], []

    def lower(self, lowering):
        slices = lowering.mesh_impl(self).slicewise(
            lambda x: 2 * x, lowering.tensors[self.inputs[0]]
        )
        self.devices = [
            tf.DeviceSpec.from_string(x.device).device_index for x in slices.tensor_list
        ]
        lowering.set_tensor_lowering(self.outputs[0], slices)


@pytest.mark.conformance(only="tensorflow")
def test_an_operation_that_lowers_itself_sees_its_stage_and_the_whole_batch():
    with Model() as m:
        op = Doubled(two_layers(m))
        found = m.run(op.outputs[0], "stage:2,x:2", "batch:x", micro_batches=3)
    assert_allclose(found, 2 * plain_two_layers(TWO), atol=1e-5)
    assert op.devices == [2, 3]


def test_marked_layers_train_on_stages_and_replicas():
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        batch, width, hidden = map(mtf.Dimension, ("batch", "width", "hidden"), (10, 4, 8))
        x = mtf.import_tf_tensor(mesh, np.ones((10, 4), np.float32), [batch, width])
        for layer in range(4):
            y = mtf.layers.dense(x, [hidden], [width], activation=mtf.relu, name=f"in_{layer}")
            x = meshipu.stage_boundary(
                x + mtf.layers.dense(y, [width], [hidden], name=f"out_{layer}")
            )
        loss = mtf.reduce_mean(mtf.square(x))
        variables = mesh.graph.trainable_variables
        gradients = mtf.gradients([loss], [v.value for v in variables])
        updates = mtf.optimize.SgdOptimizer(0.02).apply_grads(gradients, variables)

        config = meshipu.session_config("stage:2,replica:2")
        impl = meshipu.MeshImpl("stage:2,replica:2", "batch:replica", session_config=config)
        lowering = meshipu.Lowering(mesh.graph, {mesh: impl}, seed=0, micro_batches=3)
        train, (value,) = lowering.train_step(updates, [loss], steps=50)
        assert [lowering.stages[f"in_{layer}/kernel"] for layer in range(4)] == [0, 0, 1, 1]
        assert [c.kind for c in lowering.collectives(*updates) if c.times == 3] == ["send", "send"]

        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            assert session.run([train, value])[1] < 0.01


def test_the_manual_shows_the_real_timetables():
    page = (Path(__file__).parents[2] / "docs" / "pipelines.md").read_text()
    for name in ("interleaved", "grouped"):
        assert timetable.table(timetable.build(name, places=[0, 1, 2], training=True), 6) in page
