"""Stock meshes, lowerings and call forms, on our engine."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.named.stock_names import GAINED_IS_TRAINING
from tests.test_manual import blocks

Placement = mtf.placement_mesh_impl.PlacementMeshImpl
RULES = "batch:rows,hidden:cols"
RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(6, 3)).astype("f"), RANDOM.normal(size=(3, 5)).astype("f")


class Descent:
    """Gradient descent on the sum of squares of `X @ w`."""

    def __init__(self, impl, lowering=mtf.Lowering):
        self.graph = mtf.Graph()
        mesh = mtf.Mesh(self.graph, "mesh")
        x = mtf.import_tf_tensor(mesh, tf.constant(X), "batch:6,inputs:3")
        shape = mtf.convert_to_shape("inputs:3,hidden:5")
        self.w = mtf.get_variable(mesh, "w", shape, initializer=tf.constant_initializer(W))
        loss = mtf.reduce_sum(mtf.square(mtf.matmul(x, self.w)))
        (gradient,) = mtf.gradients([loss], [self.w])
        (self.update,) = mtf.optimize.SgdOptimizer(0.01).apply_grad(gradient, self.w.operation)
        self.lowering = lowering(self.graph, {mesh: impl})

    def check(self, session):
        """Takes a step, compares it with NumPy's, and returns the devices that worked."""
        step = self.lowering.operations[self.update]
        session.run(tf.global_variables_initializer())
        session.run(self.lowering.copy_masters_to_slices())
        trace = tf.RunMetadata()
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        session.run(step, options=options, run_metadata=trace)
        trained = session.run(self.lowering.outfeed(self.w))
        np.testing.assert_allclose(trained, W - 0.02 * X.T @ X @ W, rtol=1e-5, atol=1e-6)
        names = [x.device for x in trace.step_stats.dev_stats if "device:CPU" in x.device]
        return sorted(int(name.rpartition(":")[2]) for name in names)


@pytest.mark.parametrize(
    "devices, config, working",
    [
        ([""] * 4, None, [0, 1, 2, 3]),
        ([""] * 4, tf.ConfigProto(intra_op_parallelism_threads=1), [0, 1, 2, 3]),
        ([""] * 4, tf.ConfigProto(device_count={"CPU": 2}), [0, 1, 2, 3]),
        (["cpu:0"] * 4, None, [0]),
        (["cpu:0", "cpu:5"] * 2, None, [0, 5]),
    ],
)
def test_a_stock_mesh_runs_on_the_devices_that_it_names_or_gets(graph, devices, config, working):
    with tf.Session(config=config) as session:
        assert Descent(Placement("rows:2,cols:2", RULES, devices)).check(session) == working


def test_an_eager_mesh_folds_onto_the_devices_present(active):
    descent = Descent(Placement("rows:2,cols:2", RULES, [""] * 4))
    trained = descent.w.operation.get_master().numpy()
    np.testing.assert_allclose(trained, W - 0.02 * X.T @ X @ W, rtol=1e-5, atol=1e-6)


def test_an_absent_gpu_is_refused(graph):
    with pytest.raises(meshipu.LayoutError, match="needs GPU:63"):
        Placement("rows:2", "", ["gpu:63"] * 2)


def test_rules_for_absent_axes_are_skipped_as_in_stock(graph):
    with pytest.warns(meshipu.LayoutWarning, match="split nothing: 'hidden:cols'"):
        impl = Placement("rows:2", RULES, [""] * 2)
    with tf.Session() as session:
        assert Descent(impl).check(session) == [0, 1]


@pytest.mark.parametrize("text, rules", [("rows:2;cols:3", RULES), ("2;3", "batch:0;hidden:1")])
def test_old_mesh_shapes_and_layouts(graph, text, rules):
    shape = mtf.parse_mesh_shape(text)
    impl = Placement(shape, mtf.parse_layout(rules), [""] * mtf.list_product(shape))
    with tf.Session() as session:
        assert Descent(impl).check(session) == list(range(6))


def test_a_program_can_name_its_loss_and_look_it_up(graph):
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    logits, labels = mtf.zeros(mesh, "batch:2,classes:3"), mtf.zeros(mesh, "batch:2", tf.int32)
    loss = mtf.layers.softmax_cross_entropy_with_logits(logits, labels, logits.shape[1])
    lowering = mtf.Lowering(mesh.graph, {mesh: Placement("all:2", "batch:all", [""] * 2)})
    for name in ("cross_entropy", "loss"):
        assert tf.identity(lowering.outfeed(loss), name).op.name == name


def test_the_lowering_has_stocks_attributes(graph):
    descent = Descent(Placement("rows:2,cols:2", RULES, [""] * 4))
    lowering, variable = descent.lowering, descent.w.operation
    assert list(lowering.operations) == [descent.update]
    assert list(lowering.variables) == [variable]
    assert ("output/Variable", 4 * 3 * 3) in lowering.counters
    assert ("output_unique/Variable", 3 * 5) in lowering.counters
    slices = lowering.variables[variable].laid_out_tensor.tensor_list
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(lowering.variables[variable].copy_master_to_slices)
        first, second, *_ = session.run(slices)
    np.testing.assert_array_equal(np.hstack([first, second[:, :2]]), W)


@pytest.mark.parametrize("own", ["mesh", "lowering"])
def test_a_programs_own_subclass_keeps_stocks_engine_and_says_so(graph, own, caplog):
    class OwnMesh(Placement):
        pass

    class OwnLowering(mtf.Lowering):
        pass

    impl = (OwnMesh if own == "mesh" else Placement)("rows:2", "batch:rows", [""] * 2)
    descent = Descent(impl, OwnLowering if own == "lowering" else mtf.Lowering)
    assert not isinstance(descent.lowering, meshipu.Lowering)
    assert type(mtf.MtfRestoreHook(descent.lowering)) is mtf.MtfRestoreHook
    assert f"Own{own.title()} is the program's own class" in caplog.text
    with tf.Session() as session:
        descent.check(session)


def old_calls(mesh):
    """For each function: the arguments before `is_training`, and one that used to follow them."""

    def tensor(shape):
        shape = mtf.convert_to_shape(shape)
        return mtf.import_tf_tensor(mesh, RANDOM.normal(size=shape.to_integer_list), shape)

    x = mtf.cast(tensor("batch:2,length:4,io:3"), tf.float32)
    strips = mtf.cast(tensor("batch:2,blocks:2,w:4,io:3"), tf.float32)
    image = mtf.cast(tensor("batch:2,h_blocks:2,w_blocks:2,h:2,w:4,io:3"), tf.float32)
    kv, heads, memory = mtf.Dimension("kv", 2), mtf.Dimension("heads", 2), mtf.Dimension("m", 4)
    keys = mtf.rename_dimension(x, "length", "m")
    return {
        "dense_relu_dense": ((x, mtf.Dimension("hidden", 5)), 0.5),
        "dot_product_attention": ((x, keys, keys, None), 0.5),
        "local_2d_self_attention_spatial_blocks": ((image, kv, heads), None),
        "local_self_attention_spatial_blocks": ((strips, kv, heads), memory),
        "masked_local_attention_1d": ((x, kv, heads), 2),
        "multihead_attention": ((x, None, None, kv, heads), 0.5),
        "multihead_self_attention_memory_compressed": ((x, False, 2, kv, heads), 0.5),
    }


@pytest.mark.parametrize("name", GAINED_IS_TRAINING)
def test_a_call_for_0_1_18_builds_what_the_current_form_does(graph, name):
    def built(function, *is_training):
        model = mtf.Graph()
        before, after = old_calls(mtf.Mesh(model, "mesh"))[name]
        with tf.Graph().as_default():
            function(*before, *is_training, after)
        return [(type(op), [x.shape for x in op.outputs]) for op in model.operations]

    function = getattr(mtf.layers, name)
    assert built(function) == built(function.__wrapped__, True) == built(function, True)
    assert built(function, False) == built(function.__wrapped__, False)


def test_the_manuals_example_runs():
    (example,) = blocks("docs/migration.md", "python")
    exec(compile(example, "docs/migration.md", "exec"), {})
