"""Checkpoints do not depend on sharding, and no host handles more than its own slices."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint, mtf
from meshipu.checkpoint.restoring import CheckedSaver, cast_initializers
from meshipu.compat.internals.savers import slice_keys
from meshipu.runtime import saveables
from tests.named.running import Model, lower, normal, started

VALUE = normal(5, 6, 7)
HOSTS = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(4)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(saveables, "BLOCK_BYTES", 4 * 20)


def save(folder, value, *layout):
    with Model() as model:
        model.variable("w", value, "a b c", dtype=tf.as_dtype(value.dtype))
        _, config = lower(model.mesh, *layout)
        saver = CheckedSaver()
        saver.build()
        with started(config) as session:
            return saver.save(session, f"{folder}/model.ckpt", 0, write_meta_graph=False)


def blank(model, dtype=tf.float32):
    return model.variable("w", np.zeros_like(VALUE), "a b c", dtype=dtype).operation.get_master()


@pytest.mark.parametrize("saved", [("", ""), ("x:4", "a:x")])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_blocks_restore_on_another_layout_and_in_another_type(tmp_path, small_blocks, saved, dtype):
    path = save(tmp_path, VALUE, *saved)
    reader = tf.train.NewCheckpointReader(path)
    np.testing.assert_array_equal(reader.get_tensor("w"), VALUE)
    assert max(reader.get_tensor(key).size for key in slice_keys(reader)["w"]) <= 20
    with Model() as model:
        variable, saver = blank(model, dtype), CheckedSaver()
        with started(lower(model.mesh, "x:4,y:2", "b:x,c:y")[1]) as session:
            saver.restore(session, path)
            np.testing.assert_array_equal(session.run(variable), VALUE)


@pytest.mark.parametrize(
    ("saved", "restored"),
    [("a:x,c:y", "c:y+x"), ("b:x+y", "a:y,b:x"), ("c:x+y", "c:y+x")],
)
def test_checkpoints_move_between_rules_of_one_axis_and_of_several(tmp_path, saved, restored):
    path = save(tmp_path, VALUE, "x:2,y:2", saved)
    np.testing.assert_array_equal(tf.train.NewCheckpointReader(path).get_tensor("w"), VALUE)
    with Model() as model:
        variable, saver = blank(model), CheckedSaver()
        with started(lower(model.mesh, "x:2,y:3", restored)[1]) as session:
            saver.restore(session, path)
            np.testing.assert_array_equal(session.run(variable), VALUE)


@pytest.mark.parametrize("stored", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("early", [False, True])
def test_a_warm_start_fills_every_slice(tmp_path, stored, early):
    path = save(tmp_path, VALUE.astype(stored), "x:2", "a:x")
    with Model() as model:
        variable = blank(model)
        for step in range(2):
            if step == early:
                _, config = lower(model.mesh, "x:4", "b:x")
            else:
                tf.train.init_from_checkpoint(path, {"w": "w"})
        cast_initializers(model.tf_graph)
        with started(config) as session:
            np.testing.assert_allclose(session.run(variable), VALUE.astype(stored))


def entries_by_host(target, kind):
    """The entries that the ops of one kind, among those that `target` runs, read or write."""
    entries, seen, pending = collections.Counter(), set(), [target]
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        pending += [*(x.op for x in op.inputs), *op.control_inputs]
        if op.type == kind:
            for spec in tf.get_static_value(op.inputs[2]):
                extents = spec.split()[-1].split(b":") if spec else None
                size = np.prod([int(x.split(b",")[1]) for x in extents]) if spec else VALUE.size
                entries[op.device] += size
    return entries


def test_each_host_writes_and_reads_only_its_own_slices(tmp_path):
    path = save(tmp_path, VALUE)
    shares = dict(zip(HOSTS, [60, 60, 60, 30]))
    with Model() as model:
        variable = blank(model)
        meshipu.Lowering(model.graph, {model.mesh: meshipu.MeshImpl("x:4", "c:x", HOSTS)}, seed=0)
        saver = CheckedSaver()
        saver.build()
        tf.train.init_from_checkpoint(path, {"w": "w"})
    names = saver.saver_def.save_tensor_name, saver.saver_def.restore_op_name
    saved, restored = map(model.tf_graph.as_graph_element, names)
    assert entries_by_host(saved.op, "SaveV2") == shares
    assert entries_by_host(restored, "RestoreV2") == shares
    assert entries_by_host(variable.initializer, "RestoreV2") == shares


def test_verifying_reads_one_block_at_a_time_and_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(saveables, "BLOCK_BYTES", 2**16)
    value = normal(32, 32, 512)
    value[-1, -1, -1] = np.nan
    path = save(tmp_path, value)
    kind, sizes = type(tf.train.NewCheckpointReader(path)), []

    def get_tensor(reader, key, stock=kind.get_tensor):
        sizes.append(stock(reader, key).nbytes)
        return stock(reader, key)

    monkeypatch.setattr(kind, "get_tensor", get_tensor)
    [verdict] = checkpoint.verify(path)
    assert (verdict.problem, verdict.non_finite) == (None, ("w",))
    assert sizes == [2**16] * 32
    [data] = tmp_path.glob("*.data-*")
    data.write_bytes(data.read_bytes()[:-8] + bytes(8))
    assert "fails its checksum" in checkpoint.verify(path)[0].problem


def regressor(mesh, features, labels):
    x = mtf.import_tf_tensor(mesh, features, [("batch", 4), ("in", 5)])
    y = mtf.layers.dense(x, [mtf.Dimension("out", 3)], name="dense")
    errors = mtf.square(y - mtf.import_tf_tensor(mesh, labels, y.shape))
    optimizer = mtf.optimize.AdamWeightDecayOptimizer(0.1)
    return meshipu.ModelOutput(mtf.reduce_mean(errors), optimizer=optimizer)


def test_a_run_resumes_under_any_sharding(tmp_path):
    def batches():
        examples = normal(32, 5), normal(32, 3)
        return tf.data.Dataset.from_tensor_slices(examples).batch(4, drop_remainder=True)

    plain = meshipu.Estimator(regressor, model_dir=tmp_path / "plain", seed=1).train(
        batches, steps=8
    )
    for mesh_shape, rules, level in [
        ("r:2", "batch:r", "weights"),
        ("r:3", "batch:r", None),
        ("a:2,b:2", "batch:a+b", "weights:b"),
        ("r:4", "batch:r", "optimizer"),
    ]:
        sharded = meshipu.Estimator(
            regressor, mesh_shape, rules, tmp_path / "sharded", seed=1, shard_state=level
        ).train(batches, steps=2)
    assert sharded.get_variable_names() == plain.get_variable_names()
    for name in plain.get_variable_names():
        np.testing.assert_allclose(
            sharded.get_variable_value(name), plain.get_variable_value(name), atol=1e-5
        )
