"""TPUEstimator off the TPU. Whatever would reach a real one is a mock."""

import functools
import signal
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.compat import tpu
from meshipu.runtime.host_ops import ancestors

pytestmark = pytest.mark.conformance

pytestmark = pytest.mark.usefixtures("active")

api = tf.estimator.tpu
Modes = tf.estimator.ModeKeys


def numbers(params, count=100):
    """Batch i holds the number i + 1."""
    return tf.data.Dataset.range(1, count + 1).map(
        lambda i: tf.fill([params["batch_size"]], tf.cast(i, tf.float32))
    )


def adder(features, labels, mode, params):
    """Adds each batch's number to a variable."""
    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh")
    impl = mtf.simd_mesh_impl.SimdMeshImpl(
        "all:2", "batch:all", None, params["context"].device_assignment
    )
    x = mtf.import_tf_tensor(mesh, features, [mtf.Dimension("batch", params["batch_size"])])
    total = mtf.get_variable(mesh, "total", [], initializer=tf.zeros_initializer())
    number = mtf.reduce_mean(x)
    update, shifted = mtf.assign_add(total, number), x + total
    lowering = mtf.Lowering(graph, {mesh: impl})
    number, shifted = lowering.export_to_tf_tensor(number), lowering.export_to_tf_tensor(shifted)
    step = [lowering.lowered_operation(update), tf.assign_add(tf.train.get_global_step(), 1)]
    if source := params.get("source"):

        def scaffold_fn():
            tf.train.init_from_checkpoint(source, {"total": "total"})
            return tf.train.Scaffold()

    return api.TPUEstimatorSpec(
        mode,
        predictions={"shifted": shifted},
        loss=number,
        train_op=tf.group(step),
        eval_metrics=(lambda x: {"mean": tf.metrics.mean(x)}, {"x": shifted}),
        host_call=(lambda x: [tf.py_func(params.get("note", abs), [x], tf.float32)], [number]),
        scaffold_fn=scaffold_fn if source else None,
        training_hooks=[mtf.MtfRestoreHook(lowering)],
    )


def estimator(folder, model_fn=adder, loop=4, use_tpu=True, params=None, sizes=(6, 5, 3), **config):
    config = api.RunConfig(api.TPUConfig(loop), model_dir=str(folder), **config)
    return api.TPUEstimator(model_fn, None, config, params, use_tpu, *sizes)


class Witness(tf.train.SessionRunHook):
    def __init__(self):
        self.steps = []

    def after_run(self, context, values):
        self.steps.append(context.session.run(tf.train.get_global_step(context.session.graph)))


@pytest.mark.parametrize(
    "options, until, seen",
    [
        ({}, {"steps": 10}, [4, 8, 10]),
        ({"use_tpu": False}, {"max_steps": 10}, [4, 8, 10]),
        ({"use_tpu": False, "loop": 2}, {"steps": 3}, [1, 2, 3]),
        ({"loop": "1h"}, {"steps": 10}, [10]),
        ({"save_checkpoints_steps": 5}, {"steps": 10}, [4, 5, 9, 10]),
        ({}, {"hooks": 6}, [4, 6]),
    ],
)
def test_hooks_run_once_a_loop_and_the_host_call_at_each_step(tmp_path, options, until, seen):
    noted, witness = [], Witness()
    stop = [tf.train.StopAtStepHook(until["hooks"])] if "hooks" in until else []
    trained = estimator(tmp_path, params={"note": lambda x: noted.append(x) or x}, **options)
    trained.train(numbers, **{**until, "hooks": [witness, *stop]})
    assert witness.steps == seen
    assert noted == list(range(1, seen[-1] + 1))
    assert trained.get_variable_value("total") == sum(noted)
    if "save_checkpoints_steps" in options:
        assert tf.train.load_variable(str(tmp_path / "model.ckpt-5"), "total") == 15


def test_input_that_ends_inside_a_loop_loses_no_step(tmp_path):
    trained = estimator(tmp_path).train(functools.partial(numbers, count=6), steps=50)
    assert [trained.get_variable_value(x) for x in ("global_step", "total")] == [6, 21]


def test_a_signal_ends_the_first_loop_early_with_a_save(tmp_path):
    def note(number):
        if number == 3:
            signal.raise_signal(signal.SIGTERM)
        return number

    def end(*_):
        raise SystemExit

    trained = estimator(tmp_path, loop=50, params={"note": note})
    before = signal.signal(signal.SIGTERM, end)
    try:
        with pytest.raises(SystemExit):
            trained.train(numbers, steps=100)
    finally:
        signal.signal(signal.SIGTERM, before)
    step = trained.get_variable_value("global_step")
    assert 3 <= step < 50
    assert trained.get_variable_value("total") == sum(range(step + 1))


def test_what_a_hook_sets_before_a_run_holds_for_the_whole_loop(tmp_path):
    def model_fn(features, mode, params):
        rate, total = (tf.get_variable(x, initializer=0.0) for x in ("rate", "total"))
        raised, hook = tf.assign_add(rate, 1), tf.train.SessionRunHook()
        hook.before_run = lambda context: context.session.run(raised.op)
        step = tf.group(tf.assign_add(total, rate), tf.assign_add(tf.train.get_global_step(), 1))
        return api.TPUEstimatorSpec(mode, loss=features[0], train_op=step, training_hooks=[hook])

    trained = estimator(tmp_path, model_fn).train(numbers, steps=8)
    assert trained.get_variable_value("total") == 4 * 1 + 4 * 2


def test_a_host_call_that_is_added_later_reads_the_step_before_it_moves(tmp_path):
    noted = []

    def note(*steps):
        return [tf.py_func(lambda *x: noted.append(x), steps, [])]

    def model_fn(features, mode, params):
        step = tf.train.get_global_step()
        moved = tf.assign_add(step, 1)
        before = tf.reshape(step, [])
        with tf.control_dependencies([moved]):
            after = step.read_value()
        reads.extend([before.op.inputs[0].op, moved])
        spec = api.TPUEstimatorSpec(mode, loss=features[0], train_op=moved)
        return spec._replace(host_call=(note, [before, after]))

    reads = []
    estimator(tmp_path, model_fn).train(numbers, steps=3)
    assert noted == [(0, 1), (1, 2), (2, 3)]
    assert reads[0] in ancestors(reads[1:])


def test_a_mode_that_would_run_on_a_tpu_needs_its_batch_size(tmp_path):
    with pytest.raises(ValueError, match="eval_batch_size is 0"):
        estimator(tmp_path, sizes=(6, 0))
    with pytest.raises(ValueError, match="needs its eval_batch_size"):
        estimator(tmp_path, sizes=(6,)).evaluate(numbers, steps=1)


def test_a_step_that_hooks_feed_runs_with_its_hooks(tmp_path):
    def model_fn(features, mode, params):
        stride = tf.placeholder(tf.int64, [])
        feed = tf.train.FeedFnHook(lambda: {stride: 1})
        step = tf.assign_add(tf.train.get_global_step(), stride)
        return api.TPUEstimatorSpec(mode, loss=features[0], train_op=step, training_hooks=[feed])

    witness = Witness()
    estimator(tmp_path, model_fn).train(numbers, [witness], steps=3)
    assert witness.steps == [1, 2, 3]


def test_the_scaffold_the_metrics_and_the_three_batch_sizes(tmp_path):
    estimator(tmp_path / "first").train(numbers, steps=3)
    seen = []

    def input_fn(params, mode):
        seen.append(
            (mode, params["batch_size"], params["context"].current_input_fn_deployment()[2])
        )
        return numbers(params, 2)

    second = estimator(tmp_path / "second", params={"source": str(tmp_path / "first")})
    second.train(input_fn, steps=1)
    assert second.evaluate(input_fn)["mean"] == 6 + 1 + 1.5
    assert [row["shifted"] for row in second.predict(input_fn)] == [8, 8, 8, 9, 9, 9]
    assert seen == [(Modes.TRAIN, 6, 1), (Modes.EVAL, 5, 1), (Modes.PREDICT, 3, 1)]
    assert "context" not in second.params


def test_prediction_pads_a_short_batch_and_drops_the_padding(tmp_path):
    def points(batch):
        return lambda params: tf.data.Dataset.from_tensor_slices(tf.range(7.0)).batch(batch)

    trained = estimator(tmp_path).train(numbers, steps=1)
    assert [row["shifted"] for row in trained.predict(points(3))] == list(range(1, 8))
    with pytest.raises(tf.errors.InvalidArgumentError, match="exceeds predict_batch_size"):
        next(trained.predict(points(4)))


def test_mesh_tensorflows_host_call_writes_each_steps_summary(tmp_path):
    def model_fn(features, labels, mode, params):
        spec = adder(features, labels, mode, params)
        tf.add_to_collection(mtf.utils.SCALAR_SUMMARIES_COLLECTION_KEY, ("number", spec.loss))
        host_call = mtf.utils.create_host_call(str(tmp_path / "host"))
        return api.TPUEstimatorSpec(mode, None, spec.loss, spec.train_op, host_call=host_call)

    estimator(tmp_path, model_fn).train(numbers, steps=6)
    (path,) = (tmp_path / "host").iterdir()
    values = [x for event in tf.train.summary_iterator(str(path)) for x in event.summary.value]
    assert {(x.tag, x.metadata.plugin_data.plugin_name) for x in values} == {("number", "scalars")}
    assert [tf.make_ndarray(x.tensor) for x in values] == [1, 2, 3, 4, 5, 6]


def test_a_data_parallel_program_trains_on_whole_batches_and_exports(tmp_path):
    def model_fn(features, mode, params):
        w = tf.get_variable("w", initializer=1.0)
        # The export is for a CPU, and so is evaluation without `eval_on_tpu`.
        assert params["use_tpu"] == (mode == Modes.TRAIN)
        if mode == Modes.PREDICT:
            return api.TPUEstimatorSpec(mode, {"y": w * features})
        loss = tf.reduce_sum(w * features)
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
        step = optimizer.minimize(loss, tf.train.get_global_step())
        return api.TPUEstimatorSpec(mode, loss=loss, train_op=step)

    def receive():
        x = tf.placeholder(tf.float32, [None])
        return tf.estimator.export.TensorServingInputReceiver(x, x)

    config = api.RunConfig(model_dir=str(tmp_path))
    sizes = {"train_batch_size": 6, "eval_batch_size": 5}
    trained = api.TPUEstimator(model_fn, config=config, eval_on_tpu=False, **sizes)
    assert trained.train(numbers, steps=2).evaluate(numbers, steps=1)["global_step"] == 2
    export = trained.export_saved_model(str(tmp_path / "export"), receive).decode()
    w = tf.train.load_variable(f"{export}/variables/variables", "w")
    np.testing.assert_allclose(w, 1 - 0.1 * 6 * (1 + 2), rtol=1e-6)


def test_a_programs_own_subclass_gets_the_context_too(tmp_path):
    class Own(api.TPUEstimator):
        def __init__(self, folder):
            super().__init__(adder, config=api.RunConfig(model_dir=folder), train_batch_size=2)

    assert Own(str(tmp_path)).train(numbers, steps=3).get_variable_value("total") == 6


def test_stocks_refusals_stand(tmp_path):
    with pytest.raises(ValueError, match="`config` must be provided"):
        api.TPUEstimator(adder)
    with pytest.raises(ValueError, match="does not include params"):
        estimator(tmp_path).train(lambda: tf.zeros([6]), steps=1)


@pytest.mark.parametrize("cores", [1, 3, 8])
def test_the_device_assignment_has_a_core_for_each_shard(cores):
    assignment = tpu.LogicalAssignment(cores)
    assert assignment.num_replicas == np.prod(assignment.topology.mesh_shape) == cores
    assert [assignment.tpu_ordinal(replica) for replica in range(cores)] == list(range(cores))


@pytest.fixture
def stock_resolver():
    """Takes the place of the only code that could look a TPU up."""
    with mock.patch.object(tpu.Resolver, "__init__", return_value=None) as initialize:
        yield initialize


@pytest.mark.parametrize("name", [None, "", b"", [], [""]], ids=repr)
def test_a_resolver_without_a_name_looks_nothing_up(name, stock_resolver, monkeypatch, caplog):
    monkeypatch.setenv("TPU_NAME", "from-the-environment")
    resolver = tpu.Resolver(tpu=name, zone="zone", project="project")
    assert not stock_resolver.called
    assert (resolver.master(), resolver.get_master(), bool(resolver)) == ("", "", False)
    assert not resolver.cluster_spec()
    assert "TPU_NAME is not used" in caplog.text


def test_a_config_with_that_resolver_trains_here(tmp_path, stock_resolver):
    trained = estimator(tmp_path, cluster=tpu.Resolver()).train(numbers, steps=2)
    assert trained.get_variable_value("total") == 3


def test_a_resolver_with_a_name_is_left_to_stock(stock_resolver, caplog):
    assert type(tpu.Resolver("name", zone="zone")) is tpu.Resolver
    stock_resolver.assert_called_once_with("name", zone="zone")
    assert "names the TPU 'name', and this host has none" in caplog.text


@pytest.mark.parametrize("named_by", ["cluster", "master"])
def test_an_estimator_with_a_named_tpu_is_left_to_stock(tmp_path, named_by):
    cluster = mock.Mock(**{"master.return_value": "", "cluster_spec.return_value": None})
    config = api.RunConfig(**{named_by: cluster if named_by == "cluster" else "an address"})
    with (
        mock.patch.object(api.TPUEstimator, "__init__", return_value=None) as initialize,
        mock.patch.object(api.TPUEstimator, "train") as train,
    ):
        api.TPUEstimator(adder, config=config, train_batch_size=8).train(numbers, steps=1)
    given = initialize.call_args.kwargs
    assert (given["model_fn"], given["config"], given["use_tpu"]) == (adder, config, True)
    train.assert_called_once_with(numbers, [], 1, None, None)


def test_a_mesh_on_a_real_tpu_is_left_to_stock(graph):
    simd = mtf.simd_mesh_impl.SimdMeshImpl
    impl = simd("all:2", "", device_assignment=mock.Mock())
    assert type(impl) is simd
    with tpu.tpu_function.tpu_shard_context(2):
        assert type(simd("all:2", "")) is simd
        assert tf.tpu.cross_replica_sum(tf.ones([])).op.type == "CrossReplicaSum"
    model = mtf.Graph()
    assert not isinstance(mtf.Lowering(model, {mtf.Mesh(model, "mesh"): impl}), meshipu.Lowering)


def test_a_summary_in_the_metrics_is_written_once_for_each_batch(tmp_path):
    def metrics(x):
        with tf.compat.v2.summary.create_file_writer(str(tmp_path / "logs")).as_default():
            written = tf.compat.v2.summary.write("first", x[0], step=0)
        with tf.control_dependencies([written]):
            return {"mean": tf.metrics.mean(x)}

    def model_fn(features, labels, mode, params):
        spec = adder(features, labels, mode, params)
        return spec._replace(host_call=None, eval_metrics=mode == "eval" and (metrics, [features]))

    estimator(tmp_path / "run").train(numbers, steps=1)
    scores = estimator(tmp_path / "run", model_fn).evaluate(functools.partial(numbers, count=3))
    (path,) = (tmp_path / "logs").iterdir()
    values = [x for event in tf.train.summary_iterator(str(path)) for x in event.summary.value]
    assert (scores["mean"], [tf.make_ndarray(x.tensor) for x in values]) == (2, [1, 2, 3])
