"""Sharded state gives the same numbers from fewer bytes, and says what it sends."""

import collections
import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.named.running import Model, dim, lower, normal, started
from tests.named.staged import WEIGHTS, Tied, executed, plain_logits, plain_loss, plain_sgd

STEPS = 3
OPTIMIZERS = {
    "momentum": lambda: mtf.optimize.MomentumOptimizer(0.1, 0.9),
    "adam": lambda: mtf.optimize.AdamWeightDecayOptimizer(0.01, 0.1, epsilon=1e-3),
    "adafactor": lambda: mtf.optimize.AdafactorOptimizer(beta1=0.5, min_dim_size_to_factor=2),
    "scaled": lambda: meshipu.LossScaleOptimizer(OPTIMIZERS["adam"](), growth_interval=2),
    "sgd": lambda: mtf.optimize.SgdOptimizer(0.5),
}


def clipped(model, optimizer):
    """Updates by gradients whose global norm is at most 0.1."""
    variables = list(model.graph.trainable_variables)
    grads = mtf.gradients([model.loss], [v.value for v in variables])
    norm = mtf.sqrt(mtf.add_n([mtf.reduce_sum(mtf.square(g)) for g in grads]))
    return optimizer.apply_grads([g * (0.1 / mtf.maximum(norm, 0.1)) for g in grads], variables)


def train(name, *layout, **options):
    """Each step's loss, and every variable's last value."""
    with Tied() as model:
        if name == "clipped":
            updates = clipped(model, OPTIMIZERS["momentum"]())
        else:
            updates = model.minimize(model.loss, OPTIMIZERS[name]())
        lowering, config = lower(model.mesh, *layout, **options)
        step = lowering.train_step(updates, [model.loss])
        with started(config) as session:
            losses = [session.run(step, model.feeds)[1][0] for _ in range(STEPS)]
            return losses, session.run({v.op.name: v for v in tf.global_variables()})


@functools.cache
def on_one_device(name):
    return train(name)


def assert_same(got, expected):
    np.testing.assert_allclose(got[0], expected[0], rtol=1e-5)
    for name, value in expected[1].items():
        np.testing.assert_allclose(got[1][name], value, rtol=1e-4, atol=2e-6, err_msg=name)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "level"),
    [
        ("adafactor", "optimizer"),
        ("adafactor", "weights"),
        ("scaled", "weights"),
        ("clipped", "optimizer"),
        *(full(name, level) for name in ("adam", "momentum") for level in ("optimizer", "weights")),
        full("scaled", "optimizer"),
        full("clipped", "weights"),
    ],
)
def test_every_optimizer_gives_the_same_weights_and_slots(name, level):
    """Four replicas divide neither the batch nor any dimension of a weight."""
    assert_same(train(name, "r:4", "batch:r", shard_state=level), on_one_device(name))


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "options"),
    [
        ("r:3", "batch:r", {"transport": "ring", "recompute": True}),
        ("r:2,m:2", "batch:r,hidden:m,vocab:m", {"micro_batches": 3}),
        ("stage:2,r:2", "batch:r", {"micro_batches": 2, "recompute": True}),
        ("a:2,b:2", "batch:b+a", {}),
        full("r:2,m:3", "batch:r,width:m", {"folded": True}),
        full("stage:3,r:2", "batch:r", {}),
        full("r:2,stage:2", "batch:r", {"micro_batches": 4, "schedule": "grouped"}),
    ],
)
def test_sharded_weights_follow_plain_tensorflow(mesh_shape, layout, options):
    got = train("sgd", mesh_shape, layout, shard_state="weights", **options)
    assert_same(got, plain_sgd(plain_loss, WEIGHTS, 0.5, STEPS))


@pytest.mark.parametrize("level", ["optimizer", full("weights")])
def test_slots_are_sharded_beside_stages_and_other_axes(level):
    layout = "stage:2,r:2,m:2", "batch:r,hidden:m"
    got = train("adafactor", *layout, shard_state=level, micro_batches=2)
    assert_same(got, on_one_device("adafactor"))


def held(session):
    """The bytes that each device holds of each variable, read from the devices themselves."""
    copies = [
        (variable.op.name, device, tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype))
        for variable in tf.global_variables()[1:]
        for copies in variable.storage.copies.values()
        for device, handle in copies.items()
    ]
    sizes = collections.defaultdict(dict)
    for (name, device, _), value in zip(copies, session.run([read for *_, read in copies])):
        sizes[name][device] = value.nbytes
    return sizes


@pytest.mark.parametrize(("level", "weight_parts"), [("optimizer", 1), ("weights", 3)])
def test_each_device_holds_its_share(level, weight_parts):
    with Tied() as model:
        model.minimize(model.loss, OPTIMIZERS["adam"]())
        _, config = lower(model.mesh, "r:3,m:3", "batch:r,hidden:m", shard_state=level)
        with started(config) as session:
            sizes = held(session)
    assert len(sizes) == 3 * len(WEIGHTS)
    for name, on_devices in sizes.items():
        weight, _, slot = name.partition("/")
        parts = (3 if slot else weight_parts) * (1 if weight == "embedding" else 3)
        assert list(on_devices.values()) == [WEIGHTS[weight].nbytes // parts] * 9, name


def sent(collectives):
    totals = collections.Counter()
    for collective in collectives:
        totals[collective.kind] += collective.bytes * collective.times
    return totals


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_gradients_are_scattered_once_and_updates_gathered_once(micro_batches):
    with Tied() as model:
        updates = model.minimize(model.loss, OPTIMIZERS["adam"]())
        options = {"shard_state": "optimizer", "micro_batches": micro_batches}
        listed = lower(model.mesh, "r:3", "batch:r", **options)[0].collectives(*updates)
    size = sum(x.nbytes for x in WEIGHTS.values())
    # The one number that is all-reduced is the count of labels.
    assert sent(listed) == {"reduce_scatter": size, "all_gather": size // 3, "all_reduce": 4}
    assert len(listed) <= 4


def test_weights_are_gathered_for_each_pass_as_listed():
    with Tied() as model:
        updates = model.minimize(model.loss, OPTIMIZERS["adam"]())
        options = {"shard_state": "weights", "transport": "ring"}
        lowering, config = lower(model.mesh, "r:3", "batch:r", **options)
        listed, (step, _) = lowering.collectives(*updates), lowering.train_step(updates)
        with started(config) as session:
            ran = executed(session, step, model.feeds)
    size, tied = sum(x.nbytes for x in WEIGHTS.values()), WEIGHTS["embedding"].nbytes
    # The embedding serves both ends going forward. Its lookup's gradient has no use for it.
    gathered = (2 * size + tied) // 3
    assert sent(listed) == {"reduce_scatter": size, "all_gather": gathered, "all_reduce": 4}
    dealt = collections.Counter(device for device, name in ran if "reduce_scatter/deal" in name)
    assert dealt == dict.fromkeys(range(3), sum(x.kind == "reduce_scatter" for x in listed))


def test_logits_need_no_labels_and_gradients_come_whole():
    with Tied() as model:
        (gradient,) = mtf.gradients([model.loss], [model.graph.trainable_variables[1].value])
        model.minimize(model.loss, OPTIMIZERS["adam"]())
        options = {"shard_state": "weights", "recompute": True}
        lowering, config = lower(model.mesh, "r:2", "batch:r", **options)
        logits, gradient = lowering.export_to_tf_tensor([model.logits, gradient])
        with started(config) as session:
            logits = session.run(logits, {model.tokens: model.feeds[model.tokens]})
            gradient = session.run(gradient, model.feeds)
    np.testing.assert_allclose(logits, plain_logits(WEIGHTS), atol=1e-5)
    _, after = plain_sgd(plain_loss, WEIGHTS, 1.0, 1)
    np.testing.assert_allclose(gradient, WEIGHTS["in_0"] - after["in_0"], atol=1e-5)


def regression(model, dtype=tf.float32, batch="batch"):
    x = model.tensor(normal(4, 2, 6), f"{batch} outer_batch in", dtype)
    dtypes = mtf.VariableDType(tf.float32, tf.float32, dtype)
    w = model.variable("w", normal(6, 10), "in out", dtype=dtypes)
    return mtf.reduce_mean(mtf.square(mtf.to_float(mtf.matmul(x, w, reduced_dims=[dim(x, "in")]))))


def test_the_axes_of_two_batches_share_one_dimension():
    results = []
    for layout in [(), ("a:2,b:2", "outer_batch:a,batch:b")]:
        with Model() as model:
            updates = model.minimize(regression(model), OPTIMIZERS["adam"]())
            results.append(model.train(updates, 2, (), *layout, shard_state="weights")[1])
            shape = tf.trainable_variables()[0].storage.shape
    assert shape == [6, 3]
    np.testing.assert_allclose(results[1]["w"], results[0]["w"], atol=1e-6)


@pytest.mark.parametrize("level", ["optimizer", "weights"])
def test_state_is_sharded_over_the_named_axis_and_copied_over_the_other(level):
    results = []
    for layout, sharding in [((), None), (("a:2,b:3", "batch:a+b"), f"{level}:b")]:
        with Model() as model:
            updates = model.minimize(regression(model), OPTIMIZERS["adam"]())
            results.append(model.train(updates, 2, (), *layout, shard_state=sharding)[1])
            shapes = {v.op.name: v.storage.shape for v in tf.global_variables()[:-1]}
            lowering, _ = lower(model.mesh, *layout, shard_state=sharding)
            traffic = [(c.kind, c.axes, c.bytes) for c in lowering.collectives(*updates)]
    assert shapes["w/adam_m"] == [2, 10]
    assert shapes["w"] == ([2, 10] if level == "weights" else [6, 10])
    assert sorted(traffic) == [
        ("all_gather", ("b",), 80),
        ("all_reduce", ("a",), 80),
        ("reduce_scatter", ("b",), 240),
    ]
    np.testing.assert_allclose(results[1]["w"], results[0]["w"], atol=1e-6)


def test_a_weight_is_narrowed_before_it_travels():
    with Model() as model:
        loss = regression(model, tf.bfloat16)
        lowering, _ = lower(model.mesh, "r:2", "batch:r", shard_state="weights")
        assert sent(lowering.collectives(loss))["all_gather"] == 6 * 10 // 2 * 2


def test_an_overflow_in_one_shard_skips_the_step_on_all():
    with Model() as model:
        x = model.tensor([[1.0, 1, 1, 3e38], [1, 1, 1, 1]], "batch in")
        w = model.variable("w", np.full(4, 1e-38), "in")
        updates = model.minimize(mtf.reduce_sum(x * w), OPTIMIZERS["scaled"]())
        _, values = model.train(updates, 1, (), "r:2", "batch:r", shard_state="weights")
    assert not values["w/adam_m"].any() and values["loss_scale/scale"] == 2.0**14


def test_a_mistaken_or_idle_option_is_pointed_out():
    with Model() as model:
        regression(model)
        impls = {model.mesh: meshipu.MeshImpl("m:2", "out:m")}
        for mistake in (True, "weight"):
            with pytest.raises(meshipu.UserError, match=r"shard_state is .*'optimizer'"):
                meshipu.Lowering(model.graph, impls, shard_state=mistake)
        for mistake in ("weights:", "weights:m+", "weights:m+m"):
            with pytest.raises(meshipu.UserError, match="name each axis to shard over once"):
                meshipu.Lowering(model.graph, impls, shard_state=mistake)
        with pytest.raises(meshipu.LayoutError, match="no rule splits 'batch' over an axis 'm'"):
            meshipu.Lowering(model.graph, impls, shard_state="weights:m")
        with pytest.warns(meshipu.LayoutWarning, match="no replicas"):
            meshipu.Lowering(model.graph, impls, shard_state="optimizer")


def test_a_sharded_optimizer_scatters_gradients_and_gathers_updates():
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        batch, width, hidden = map(mtf.Dimension, ("batch", "width", "hidden"), (8, 10, 12))
        x = mtf.import_tf_tensor(mesh, np.ones((8, 10), np.float32), [batch, width])
        w = mtf.get_variable(mesh, "w", [width, hidden])
        loss = mtf.reduce_mean(mtf.square(mtf.matmul(x, w)))
        optimizer = mtf.optimize.AdamWeightDecayOptimizer(0.01)
        updates = optimizer.apply_grads(mtf.gradients([loss], [w]), mesh.graph.trainable_variables)

        config = meshipu.session_config("replica:4")
        impl = meshipu.MeshImpl("replica:4", "batch:replica", session_config=config)
        lowering = meshipu.Lowering(mesh.graph, {mesh: impl}, shard_state="optimizer")
        sent = [(c.kind, c.bytes) for c in lowering.collectives(*updates)]
        assert sent == [("reduce_scatter", 480), ("all_gather", 120)]
