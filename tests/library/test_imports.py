"""The library loads on first use, without the packages that it rarely needs."""

import subprocess
import sys

import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from tests.named.running import Model, dim, normal

# `None` in `sys.modules` makes a package absent, and the audit hook forbids every connection.
WITHOUT_EXTRAS = """
import importlib, pkgutil, sys

def forbid(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "socket.sendto"), event

sys.addaudithook(forbid)
absent = ("tensorflow_datasets", "pkg_resources", "ortools")
sys.modules.update(dict.fromkeys(absent))
from meshipu import mtf

names = ("transformer", "bert", "auto_mtf")
assert not any(f"mesh_tensorflow.{name}" in sys.modules for name in names)
for package in [getattr(mtf, name) for name in names]:
    for module in pkgutil.iter_modules(package.__path__):
        if not module.name.endswith("_test") and not module.name.startswith("run_"):
            importlib.import_module(f"{package.__name__}.{module.name}")
assert all(sys.modules[name] is None for name in absent) and not hasattr(mtf, "transformers")

mtf.transformer.utils.parse_gin_defaults_and_flags()
print(importlib.import_module("gin").query_parameter("%d_model"))
datasets = mtf.transformer.utils.tfds
for use in (lambda: mtf.auto_mtf.layout(mtf.Graph(), "all:2"), lambda: datasets.Split):
    try:
        use()
    except ImportError as error:
        print(error)
"""


def test_every_module_imports_without_the_extras_and_says_when_it_needs_one():
    command = [
        sys.executable,
        "-c",
        WITHOUT_EXTRAS,
        "-q",
        "--not_its_flag",
        "--gin_param=d_model=7",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    width, solver, datasets = result.stdout.splitlines()
    assert width == "7"
    assert "`auto` extra" in solver
    assert "pip install tensorflow-datasets" in datasets


def test_examples_become_arrays_in_graph_mode_too():
    with tf.Graph().as_default():
        examples = mtf.transformer.utils.tfds.as_numpy(tf.data.Dataset.range(3).map(lambda i: -i))
    assert list(examples) == [0, -1, -2]


def test_the_layout_that_the_solver_finds_runs():
    x, w = normal(4, 5), normal(5, 9)
    with Model() as m:
        y = mtf.einsum([m.tensor(x, "batch io"), m.variable("w", w, "io hidden")])
        y = mtf.softmax(y, dim(y, "hidden"))
        layout, shape = mtf.auto_mtf.layout_and_mesh_shape(m.graph, 6, [y])
        assert (layout._pairs, shape.to_integer_list) == (
            {("hidden", "mesh_0"), ("batch", "mesh_1")},
            [3, 2],
        )
        assert m.run(y, shape, layout).sum(1) == pytest.approx([1] * 4)


def test_the_input_goes_on_where_the_last_run_left_it(tmp_path):
    def model_fn(features, mode):
        total = tf.get_variable("total", initializer=tf.constant(0, tf.int64))
        step = tf.train.get_global_step()
        update = tf.group(total.assign_add(10**features), step.assign_add(1))
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=update)

    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    for steps in (2, 3):
        hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
        estimator.train(lambda: tf.data.Dataset.range(9), [hook], steps)
    assert estimator.get_variable_value("total") == 11111
