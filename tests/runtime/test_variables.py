import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from tests.engine.network import session, traced

VALUE = np.random.default_rng(2).normal(size=(24, 10)).astype(np.float32)
CONFIG = meshipu.session_config("m:6")


def declare(initializer=None, dtype=tf.float32):
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    initializer = initializer or tf.random_normal_initializer()
    with tf.variable_scope("layer"):
        return mtf.get_variable(
            mesh, "w", [("rows", 24), ("columns", 10)], dtype, initializer=initializer
        )


def lower(w, shape, layout, seed=3):
    impl = meshipu.MeshImpl(shape, layout, session_config=CONFIG)
    return meshipu.Lowering(w.graph, {w.mesh: impl}, seed=seed)


def save(folder, shape, layout, dtype=tf.float32):
    with tf.Graph().as_default():
        lower(declare(dtype=dtype), shape, layout)
        saver = tf.train.Saver(sharded=True)
        with session(CONFIG) as opened:
            tf.global_variables()[0].load(VALUE, opened)
            return saver.save(opened, str(folder / "model"))


@pytest.mark.parametrize(
    ("shape", "layout", "devices", "ways"),
    [("m:3", "rows:m", 3, 3), ("m:3,n:2", "rows:m,columns:n", 6, 6), ("m:2,n:2", "rows:m", 4, 2)],
)
@pytest.mark.filterwarnings("ignore::meshipu.LayoutWarning")
def test_a_split_variable_holds_its_share_on_each_device_and_nothing_else(
    shape, layout, devices, ways
):
    with tf.Graph().as_default() as graph:
        lower(declare(), shape, layout)
        held = collections.Counter()
        with tf.Session(config=CONFIG) as opened:
            ran = traced(opened, tf.global_variables_initializer())
            for op in [op for op in graph.get_operations() if op.type == "VarHandleOp"]:
                if opened.run(tf.raw_ops.VarIsInitializedOp(resource=op.outputs[0])):
                    value = tf.raw_ops.ReadVariableOp(resource=op.outputs[0], dtype=tf.float32)
                    (device,) = {
                        d for d, kind, _ in traced(opened, value) if kind == "ReadVariableOp"
                    }
                    held[device] += opened.run(value).nbytes
    assert held == {f"CPU:{i}": VALUE.nbytes // ways for i in range(devices)}
    shapes = [output.tensor_description.shape for _, _, node in ran for output in node.output]
    assert max(np.prod([d.size for d in shape.dim]) for shape in shapes) == VALUE.size // ways


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
def test_a_stock_saver_moves_a_variable_between_layouts(tmp_path, dtype):
    path = save(tmp_path, "m:2,n:3", "rows:m,columns:n", dtype)
    expected = VALUE.astype(dtype.as_numpy_dtype)
    assert tf.train.list_variables(path) == [("layer/w", [24, 10])]
    np.testing.assert_array_equal(tf.train.load_variable(path, "layer/w"), expected)
    with tf.Graph().as_default():
        w = declare(dtype=dtype)
        lowering = lower(w, "m:6", "columns:m")
        with tf.Session(config=CONFIG) as opened:
            assert list(opened.run(tf.report_uninitialized_variables())) == [b"layer/w"]
            tf.train.Saver({"layer/w": w.operation.get_master()}).restore(opened, path)
            np.testing.assert_array_equal(opened.run(lowering.export_to_tf_tensor(w)), expected)


@pytest.mark.parametrize("before_lowering", [True, False])
def test_init_from_checkpoint_works_before_and_after_lowering(tmp_path, before_lowering):
    path = save(tmp_path, "", "")
    with tf.Graph().as_default():
        w = declare()
        steps = [
            lambda: lower(w, "m:5", "rows:m"),
            lambda: tf.train.init_from_checkpoint(path, {"/": "/"}),
        ]
        for step in steps[:: -1 if before_lowering else 1]:
            step()
        with session(CONFIG) as opened:
            np.testing.assert_array_equal(opened.run(tf.global_variables()[0]), VALUE)


def test_slices_have_their_own_type_and_checkpoints_the_masters(tmp_path):
    dtype = mtf.VariableDType(tf.bfloat16, tf.float32, tf.float16)
    with tf.Graph().as_default():
        w = declare(tf.ones_initializer(), dtype)
        nudge = mtf.assign_add(w, mtf.constant(w.mesh, 2.0**-10))
        lowering = lower(w, "m:2", "rows:m")
        with session(CONFIG) as opened:
            opened.run(lowering.lowered_operation(nudge))
            value = opened.run(lowering.export_to_tf_tensor(w))
            path = tf.train.Saver().save(opened, str(tmp_path / "model"))
    assert (value.dtype, value[0, 0]) == (np.float16, 1 + 2.0**-10)
    assert tf.train.load_variable(path, "layer/w").dtype == tf.bfloat16.as_numpy_dtype


@pytest.mark.parametrize("initializer", [None, lambda shape, dtype: tf.random.gamma(shape, 2.0)])
def test_the_seed_alone_fixes_initial_values(initializer):
    def initial(shape, layout, seed):
        with tf.Graph().as_default():
            lower(declare(initializer), shape, layout, seed)
            with session(CONFIG) as opened:
                return opened.run(tf.global_variables()[0])

    np.testing.assert_allclose(initial("m:5", "rows:m", 1), initial("", "", 1), rtol=1e-6)
    assert not np.isclose(initial("", "", 2), initial("", "", 1)).any()


def test_the_variable_reads_and_writes_whole_values():
    with tf.Graph().as_default():
        lower(declare(), "m:3", "columns:m")
        (w,) = tf.trainable_variables()
        with session(CONFIG) as opened:
            opened.run(tf.assign(w, VALUE))
            np.testing.assert_array_equal(opened.run(w.assign_add(VALUE)), 2 * VALUE)
            np.testing.assert_array_equal(
                opened.run(1 - tf.square(w) + w[0]), 1 - 4 * VALUE**2 + 2 * VALUE[0]
            )
            with pytest.raises(meshipu.UserError, match=r"Cannot load shape \(10, 24\)"):
                w.load(VALUE.T, opened)


def test_reads_that_were_built_before_the_lowering_see_the_slices():
    with tf.Graph().as_default():
        w = declare()
        (master,) = tf.global_variables()
        early, ready = tf.convert_to_tensor(master), master.is_initialized()
        copy = tf.get_variable("copy", initializer=master.initialized_value())
        lowering = lower(w, "m:5", "rows:m")
        with session(CONFIG) as opened:
            value, *others = opened.run(
                [lowering.export_to_tf_tensor(w), early, copy, master.initial_value]
            )
            assert opened.run(ready)
    np.testing.assert_array_equal(others, [value] * 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda master: tf.train.Saver(),
        lambda master: tf.global_variables_initializer(),
        lambda master: master.assign(VALUE, read_value=False),
    ],
)
def test_writes_that_were_built_before_the_lowering_are_refused(build):
    with tf.Graph().as_default():
        w = declare()
        build(w.operation.get_master())
        with pytest.raises(meshipu.UserError, match="Build it after the Lowering"):
            lower(w, "m:2", "rows:m")


def test_an_imported_meta_graph_restores_and_never_shows_a_slice_as_the_whole(tmp_path):
    with tf.Graph().as_default():
        w = declare(tf.constant_initializer(VALUE))
        name = lower(w, "m:5", "rows:m").export_to_tf_tensor(w).name
        with session(CONFIG) as opened:
            path = tf.train.Saver().save(opened, str(tmp_path / "model"))
    with tf.Graph().as_default(), tf.Session(config=CONFIG) as opened:
        tf.train.import_meta_graph(f"{path}.meta").restore(opened, path)
        np.testing.assert_array_equal(opened.run(name), VALUE)
        with pytest.raises(tf.errors.FailedPreconditionError):
            opened.run(tf.global_variables())


@pytest.mark.parametrize("before_lowering", [True, False])
def test_a_moving_average_starts_at_the_variables_value(before_lowering):
    with tf.Graph().as_default():
        w, average = declare(), tf.train.ExponentialMovingAverage(0.75)
        (master,) = tf.trainable_variables()
        update = average.apply() if before_lowering else None
        lower(w, "m:6", "columns:m")
        update = update or average.apply([master])
        assert average.average(master).op.name == "layer/w/ExponentialMovingAverage"
        assert average.variables_to_restore() == {"layer/w/ExponentialMovingAverage": master}
        with tf.Session(config=CONFIG) as run:
            run.run(tf.global_variables_initializer())
            first = run.run(master)
            master.load(VALUE, run)
            run.run(update)
            found = run.run(average.average(master))
    np.testing.assert_allclose(found, 0.75 * first + 0.25 * VALUE, atol=1e-6)
