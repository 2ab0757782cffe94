"""Tests that test_launch.py runs in the controller of four workers.

The launch has a network to itself, so its loopback counter shows all that the processes send.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ipu, mtf
from meshipu.cli.main import main
from meshipu.ipu._core import system
from meshipu.runtime.devices import task_of
from tests.cluster.running import TRAIN, assert_same_curve
from tests.ipu.running import compiled, configure, infeed_of, started

RNG = np.random.default_rng(0)
WORKERS = [f"/job:worker/replica:0/task:{index}" for index in range(4)]


@pytest.fixture(autouse=True)
def mesh():
    with tf.Graph().as_default():
        yield mtf.Mesh(mtf.Graph(), "mesh")
    system.configure(None)


def lower(mesh, mesh_shape, layout, **options):
    impl = meshipu.MeshImpl(mesh_shape, layout)
    return meshipu.Lowering(mesh.graph, {mesh: impl}, seed=0, **options), impl


def sent(session, *arguments):
    """The bytes of one run, once its graph has been handed out."""

    def counter():
        return int(re.search(r"lo:\s*(\d+)", Path("/proc/self/net/dev").read_text())[1])

    session.run(*arguments)
    before = counter()
    session.run(*arguments)
    return counter() - before


def tasks_that_compute(session, fetches):
    """Runs once, and returns the workers that were given a stage or a matrix product."""
    metadata = tf.RunMetadata()
    session.run(fetches, options=tf.RunOptions(output_partition_graphs=True), run_metadata=metadata)
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    tasks = {task_of(node.device) for node in nodes if node.op.endswith(("Call", "MatMul"))}
    return sorted(task for task in tasks if "worker" in task)


def test_each_worker_is_sent_only_its_part_of_the_input(mesh):
    data = RNG.normal(size=(8, 2**16)).astype(np.float32)
    fed = tf.placeholder(tf.float32, data.shape)
    x = mtf.import_tf_tensor(mesh, fed, "batch:8,width:65536")
    norms = mtf.reduce_sum(x * x, reduced_dim=x.shape[1])
    result = lower(mesh, "all:4", "batch:all")[0].export_to_tf_tensor(norms)
    with tf.Session() as session:
        np.testing.assert_allclose(session.run(result, {fed: data}), (data**2).sum(1), rtol=1e-4)
        assert 1 < sent(session, result, {fed: data}) / data.nbytes < 1.1


@pytest.mark.parametrize("devices", [2, 3, 8])
@pytest.mark.parametrize(("width", "dtype"), [(5, "float16"), (100_003, "float32")])
@pytest.mark.parametrize("how", ["sum", "max"])
def test_all_reduces_match_numpy_on_every_device(mesh, devices, width, dtype, how):
    data = RNG.integers(-50, 50, size=(9, width)).astype(dtype)
    x = mtf.import_tf_tensor(mesh, tf.constant(data), f"rows:9,width:{width}")
    total = getattr(mtf, f"reduce_{how}")(x, reduced_dim=x.shape[0])
    copies = lower(mesh, f"all:{devices}", "rows:all")[0].tensors[total].tensor_list
    assert sorted({task_of(copy.device) for copy in copies}) == WORKERS[:devices]
    with tf.Session() as session:
        for copy in session.run(copies):
            np.testing.assert_array_equal(copy, getattr(data, how)(0))


def training(mesh, batch, width, hidden):
    batch, width, hidden = map(mtf.Dimension, ("batch", "width", "hidden"), (batch, width, hidden))
    x = mtf.random_uniform(mesh, [batch, width])
    x = mtf.layers.dense(x, hidden, use_bias=False, activation=mtf.tanh, name="up")
    meshipu.stage_boundary(x)
    loss = mtf.reduce_mean(mtf.square(mtf.layers.dense(x, width, use_bias=False, name="down")))
    variables = mesh.graph.trainable_variables
    gradients = mtf.gradients([loss], [variable.value for variable in variables])
    tf.train.get_or_create_global_step()
    return mtf.optimize.SgdOptimizer(0.1).apply_grads(gradients, variables)


@pytest.mark.parametrize("steps", [None, 3])
def test_a_step_sends_no_more_than_a_ring_would(mesh, steps):
    updates = training(mesh, 8, 512, 512)
    step, _ = lower(mesh, "all:4", "batch:all")[0].train_step(updates, steps=steps)
    ring = 2 * (4 - 1) * (2 * 512 * 512 * 4) * (steps or 1)
    with started() as session:
        assert 1 < sent(session, step) / ring < 1.1


@pytest.mark.parametrize(
    ("mesh_shape", "sizes", "busiest"),
    [("model:2,data:4", (4096, 64, 8), "model"), ("data:2,model:4", (8, 64, 4096), "data")],
)
def test_the_busiest_axis_stays_inside_a_worker(mesh, mesh_shape, sizes, busiest):
    updates = training(mesh, *sizes)
    lowering, impl = lower(mesh, mesh_shape, "batch:data,hidden:model")
    groups = impl.plan.mesh.groups([busiest])
    assert [{task_of(impl.devices[i]) for i in group} for group in groups] == [{x} for x in WORKERS]
    assert lower(mesh, mesh_shape, "batch:data,hidden:model")[1].devices == impl.devices
    step, _ = lowering.train_step(updates)
    with started() as session:
        assert tasks_that_compute(session, step) == WORKERS


def test_a_pipeline_keeps_each_stage_and_its_weights_on_one_worker(mesh):
    updates = training(mesh, 8, 1024, 512)
    step, _ = lower(mesh, "stage:2", "", micro_batches=4)[0].train_step(updates)
    homes = [x.get_master().storage.handles[0].device for x in mesh.graph.trainable_variables]
    assert list(map(task_of, homes)) == WORKERS[:2]
    with started() as session:
        assert sent(session, step) < 1024 * 512 * 4 / 4


def test_a_pipeline_of_replicas_follows_one_device(tmp_path):
    train = *TRAIN, "--params=layers=2", "--train_steps=4"
    stages = "--mesh_shape=replica:2,stage:2", "--layout=batch:replica", "--micro_batches=3"
    assert main([*train, f"--model_dir={tmp_path / 'one'}"]) == 0
    assert main([*train, f"--model_dir={tmp_path / 'four'}", *stages]) == 0
    assert_same_curve(tmp_path / "four", tmp_path / "one", steps=4)


def test_ipu_replicas_train_on_a_worker_each():
    data = RNG.normal(size=(3 * 4, 2, 5)).astype(np.float32)
    initial = RNG.normal(size=(5, 3)).astype(np.float32)
    infeed, outfeed = infeed_of(data), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body(x):
        w = tf.get_variable("w", initializer=initial, use_resource=True)
        optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(0.1))
        step = optimizer.minimize(tf.reduce_sum(tf.matmul(x, w) ** 2) / 2)
        return step, outfeed.enqueue(tf.random.uniform([]))

    program = compiled(lambda: ipu.loops.repeat(3, body, [], infeed))
    configure(4)
    expected = initial
    for x in data.reshape(3, -1, 5):
        expected = expected - 0.1 * x.T @ x @ expected / 4
    with started(infeed) as session:
        assert tasks_that_compute(session, program) == WORKERS
        np.testing.assert_allclose(session.run(tf.trainable_variables()[0]), expected, atol=1e-5)
        assert len(np.unique(session.run(outfeed.dequeue()))) == 3 * 4


def test_python_functions_run_in_the_controller(mesh):
    def source():
        return tf.ensure_shape(tf.py_func(os.getpid, [], tf.int64), [])

    with tf.device(WORKERS[0]):
        plain = -source()
    named = -mtf.import_tf_tensor(mesh, source(), [])
    named = lower(mesh, "all:1", "")[0].export_to_tf_tensor(named)
    (program,) = compiled(lambda: -source())
    with started() as session:
        assert session.run([plain, named, program]) == [-os.getpid()] * 3


def test_the_ring_transport_is_refused():
    with pytest.raises(meshipu.LayoutError, match="within one process"):
        meshipu.MeshImpl("all:2", "", transport="ring")
