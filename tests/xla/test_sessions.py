"""What the xla back end does on its devices while a TensorFlow session drives it."""

import collections
import gc
import logging
import os
import re
from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import accelerators, mtf
from meshipu.backends import choice
from meshipu.backends.bridge import devices
from meshipu.backends.xla import functions, settings, sites
from meshipu.ir.layout import Mesh
from tests.named.running import Model, lower, normal, started

X, W, V = normal(8, 6), normal(6, 10), normal(10, 4)
GRID = "r:2,c:2", "batch:r,hidden:c"


@pytest.fixture(autouse=True)
def on_xla():
    with choice.choosing("xla"):
        yield


@pytest.fixture
def compiled(monkeypatch):
    """Each function that is compiled meanwhile."""
    found, compile_it = {}, functions.Function.compile
    monkeypatch.setattr(functions.Function, "compile", lambda x: compile_it(found.setdefault(x, x)))
    return found


def network(m, x=None):
    """Two layers under gradient descent, whose step `descend` takes in NumPy."""
    tf.train.get_or_create_global_step()
    x = m.tensor(X, "batch inputs") if x is None else x
    hidden = mtf.einsum([x, m.variable("w", W, "inputs hidden")], reduced_dims=x.shape.dims[1:])
    hidden = meshipu.stage_boundary(mtf.tanh(hidden))
    y = mtf.einsum([hidden, m.variable("v", V, "hidden out")], reduced_dims=hidden.shape.dims[1:])
    loss = mtf.reduce_sum(mtf.square(y))
    return loss, m.minimize(loss, mtf.optimize.SgdOptimizer(0.001))


def descend(w, v, x=X):
    hidden = np.tanh(x @ w)
    dy = 2 * hidden @ v
    return w - 0.001 * x.T @ (dy @ v.T * (1 - hidden**2)), v - 0.001 * hidden.T @ dy


def assert_weights(session, expected):
    for found, wanted in zip(session.run(tf.trainable_variables()), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def held():
    """The bytes of live arrays on each device."""
    gc.collect()
    counts = collections.Counter()
    for array in jax.live_arrays():
        counts.update(
            {x.id: array.on_device_size_in_bytes() // len(array.devices()) for x in array.devices()}
        )
    return counts


def collectives(function):
    return collections.Counter(
        re.findall(r" (all-\w+|reduce-scatter|collective-\w+)\(", function.executable.as_text())
    )


def test_each_device_holds_its_slices_until_the_session_closes():
    with Model() as m:
        network(m)
        before, (_, config) = held(), lower(m.mesh, "stage:2,c:3", "hidden:c")
        with started(config):
            during = held() - before
    # 10 hidden units are padded to 3 times 4.
    assert during == dict.fromkeys([0, 1, 2], 6 * 4 * 4) | dict.fromkeys([3, 4, 5], 4 * 4 * 4)
    assert not held() - before


def test_grouped_updates_and_the_loss_are_one_function_that_writes_in_place(compiled):
    with Model() as m:
        loss, updates = network(m)
        lowering, config = lower(m.mesh, *GRID)
        train = tf.group([lowering.lowered_operation(x) for x in updates])
        with started(config) as session:
            _, found = session.run([train, lowering.export_to_tf_tensor(loss)])
            assert_weights(session, descend(W, V))
    assert found == pytest.approx(np.square(np.tanh(X @ W) @ V).sum(), rel=1e-5)
    (function,) = compiled
    assert function.executable.memory_analysis().alias_size_in_bytes == (W.nbytes + V.nbytes) // 2
    text = function.executable.as_text()
    assert set(collectives(function)) == {"all-reduce"}
    # Half of the batch meets half of the hidden units.
    assert re.search(r"f32\[4,5\]\S* (dot|fusion)\(", text)
    assert "f32[8,10]" not in text


def test_sharded_weights_are_gathered_and_their_gradients_scattered(compiled):
    with Model() as m:
        _, weights = m.train(network(m)[1], 1, (), "r:2", "batch:r", shard_state="weights")
    np.testing.assert_allclose(weights["w"], descend(W, V)[0], rtol=1e-5, atol=1e-6)
    (function,) = compiled
    assert set(collectives(function)) == {"all-gather", "reduce-scatter"}


def test_each_stage_runs_on_its_own_devices(compiled):
    with Model() as m:
        _, weights = m.train(network(m)[1], 1, (), "stage:2,r:2", "batch:r", micro_batches=2)
    np.testing.assert_allclose(weights["v"], descend(W, V)[1], rtol=1e-5, atol=1e-6)
    shapes = collections.defaultdict(set)
    for function in compiled:
        own = tuple(x.id for x in function.executable.runtime_executable().local_devices())
        shapes[own] |= {x.shape for x in function.inputs}
    assert {x: own & {W.shape, V.shape} for x, own in shapes.items()} == {
        (0, 1): {W.shape},
        (2, 3): {V.shape},
    }


def test_a_run_needs_only_the_inputs_of_what_it_fetches():
    with Model() as m:
        first, second = (tf.placeholder(tf.float32, [3]) for _ in range(2))
        a, b = (mtf.import_tf_tensor(m.mesh, x, [("n", 3)]) for x in (first, second))
        doubled, total = a * 2, a + b
        lowering, config = lower(m.mesh, "x:2", "n:x")
        with started(config) as session:
            found = session.run(lowering.export_to_tf_tensor(doubled), {first: X[0, :3]})
            np.testing.assert_array_equal(found, 2 * X[0, :3])
            with pytest.raises(tf.errors.InvalidArgumentError, match=second.op.name):
                session.run(lowering.export_to_tf_tensor(total), {first: X[0, :3]})


def test_text_that_nothing_uses_is_no_obstacle():
    with Model() as m:
        mtf.import_tf_tensor(m.mesh, tf.constant(["a", "b"]), [("n", 2)])
        np.testing.assert_array_equal(m.run(m.tensor([1, 2], "n") + 1), [2, 3])


def test_a_print_takes_zero_at_its_word(capfd):
    with Model() as m:
        x = m.tensor([1, 2], "n")
        m.run(mtf.Print(x, [x], "never", first_n=0) + mtf.Print(x, [x], "bare", summarize=0))
    assert re.findall(r"(never|bare).*\n(.*)", capfd.readouterr().err) == [("bare", "[...]")]


def test_each_session_has_variables_of_its_own():
    with Model() as m:
        _, updates = network(m)
        lowering, config = lower(m.mesh, *GRID)
        train, _ = lowering.train_step(updates)
        with started(config) as one, started(config) as other, tf.Session() as empty:
            one.make_callable(train)()
            assert_weights(one, descend(W, V))
            assert_weights(other, (W, V))
            assert set(empty.run(tf.report_uninitialized_variables())) >= {b"w", b"v"}
            empty.run(tf.train.get_global_step().initializer)
            with pytest.raises(tf.errors.FailedPreconditionError, match="'w' is uninitialized"):
                empty.run(train)


def test_a_step_that_runs_out_of_memory_spoils_no_other():
    with Model() as m:
        x = m.variable("x", np.ones(2**16), "a")
        y, z = (mtf.rename_dimension(x, "a", name) for name in "bc")
        # No address space has room for 2**48 numbers.
        huge = mtf.reduce_sum(mtf.einsum([mtf.cumsum(x * y * z, x.shape[0]), x], y.shape))
        small = mtf.reduce_sum(x)
        lowering, config = lower(m.mesh)
        with started(config) as session:
            with pytest.raises(tf.errors.OpError, match="Out of memory"):
                session.run(lowering.export_to_tf_tensor(huge))
            assert session.run(lowering.export_to_tf_tensor(small)) == 2**16


def test_a_loop_of_steps_reads_back_only_its_last(monkeypatch):
    from meshipu.backends.xla.step import Step

    batches = normal(5, 8, 6)
    reads = mock.Mock(side_effect=Step.read)
    monkeypatch.setattr(Step, "read", lambda *arguments: reads(*arguments))
    with Model() as m:
        dataset = tf.data.Dataset.from_tensor_slices(batches)
        batch = tf.data.make_one_shot_iterator(dataset).get_next()
        loss, updates = network(
            m, mtf.import_tf_tensor(m.mesh, batch, [("batch", 8), ("inputs", 6)])
        )
        lowering, config = lower(m.mesh, *GRID)
        with started(config) as session:
            _, (found,) = session.run(lowering.train_step(updates, [loss], steps=5))
            weights = W, V
            for x in batches:
                last, weights = (
                    np.square(np.tanh(x @ weights[0]) @ weights[1]).sum(),
                    descend(*weights, x),
                )
            assert_weights(session, weights)
    assert (found, reads.call_count) == (pytest.approx(last, rel=1e-5), 1)


@pytest.mark.parametrize("computed", [False, True], ids=["on the host", "on the devices"])
@pytest.mark.parametrize("mesh", ["r:2", "stage:2,r:2"])
def test_a_stray_label_leaves_every_weight_as_it_was(computed, mesh):
    with Model() as m:
        tf.train.get_or_create_global_step()
        labels = tf.placeholder(tf.int32, [8])
        x = m.tensor(X, "batch inputs")
        y = meshipu.stage_boundary(mtf.einsum([x, m.variable("w", W, "inputs hidden")]))
        logits = mtf.einsum([y, m.variable("v", V, "hidden out")])
        targets = mtf.import_tf_tensor(m.mesh, labels, x.shape.dims[:1])
        targets = targets * 1 + 0 if computed else targets
        losses = mtf.layers.softmax_cross_entropy_with_logits(logits, targets, logits.shape[-1])
        updates = m.minimize(mtf.reduce_mean(losses), mtf.optimize.SgdOptimizer(0.1))
        lowering, config = lower(m.mesh, mesh, "batch:r", micro_batches=2)
        train, _ = lowering.train_step(updates)
        with started(config) as session:
            with pytest.raises(tf.errors.InvalidArgumentError, match="label 7, but dimension out"):
                session.run(train, {labels: [0, 1, 2, 3, 0, 1, 2, 7]})
            assert_weights(session, (W, V))
            assert session.run(tf.train.get_global_step()) == 0
            session.run(train, {labels: [0, 1, 2, 3, 0, 1, 2, 3]})
            assert not np.allclose(session.run(tf.trainable_variables()[0]), W)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: tf.py_func(np.sort, [x], x.dtype, stateful=False), "its function runs PyFunc"),
        (lambda x: tf.debugging.check_numerics(x, "NaN"), "its function runs CheckNumerics"),
        (lambda x: x + tf.random.uniform([]), "its function runs RandomUniform"),
        (lambda x: tf.strings.to_number(tf.as_string(x)), "its function runs"),
    ],
)
def test_a_function_that_xla_cannot_compile_is_refused_by_name(function, reason):
    with Model() as m:
        y = mtf.cwise(function, [m.tensor(X, "batch inputs")], name="mine")
        lowering, _ = lower(m.mesh)
        words = rf"operation 'mine' \(.*test_sessions.py, line \d+\): {reason}.*tensorflow back"
        with pytest.raises(meshipu.UserError, match=words):
            lowering.export_to_tf_tensor(y)


@pytest.mark.parametrize("mesh", ["r:2", "r:4,idle:3"], ids=["spread", "folded"])
def test_any_other_function_is_compiled(mesh):
    with Model() as m:
        x = m.tensor(X, "batch inputs")
        y = mtf.slicewise(tf.sort, [x], splittable_dims=x.shape.dims[:1])
        np.testing.assert_array_equal(m.run(y, mesh, "batch:r"), np.sort(X))


def test_a_quotient_that_is_rounded_off_is_exact():
    numbers = np.arange(1, 200, dtype=np.float32)
    with Model() as m:
        x, y = m.tensor(np.outer(numbers, [1, 2]), "n two"), m.tensor(numbers, "n")
        quotient = mtf.cwise(tf.divide, [x, mtf.broadcast(y, x.shape)])
        for found in m.run([mtf.to_int32(quotient), x // y]):
            np.testing.assert_array_equal(found, [[1, 2]] * len(numbers))


def test_the_products_of_a_users_function_are_exact_too(compiled):
    def products(x):
        mixed = tf.einsum("ab,cb->ac", x, x) @ x
        return tf.nn.conv1d(mixed[None], tf.eye(6)[None], 1, "SAME")[0]

    tf.config.experimental.enable_tensor_float_32_execution(True)
    with Model() as m:
        found = m.run(mtf.slicewise(products, [m.tensor(X, "batch inputs")]))
    np.testing.assert_allclose(found, X @ X.T @ X, rtol=1e-4)
    (function,) = compiled
    lines = re.findall("stablehlo.(?:dot|convolution).*", function.exported("tpu").mlir_module())
    assert [x.count("HIGHEST") for x in lines] == [2, 2, 2]


def test_products_are_exact_and_gpus_deterministic(compiled):
    with Model() as m:
        m.train(network(m)[1], 1)
    (function,) = compiled
    products = re.findall("stablehlo.dot_general.*", function.exported("cuda").mlir_module())
    assert len(products) == 5
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    options = settings.compiler_options("gpu")
    assert options["xla_gpu_deterministic_ops"]
    assert not options["xla_gpu_shard_autotuning"]
    jax.jit(abs).lower(1.0).compile(options)  # XLA refuses an option that it does not know.


@pytest.mark.parametrize(
    ("mesh", "count", "real"),
    [
        ("a:8", 4, "a:4"),
        ("a:3,b:2", 4, "a:3,b:1"),
        ("a:2,stage:2", 2, "a:1,stage:2"),
        ("a:7", 6, "a:1"),
    ],
)
def test_a_mesh_is_folded_onto_as_many_devices_as_divide_it(mesh, count, real):
    assert str(sites.fit(Mesh.parse(mesh), count)) == real


@pytest.mark.parametrize(
    ("attached", "usable", "options", "name"),
    [
        (None, None, {}, "tensorflow"),
        ("gpu", "gpu", {}, "xla"),
        ("tpu", "tpu", {"backend": "TensorFlow"}, "tensorflow"),
        ("gpu", "gpu", {"devices": ["cpu:0"]}, "tensorflow"),
        ("gpu", None, {}, "tensorflow"),
    ],
)
def test_the_default_follows_the_machine(monkeypatch, caplog, attached, usable, options, name):
    monkeypatch.setattr(choice, "_chosen", [None])
    monkeypatch.setattr(accelerators, "attached", lambda: attached)
    monkeypatch.setattr(accelerators, "usable", lambda: usable)
    accelerators.report_idle.cache_clear()
    with tf.Graph().as_default(), caplog.at_level(logging.INFO, "meshipu"):
        assert meshipu.MeshImpl("x:1", "", **options).backend.name == name
    assert f"Running on CPU:0, with the {name} back end." in caplog.text
    assert ("pip install 'meshipu[cuda]'" in caplog.text) == ((attached and not usable) or False)


def test_mistakes_about_the_back_end():
    with pytest.raises(meshipu.UserError, match=r"no back end 'xlaa'\. Did you mean 'xla'"):
        meshipu.MeshImpl("x:1", "", backend="xlaa")
    with pytest.raises(meshipu.LayoutError, match="this program is eager"):
        meshipu.MeshImpl("x:1", "")
    with Model() as m:
        meshes = {m.mesh: meshipu.MeshImpl("x:1", "", backend="tensorflow")}
        with pytest.raises(meshipu.LayoutError, match="for the tensorflow back end, not xla"):
            meshipu.Lowering(m.graph, meshes, backend="xla")
        with pytest.raises(meshipu.LayoutError, match="needs GPU:0"):
            meshipu.MeshImpl("x:1", "", ["gpu:0"])


@pytest.mark.parametrize(
    ("counts", "expected"),
    [({"CPU": 1}, "GPU:0 GPU:1"), ({"GPU": 1}, "GPU:0 GPU:0"), ({"GPU": 0}, "CPU:0 CPU:1")],
)
def test_a_mesh_takes_no_more_gpus_than_its_session_may(monkeypatch, counts, expected):
    def local(platform):
        return [
            f"{devices.devices.LOCAL_TASK}/device:{(platform or 'gpu').upper()}:{i}" for i in "01"
        ]

    monkeypatch.setattr(devices, "_local", local)
    with tf.Graph().as_default():
        impl = meshipu.MeshImpl("x:2", "", session_config=tf.ConfigProto(device_count=counts))
    assert [x.partition("device:")[2] for x in impl.devices] == expected.split()


def test_tensorflow_leaves_the_gpus_memory_to_jax(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    with tf.Graph().as_default():
        meshipu.MeshImpl("x:1", "")
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.parametrize(("given", "expected"), [(-1, 2**32), (1000, 1000)])
def test_the_cache_has_a_bound_which_the_user_may_set(monkeypatch, tmp_path, given, expected):
    values = {"jax_compilation_cache_dir": None, "jax_compilation_cache_max_size": given}
    config = mock.Mock(values=values, update=values.__setitem__)
    monkeypatch.setattr(settings, "jax", mock.Mock(config=config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings.keep_compiled_programs.__wrapped__()
    assert list(values.values()) == [str(tmp_path / "meshipu/xla"), expected]
