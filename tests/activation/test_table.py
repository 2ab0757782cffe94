"""Each reroute shows while it is in force, and neither before nor after."""

import contextlib
import importlib
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

import meshipu
from meshipu import mtf
from meshipu.activation import table
from meshipu.backends import choice
from meshipu.compat import tpu
from meshipu.named.stock_names import GAINED_IS_TRAINING
from tests.activation.commands import python

Placement = mtf.placement_mesh_impl.PlacementMeshImpl


class Seen(Exception):
    """Carries a value out of a model function."""


def lowered(impl):
    graph = mtf.Graph()
    return mtf.Lowering(graph, {mtf.Mesh(graph, "mesh"): impl})


def many_devices():
    with tf.Session(config=tf.ConfigProto(device_count={"CPU": 1})) as session:
        return len(session.list_devices()) > 8


def skips_the_graph_optimizer():
    def is_folded(config):
        trace, options = tf.RunMetadata(), tf.RunOptions(output_partition_graphs=True)
        with tf.Session(config=config) as session:
            session.run(twice_negated, {x: 1.0}, options, trace)
        return all(node.op != "Neg" for graph in trace.partition_graphs for node in graph.node)

    x = tf.placeholder(tf.float32, [])
    twice_negated = tf.exp(tf.negative(tf.negative(x)))
    assert is_folded(None)
    lowered(MADE_EARLY)
    assert is_folded(tf.ConfigProto(graph_options={"rewrite_options": {"min_graph_nodes": -1}}))
    return not is_folded(None)


def gives_kernels_one_thread():
    def threads(config):
        with tf.Session(config=config) as session:
            return session._config and session._config.intra_op_parallelism_threads

    with mock.patch("meshipu.runtime.devices.usable_cores", return_value=2):
        assert not threads(None)
        lowered(MADE_EARLY)
        assert threads(tf.ConfigProto(intra_op_parallelism_threads=3)) == 3
        return threads(None) == 1


def writes_scalars_without_tensorboard():
    with mock.patch.dict(sys.modules, {"tensorboard.summary.v2": None}):
        try:
            return tf2.summary.scalar("name", 1.0, step=0) is not None
        except Exception as error:
            assert "TensorBoard is not installed" in str(error)
            return False


def leaves_variables_unstacked():
    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh")
    for name in "ab":
        mtf.get_variable(mesh, name, [mtf.Dimension("x", 2)], initializer=tf.ones_initializer())
    graph.rewrite_stack_variables()
    return len(graph.all_variables) == 2


def params_of_a_model_fn():
    def model_fn(features, mode, params):
        with contextlib.suppress(ValueError):
            params["order"] = mtf.simd_mesh_impl.auto_logical_to_physical_tpu([3, 2], [1, 1, 2])
        raise Seen(params)

    config = tf.estimator.tpu.RunConfig(model_dir="model")
    estimator = tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False)
    with pytest.raises(Seen) as seen:
        estimator.train(lambda params: tf.zeros([1]), steps=1)
    return seen.value.args[0]


def exports_for_one_device():
    def model_fn(features, mode):
        raise Seen(lowered(Placement("x:2", "", ["cpu:0", "cpu:1"])))

    def receive():
        return tf.estimator.export.TensorServingInputReceiver(tf.zeros([1]), tf.zeros([1]))

    tf2.train.Checkpoint().write("any")
    with pytest.raises(Seen) as seen:
        estimator = tf.estimator.Estimator(model_fn, "model")
        estimator.export_saved_model("out", receive, checkpoint_path="any")
    (impl,) = seen.value.args[0].mesh_to_impl.values()
    return impl.size == 1


def resolves_without_stock():
    with mock.patch.object(tpu.Resolver, "__init__", return_value=None) as stock:
        tpu.Resolver(None)
    return not stock.called


def imports(name, target):
    def probe():
        try:
            return importlib.import_module(name) is importlib.import_module(target)
        except ModuleNotFoundError as error:
            assert name.startswith(error.name)
            assert name not in sys.modules
            return False

    return probe


def has_old_private_names():
    from tensorflow.python.keras import layers
    from tensorflow.python.ops import array_ops, control_flow_ops

    assert not hasattr(layers, "Absent")
    found = getattr(array_ops, "stack", None), getattr(control_flow_ops, "cond", None)
    if not any((*found, hasattr(layers, "LSTM"))):
        return False
    assert (*found, layers.LSTM) == (tf.stack, tf.cond, tf.keras.layers.LSTM)
    return True


def explains_contrib():
    with pytest.raises(AttributeError) as error:
        _ = tf.contrib
    return "was removed" in str(error.value)


def takes_half_parameters():
    one = tf.ones([1], tf.float16)
    with contextlib.suppress(TypeError):
        return bool(tf.nn.fused_batch_norm(tf.ones([1] * 4, tf.float16), one, one))
    return False


def takes_the_old_form(name):
    def probe():
        with pytest.raises(TypeError, match="missing") as error:
            getattr(mtf.layers, name)()
        return "is_training" not in str(error.value)

    return probe


def program_imports_tf1():
    program = {"__name__": "__main__"}
    exec("import tensorflow as tf", program)
    return hasattr(program["tf"], "placeholder")


IPU_PATHS = {
    "tensorflow.python.ipu": "meshipu.ipu",
    "tensorflow.compiler.plugin.poplar.ops.gen_ipu_ops": "meshipu.ipu.gen_ipu_ops",
    "ipu_tensorflow_addons": "meshipu.ipu.addons",
    "ipu_sparse_ops": "meshipu.ipu.sparse",
    "tensorflow.compiler.plugin.poplar.ops.gen_poputil_ops": "meshipu.ipu.sdk.gen_poputil_ops",
    **{name: f"meshipu.ipu.sdk.{name}" for name in ("horovod", "libpvti", "popdist", "pva")},
}
PROBES = {
    "Session": many_devices,
    "graph optimizer": skips_the_graph_optimizer,
    "kernels' threads": gives_kernels_one_thread,
    "PlacementMeshImpl": lambda: isinstance(Placement("x:2", "", ["", ""]), meshipu.MeshImpl),
    "SimdMeshImpl": lambda: isinstance(
        mtf.simd_mesh_impl.SimdMeshImpl("x:2", ""), meshipu.MeshImpl
    ),
    "Lowering": lambda: isinstance(lowered(MADE_EARLY), meshipu.Lowering),
    "MtfRestoreHook": lambda: isinstance(
        mtf.MtfRestoreHook(lowered(meshipu.MeshImpl("", ""))), meshipu.RestoreHook
    ),
    "MtfCheckpointSaverListener": lambda: isinstance(
        mtf.MtfCheckpointSaverListener(lowered(meshipu.MeshImpl("", ""))), meshipu.SaverListener
    ),
    "Graph.rewrite_stack_variables": leaves_variables_unstacked,
    "mesh_tensorflow.parse_mesh_shape": lambda: hasattr(mtf, "parse_mesh_shape"),
    "mesh_tensorflow.parse_layout": lambda: hasattr(mtf, "parse_layout"),
    "Lowering.outfeed": lambda: hasattr(mtf.Lowering, "outfeed"),
    "mesh_tensorflow.list_product": lambda: mtf.list_product([mtf.Dimension("x", 2)]) == 2,
    **{f"mesh_tensorflow.layers.{name}": takes_the_old_form(name) for name in GAINED_IS_TRAINING},
    "TPUEstimator": lambda: "context" in params_of_a_model_fn(),
    "mesh_tensorflow.simd_mesh_impl.auto_logical_to_physical_tpu": lambda: (
        params_of_a_model_fn().get("order") == list(range(6))
    ),
    "TPUClusterResolver": resolves_without_stock,
    "cross_replica_sum": lambda: tf.tpu.cross_replica_sum(tf.ones([]), [[0]]).op.type == "Identity",
    "tf.summary.scalar": writes_scalars_without_tensorboard,
    "tensorflow.python.estimator": imports(
        "tensorflow.python.estimator.model_fn", "tensorflow_estimator.python.estimator.model_fn"
    ),
    **{name: imports(name, target) for name, target in IPU_PATHS.items()},
    "tensorflow.python": has_old_private_names,
    "keras": lambda: hasattr(tf2.keras, "ipu"),
    "keras.optimizers": lambda: issubclass(
        tf2.keras.optimizers.legacy.SGD, tf2.keras.optimizers.SGD
    ),
    "tensorflow.contrib": explains_contrib,
    "fused_batch_norm": takes_half_parameters,
    "numpy": lambda: hasattr(np, "Inf"),
}
MADE_EARLY = Placement([], [], [""])


@pytest.mark.parametrize("reroute", table.REROUTES, ids=lambda reroute: reroute.name)
def test_each_reroute_comes_and_goes(reroute, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def shows():
        with tf.Graph().as_default():
            return PROBES[reroute.name]()

    assert not shows()
    with meshipu.activate():
        assert shows()
    assert not shows()


def test_only_an_active_program_exports_for_one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def shows():
        with tf.Graph().as_default():
            return exports_for_one_device()

    assert not shows()
    with meshipu.activate():
        assert shows()
    assert not shows()


def test_tensorflow_1_comes_and_goes():
    def state():
        has_dimensions = hasattr(tf.TensorShape([2])[0], "value")
        return [
            program_imports_tf1(),
            not tf.executing_eagerly() and has_dimensions,
            has_contrib(),
            tf.Dimension(3) == 3.0,
            hasattr(tf.data.experimental, "latency_stats"),
        ]

    def has_contrib():
        with contextlib.suppress(ModuleNotFoundError):
            return bool(importlib.import_module("tensorflow.contrib.layers"))
        return False

    assert len(table.TF1_REROUTES) == 5
    assert not any(state())
    with meshipu.activate(tf1=True):
        assert all(state())
    assert not any(state())


def test_a_second_call_takes_back_only_what_it_added():
    with meshipu.activate():
        finders = list(sys.meta_path)
        with meshipu.activate(tf1=True):
            assert sys.meta_path[1:] == finders  # The first finds tf.contrib.
        assert sys.meta_path == finders
        assert hasattr(mtf, "parse_layout")
        assert not program_imports_tf1()
    assert not hasattr(mtf, "parse_layout")


def test_the_latest_call_that_names_a_back_end_decides():
    before = choice.chosen()
    with meshipu.activate(backend="xla"), meshipu.activate(backend="tensorflow"):
        with meshipu.activate(backend="xla"), meshipu.activate():
            assert choice.chosen() == "xla"
        assert choice.chosen() == "tensorflow"
    assert choice.chosen() == before


def test_a_failed_activation_leaves_nothing_behind(monkeypatch):
    broken = table.Reroute("broken", "", mock.Mock(side_effect=OSError))
    monkeypatch.setattr(table, "REROUTES", (*table.REROUTES, broken))
    with pytest.raises(OSError):
        meshipu.activate()
    assert not hasattr(mtf, "parse_layout")


def test_every_ipu_module_is_one_object_under_all_its_names(active):
    from meshipu import ipu

    for name in set(ipu.__all__) - {"outlined_function"}:
        module, program = getattr(ipu, name), {}
        home = module.__name__.replace("meshipu", "tensorflow.python")
        exec(
            f"from tensorflow.python.ipu import {name} as a\n"
            f"import tensorflow.python.ipu.{name} as b, {home} as c",
            program,
        )
        assert program["a"] is program["b"] is program["c"] is module
        assert module.__spec__.name == module.__name__
    with pytest.raises(ModuleNotFoundError, match=r"'tensorflow\.python\.ipu\.absent'"):
        importlib.import_module("tensorflow.python.ipu.absent")


ORDINARY = """
import os, sys
if sys.argv[1] == "with":
    import meshipu
import tensorflow as tf

tf.random.set_seed(0)
w, x = tf.Variable(tf.random.normal([5, 3])), tf.random.normal([7, 5])

@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.dropout(tf.tanh(x @ w), 0.2) ** 2)
    w.assign_sub(tape.gradient(loss, w))

for _ in range(3):
    step()
print(tf.executing_eagerly(), w.numpy().tobytes().hex(), tf.config.list_logical_devices())
print(dir(tf), sorted(os.environ.items()), [type(x).__name__ for x in sys.meta_path])
with tf.compat.v1.Session() as session:
    print([device.name for device in session.list_devices()])
"""


def test_a_bare_import_leaves_an_ordinary_program_as_it_was():
    plain, imported = (python("-c", ORDINARY, word).stdout for word in ("without", "with"))
    assert plain.startswith("True ")
    assert imported == plain


@pytest.mark.full
def test_activating_after_tensorflow_has_loaded_warns_and_works():
    result = python(
        "-c",
        "import tensorflow as tf, meshipu\n"
        "tf.constant(1) + 1\n"
        "meshipu.activate(); meshipu.activate()\n"
        "import mesh_tensorflow as mtf\n"
        "with tf.Graph().as_default():\n"
        "    print(len(set(mtf.simd_mesh_impl.SimdMeshImpl('x:3', '').devices)))\n"
        "print(tf.executing_eagerly())",
    )
    assert result.stdout.split() == ["3", "True"]
    assert result.stderr.count("too late to set TF_ENABLE_ONEDNN_OPTS") == 1
