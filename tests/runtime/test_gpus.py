import os
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import config

import meshipu
from meshipu import mtf
from meshipu.passes import row_writes
from meshipu.runtime import servers
from tests.named.running import Model, dim, lower, normal
from tests.runtime.made_up_gpus import as_a_session_sees, on_cpus, places, two_gpus  # noqa: F401

pytestmark = pytest.mark.usefixtures("two_gpus")
BOTH = {"GPU:0", "GPU:1"}


def total(dtype=tf.float32, reduce=mtf.reduce_sum, devices=None, **options):
    """The graph of a reduction over two devices."""
    with Model() as model:
        y = reduce(model.tensor(np.arange(4), "batch", dtype))
        impl = meshipu.MeshImpl("a:2", "batch:a", devices, **options)
        meshipu.Lowering(model.graph, {model.mesh: impl}, seed=0).export_to_tf_tensor(y)
    return as_a_session_sees(model.tf_graph)


def test_only_a_mesh_on_gpus_changes_how_the_process_computes():
    names = "TF_CUDNN_DETERMINISTIC", "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"
    for name in names:
        del os.environ[name]
    os.environ["XLA_FLAGS"] = "--xla_dump_hlo_as_text"
    before = dict(os.environ)
    total(devices=["cpu:0", "cpu:1"])
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    assert os.environ == before
    total()
    total()
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert [os.environ[name] for name in names] == ["true", "true"]
    assert os.environ["XLA_FLAGS"] == "--xla_dump_hlo_as_text --xla_gpu_autotune_level=0"
    assert not config.is_op_determinism_enabled()


def test_a_worker_with_a_gpu_uses_no_tf32(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    monkeypatch.setattr(servers, "_start", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        servers.serve(1)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize(
    ("options", "hints"),
    [
        ({}, [b"nccl"] * 2),
        ({"transport": "ring"}, [b"auto"] * 2),
        ({"reduce": mtf.reduce_max}, [b"auto"] * 2),
        ({"dtype": tf.int32}, []),
        ({"devices": ["cpu:0", "gpu:0"]}, []),
    ],
)
def test_an_all_reduce_takes_a_way_that_its_devices_have(options, hints):
    rings = [x for x in total(**options).node if x.op == "CollectiveReduceV2"]
    assert [x.attr["communication_hint"].s for x in rings] == hints
    assert (os.environ.get("NCCL_SOCKET_IFNAME") == "lo") == (b"nccl" in hints)


def test_parts_of_one_gpu_do_without_nccl(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: ["half", "half"])
    assert b"nccl" not in total().SerializeToString()


def test_a_loss_scale_and_dropout_leave_the_weights_on_the_gpus():
    with Model() as model:
        tf.train.get_or_create_global_step()
        y = mtf.dropout(model.variable("w", normal(6), "hidden"), True, rate=0.5)
        optimizer = meshipu.LossScaleOptimizer(mtf.optimize.SgdOptimizer(0.1))
        updates = model.minimize(mtf.reduce_sum(y), optimizer)
        lower(model.mesh, "a:2", "hidden:a")[0].train_step(updates)
    graph = as_a_session_sees(model.tf_graph)
    assert places(graph, "VarHandleOp", "w_slice") == BOTH
    assert places(graph, "VarHandleOp", "clean_steps_slice") == {"CPU:0"}
    reads = [x for x in model.tf_graph.get_operations() if x.type == "_ReadVariablesOp"]
    assert len(reads) == 4
    assert all(len({handle.device for handle in read.inputs}) == 1 for read in reads)
    for op_type in ("MutableHashTableV2", "LookupTableFindV2", "LookupTableInsertV2"):
        assert places(graph, op_type) == {"CPU:0"}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tf.math.cos(x) + tf.reverse(x, [0]), BOTH),
        (lambda x: tf.strings.to_number(tf.as_string(x)), {"CPU:0"}),
        (lambda x: tf.tensor_scatter_nd_add(x, [[0], [0]], x[:2]), {"CPU:0"}),
    ],
)
def test_a_users_function_runs_on_the_host_only_if_it_has_to(function, expected):
    with Model() as model:
        x = model.tensor(normal(6), "hidden")
        y = mtf.slicewise(function, [x], splittable_dims=x.shape.dims)
        last = lower(model.mesh, "a:2", "hidden:a")[0].tensors[y].tensor_list
    as_a_session_sees(model.tf_graph)
    assert {x.device.rpartition("device:")[2] for x in last} == expected


def test_rows_are_summed_before_they_are_scattered(monkeypatch):
    monkeypatch.setattr(row_writes, "LARGE_TABLE", 1)
    table, ids, weights = normal(9, 4), np.array([7, 0, 7, 2, 7, 0]), normal(6, 4)
    with Model() as model:
        tf.train.get_or_create_global_step()
        w = model.variable("w", table, "vocab width")
        rows = mtf.gather(w, model.tensor(ids, "batch"), dim(w, "vocab"))
        loss = mtf.reduce_sum(rows * model.tensor(weights, "batch width"))
        updates = model.minimize(loss, mtf.optimize.SgdOptimizer(0.5))
        step, _ = lower(model.mesh, "a:2", "width:a")[0].train_step(updates)
        start, after = tf.global_variables_initializer(), w.operation.get_master().read_value()
    graph = as_a_session_sees(model.tf_graph)
    (writer,) = [x for x in graph.library.function if "_write_" in x.signature.name]
    assert "Unique" in {node.op for node in writer.node_def}
    with on_cpus(graph) as session:
        session.run(start.name)
        session.run(step.name)
        np.subtract.at(table, ids, 0.5 * weights)
        np.testing.assert_allclose(session.run(after.name), table, atol=1e-6)
