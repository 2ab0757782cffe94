"""The interface that stock programs use, and the errors that they can meet."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

import meshipu
from meshipu import mtf
from meshipu.compat.internals.kernels import has_onednn
from meshipu.passes import fusible
from tests.engine.network import BATCH, HIDDEN, session

X = np.random.default_rng(1).normal(size=(12, 18)).astype(np.float32)
CONFIG = meshipu.session_config("m:2,n:3")


@pytest.fixture
def mesh():
    with tf.Graph().as_default():
        yield mtf.Mesh(mtf.Graph(), "mesh")


def imported(mesh):
    return mtf.import_tf_tensor(mesh, X, [BATCH, HIDDEN])


def variable(mesh, name="w", value=X):
    return mtf.get_variable(mesh, name, [BATCH, HIDDEN], initializer=tf.constant_initializer(value))


def lower(mesh, layout="batch:m,hidden:n", shape="m:2,n:3", **options):
    impl = meshipu.MeshImpl(shape, layout, session_config=CONFIG)
    return meshipu.Lowering(mesh.graph, {mesh: impl}, **options)


def evaluate(lowering, x):
    with session(CONFIG) as opened:
        return opened.run(lowering.export_to_tf_tensor(x))


def test_all_layout_problems_come_in_one_error(mesh):
    mtf.relu(imported(mesh))
    with pytest.raises(meshipu.LayoutError) as caught:
        lower(mesh, "batch:m,hidden:m,hiden:n,other:nn", strict=True)
    unknown_axis, unknown_dimension, clash = caught.value.problems
    assert "unknown mesh axis 'nn'. Did you mean 'n'?" in unknown_axis
    assert "'hiden:n' names a dimension" in unknown_dimension
    assert "Did you mean 'hidden'?" in unknown_dimension
    assert "'import' (and 1 more)" in clash
    assert "'batch:m' and 'hidden:m'" in clash


def test_an_absent_dimension_and_an_idle_axis_only_warn(mesh):
    x = imported(mesh)
    with pytest.warns(meshipu.LayoutWarning) as caught:
        lowering = lower(mesh, "batch:m,vocab:n")
    assert ["vocab:n" in str(w.message) for w in caught] == [True, False]
    assert "axis 'n' splits no dimension" in str(caught[1].message)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(evaluate(lowering, x), X)


def test_either_lowering_takes_either_mesh(mesh):
    x = mtf.reduce_sum(imported(mesh), reduced_dim=BATCH)
    stock = mtf.placement_mesh_impl.PlacementMeshImpl("m:2", "batch:m", [""] * 2)
    ours = meshipu.MeshImpl(mtf.convert_to_shape("m:2"), mtf.convert_to_layout_rules("batch:m"))
    for lowering in (
        meshipu.Lowering(mesh.graph, {mesh: stock}),
        mtf.Lowering(mesh.graph, {mesh: ours}),
    ):
        assert [collective.kind for collective in lowering.collectives(x)] == ["all_reduce"]
        np.testing.assert_allclose(evaluate(lowering, x), X.sum(0), atol=1e-5)


def test_stock_lowering_still_trains(mesh):
    w = variable(mesh)
    update = mtf.assign_sub(w, w * 0.25)
    stock = mtf.placement_mesh_impl.PlacementMeshImpl("m:2", "batch:m", [""] * 2)
    lowering = mtf.Lowering(mesh.graph, {mesh: stock})
    assert type(lowering) is mtf.Lowering
    with session(CONFIG) as opened:
        opened.run(lowering.copy_masters_to_slices())
        opened.run(lowering.lowered_operation(update))
        opened.run(lowering.copy_slices_to_masters())
        np.testing.assert_allclose(opened.run(tf.global_variables()[0]), X * 0.75, rtol=1e-6)


def test_several_meshes_and_a_growing_graph(mesh):
    other = mtf.Mesh(mesh.graph, "other")
    w, v = variable(mesh), variable(other, "v", 2 * X)
    impls = {
        mesh: meshipu.MeshImpl("m:2", "batch:m", session_config=CONFIG),
        other: meshipu.MeshImpl("n:3", "hidden:n", session_config=CONFIG),
    }
    first = meshipu.Lowering(mesh.graph, impls)
    later = w + 1
    with pytest.raises(meshipu.UserError, match="made after the lowering"):
        first.export_to_tf_tensor(later)
    np.testing.assert_array_equal(evaluate(first, v), 2 * X)
    np.testing.assert_array_equal(evaluate(meshipu.Lowering(mesh.graph, impls), later), X + 1)
    with pytest.raises(meshipu.LayoutError, match="'w' is already laid out otherwise"):
        meshipu.Lowering(mesh.graph, {mesh: impls[other], other: impls[other]})


def test_eager_lowering_runs_at_once():
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    w = variable(mesh)
    total = mtf.reduce_sum(w * imported(mesh), reduced_dim=BATCH)
    mtf.assign_add(w, w)
    lowering = meshipu.Lowering(mesh.graph, {mesh: meshipu.MeshImpl("m:5", "batch:m")})
    np.testing.assert_allclose(lowering.export_to_tf_tensor(total), (X * X).sum(0), rtol=1e-5)
    np.testing.assert_array_equal(w.operation.get_master().numpy(), 2 * X)


@pytest.mark.parametrize("transport", ["auto", "ring"])
def test_a_loop_may_hold_a_collective(mesh, transport):
    def body(i, x):
        return i + 1, x - mtf.reduce_mean(mtf.square(x), reduced_dim=BATCH) * 0.1

    start = [mtf.constant(mesh, 0, dtype=tf.int32), imported(mesh)]
    _, result = mtf.while_loop(lambda i, x: mtf.less(i, 5), body, start)
    impl = meshipu.MeshImpl("m:3", "batch:m", session_config=CONFIG, transport=transport)
    expected = X
    for _ in range(5):
        expected = expected - (expected**2).mean(0) * 0.1
    actual = evaluate(meshipu.Lowering(mesh.graph, {mesh: impl}), result)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_assignments_in_one_step_read_the_old_values_and_all_apply(mesh):
    w, v = variable(mesh), variable(mesh, "v", 2 * X)
    doubling = mtf.assign(v, w, lambda variable, own, value: tf.assign(own, own + 2 * value))
    updates = [mtf.assign(w, v), mtf.assign_add(w, w), doubling]
    train, _ = lower(mesh).train_step(updates)
    with session(CONFIG) as opened:
        opened.run(train)
        np.testing.assert_allclose(opened.run(tf.trainable_variables()), [3 * X, 4 * X], rtol=1e-6)


def test_a_loop_may_assign(mesh):
    w = variable(mesh)

    def body(i):
        return [mtf.depend(i + 1, [mtf.assign(w, mtf.read_variable(w.operation) * 2)])]

    (count,) = mtf.while_loop(
        lambda i: mtf.less(i, 3), body, [mtf.constant(mesh, 0, dtype=tf.int32)]
    )
    lowering = lower(mesh)
    with session(CONFIG) as opened:
        assert opened.run(lowering.export_to_tf_tensor(count)) == 3
        np.testing.assert_array_equal(opened.run(tf.global_variables()[0]), 8 * X)


def test_a_slice_function_may_use_outer_tensors_but_make_no_variable(mesh):
    scale = tf.placeholder(tf.float32, [])
    scaled = mtf.cwise(lambda x: x * scale, [imported(mesh)])
    stateful = mtf.cwise(lambda x: x * tf.get_variable("own", []), [scaled], name="sneaky")
    misshapen = mtf.cwise(lambda x: x[:1], [scaled], name="short")
    lowering = lower(mesh)
    with session(CONFIG) as opened:
        np.testing.assert_array_equal(
            opened.run(lowering.export_to_tf_tensor(scaled), {scale: 2}), 2 * X
        )
    with pytest.raises(meshipu.UserError, match="'sneaky' creates a TensorFlow variable"):
        lowering.export_to_tf_tensor(stateful)
    with pytest.raises(meshipu.UserError, match=r"'short' returned float32\(1, 6\)"):
        lowering.export_to_tf_tensor(misshapen)


def test_an_operation_may_lower_itself(mesh):
    class SumOfParts(mtf.Operation):
        def __init__(self, x):
            super().__init__([x], name="sum_of_parts")
            self._outputs = [mtf.Tensor(self, x.shape - BATCH, x.dtype)]

        def lower(self, lowering):
            impl = lowering.mesh_impl(self)
            parts = impl.slicewise(lambda x: tf.reduce_sum(x, 0), lowering.tensors[self.inputs[0]])
            lowering.set_tensor_lowering(self.outputs[0], impl.allreduce(parts, [0], "SUM"))

    (total,) = SumOfParts(imported(mesh)).outputs
    np.testing.assert_allclose(evaluate(lower(mesh), total), X.sum(0), atol=1e-5)


def test_a_session_that_lacks_a_named_device_is_refused(mesh):
    imported(mesh)
    impl = meshipu.MeshImpl("m:2", "batch:m", ["cpu:0", "cpu:1"])
    lowering = meshipu.Lowering(mesh.graph, {mesh: impl})
    with (
        tf.Session(config=tf.ConfigProto()) as opened,
        pytest.raises(meshipu.LayoutError, match="needs CPU:1"),
    ):
        lowering.check_devices(opened)


@pytest.mark.parametrize("trains", [False, True])
def test_only_training_graphs_name_onednn_kernels(mesh, trains):
    rng = np.random.default_rng(3)
    a, b = rng.normal(size=(12, 4, 5)).astype("f"), rng.normal(size=(12, 4, 3)).astype("f")
    x = mtf.import_tf_tensor(mesh, a, [BATCH, ("k", 4), ("i", 5)])
    y = mtf.import_tf_tensor(mesh, b, [BATCH, ("k", 4), ("j", 3)])
    product = mtf.einsum([x, y], [BATCH, ("i", 5), ("j", 3)])
    if trains:
        mtf.assign(variable(mesh), imported(mesh))
    actual = evaluate(lower(mesh, "batch:m", "m:2"), product)
    np.testing.assert_allclose(actual, np.einsum("bki,bkj->bij", a, b), atol=1e-5)
    assert ("_Mkl" in str(tf.get_default_graph().as_graph_def())) == (trains and has_onednn())


def test_an_assignment_that_is_depended_on_twice_applies_once(mesh, monkeypatch):
    monkeypatch.setattr(fusible, "LARGE", 1)
    w, fed = variable(mesh), tf.placeholder(tf.float32, [])
    step = imported(mesh) * 2 + 1
    add = mtf.assign_add(w, step)
    first, second = (mtf.depend(step, [add]) for _ in range(2))
    after = mtf.read_variable(w.operation)
    mtf.assign(variable(mesh, "v"), step * fed + first)
    lowering = lower(mesh)
    with session(CONFIG) as opened:
        seen = opened.run([lowering.export_to_tf_tensor(x) for x in (after, first, second)])[0]
        np.testing.assert_allclose(
            [seen, opened.run(tf.global_variables()[0])], [3 * X + 1] * 2, atol=1e-5
        )


def test_an_assignment_that_only_a_loop_depends_on_applies_once(mesh):
    w = variable(mesh)
    add = mtf.assign_add(w, imported(mesh))
    start = mtf.constant(mesh, 0, dtype=tf.int32)
    (count,) = mtf.while_loop(
        lambda i: mtf.less(i, 3), lambda i: [mtf.depend(i + 1, [add])], [start]
    )
    lowering = lower(mesh)
    fetches = [lowering.export_to_tf_tensor(count), lowering.lowered_operation(add)]
    # A second write would race with the loop's own, so the variable's value might not show it.
    graph = tf.get_default_graph().as_graph_def()
    adders = {
        function.signature.name
        for function in graph.library.function
        if any(node.op == "AssignAddVariableOp" for node in function.node_def)
    }
    calls = [x for x in graph.node if "f" in x.attr and x.attr["f"].func.name in adders]
    assert len(calls) == len({x.device for x in calls}) == 6
    with session(CONFIG) as opened:
        opened.run(fetches)
        np.testing.assert_allclose(opened.run(tf.global_variables()[0]), 4 * X, atol=1e-5)


def test_the_gradient_of_a_function_that_draws_is_refused(mesh):
    x = imported(mesh)
    (dx,) = mtf.gradients([mtf.cwise(lambda x: tf.nn.dropout(x, rate=0.5), [x])], [x])
    with pytest.raises(meshipu.UserError, match="RandomUniform would draw other numbers"):
        lower(mesh).export_to_tf_tensor(dx)


def test_random_training_needs_the_global_step_first(mesh):
    update = mtf.assign(variable(mesh), mtf.random_uniform(mesh, [BATCH, HIDDEN]))
    with pytest.raises(meshipu.UserError, match="get_or_create_global_step"):
        lower(mesh).train_step([update])


def test_eager_lowerings_follow_tensorflows_seed():
    def draw():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        x = mtf.random_uniform(mesh, [BATCH])
        return list(
            meshipu.Lowering(mesh.graph, {mesh: meshipu.MeshImpl("", "")}).export_to_tf_tensor(x)
        )

    sequences = []
    for seed in (1, 1, None):
        tf2.random.set_seed(seed)
        sequences.append([draw(), draw()])
    assert sequences[0] == sequences[1]
    assert sequences[0][0] != sequences[0][1]


def test_lambdas_that_differ_only_in_their_defaults_stay_apart(mesh):
    x = imported(mesh)
    scaled = [mtf.cwise(lambda t, *, k=k: t * k, [x]) for k in (2.0, 3.0)]
    np.testing.assert_array_equal(evaluate(lower(mesh), scaled[1]), 3 * X)


def test_an_uninitialized_variable_is_named(mesh):
    total = mtf.reduce_sum(variable(mesh, "forgotten"))
    tensor = lower(mesh).export_to_tf_tensor(total)
    with tf.Session(config=CONFIG) as opened:
        for _ in range(10):
            with pytest.raises(tf.errors.FailedPreconditionError, match="forgotten"):
                opened.run(tensor)


def test_an_unrelated_assignment_leaves_the_training_draws_alone(mesh):
    tf.train.get_or_create_global_step()
    noise = mtf.random_uniform(mesh, [BATCH, HIDDEN])
    update, unrelated = (
        mtf.assign(variable(mesh), noise),
        mtf.assign(variable(mesh, "v"), imported(mesh)),
    )
    lowering = lower(mesh)
    drawn, ops = (
        lowering.export_to_tf_tensor(noise),
        map(lowering.lowered_operation, (unrelated, update)),
    )
    with session(CONFIG) as opened:
        before = opened.run(drawn)
        same = [(opened.run(op), (opened.run(drawn) == before).all())[1] for op in ops]
    assert same == [True, False]


@pytest.mark.parametrize("steps", [0, np.int64(0), 2.5])
def test_a_loop_takes_a_whole_number_of_steps(mesh, steps):
    update = mtf.assign(variable(mesh), imported(mesh))
    with pytest.raises(meshipu.UserError, match="whole number of steps"):
        lower(mesh).train_step(update, steps=steps)
