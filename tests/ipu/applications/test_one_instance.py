"""PopDist, Horovod and the strategies for several processes, in the only process."""

import importlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.compat.internals.graphs import eagerly
from meshipu.errors import UserError
from meshipu.ipu.distributed.ipu_horovod_strategy import IPUHorovodStrategy
from meshipu.ipu.distributed.popdist_strategy import PopDistStrategy
from tests.ipu.keras.models import fit_four, one_weight
from tests.ipu.running import configure, infeed_of, started

RNG = np.random.default_rng(0)


def multi_worker(workers=1, **options):
    cluster = tf.train.ClusterSpec({"worker": ["localhost:0"] * workers})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster)
    return ipu.ipu_multi_worker_strategy.IPUMultiWorkerStrategy(resolver, **options)


def test_popdist_reports_one_instance_and_configures_its_replica():
    popdist, fitting = map(importlib.import_module, ["popdist", "popdist.tensorflow"])
    assert not popdist.isPopdistEnvSet()
    assert (popdist.getNumInstances(), popdist.getInstanceIndex()) == (1, 0)
    assert [popdist.execute_on_instances({k}, abs, -3) for k in (0, 1)] == [3, None]
    for config, count in (ipu.config.IPUConfig(), 2), (ipu.utils.create_ipu_config(), 4):
        ipu.utils.configure_ipu_system(fitting.set_ipu_config(config, ipus_per_replica=count))
        assert ipu.utils.get_num_of_ipus_in_device("/device:IPU:0") == count


@pytest.mark.parametrize(
    "name",
    ["horovod.tensorflow", "tensorflow.python.ipu.horovod", "tensorflow.python.ipu.distributed"],
)
def test_collectives_over_one_process_give_its_own_values(name):
    hvd, x = importlib.import_module(name), RNG.normal(size=[2, 3])
    hvd.init()
    assert (hvd.size(), hvd.rank(), hvd.local_size(), hvd.local_rank()) == (1, 0, 1, 0)
    results = hvd.allreduce(x, op=hvd.Sum), hvd.allgather(x), hvd.broadcast(x, root_rank=0)
    np.testing.assert_array_equal(tf.Session().run(results), [x] * 3)
    with pytest.raises(UserError, match="only process has the rank 0"):
        hvd.broadcast(x, root_rank=1)


def test_a_horovod_program_trains_and_options_that_change_numbers_are_refused():
    hvd, w = importlib.import_module("horovod.tensorflow"), tf.Variable(3.0)
    plain = tf.train.GradientDescentOptimizer(0.25)
    train = hvd.DistributedOptimizer(plain, compression=hvd.Compression.none).minimize(w * w)
    with tf.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(0)]) as session:
        session.run(train)
        assert session.run(w) == 1.5
    with pytest.raises(UserError, match="backward_passes_per_step"):
        hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    with pytest.raises(UserError, match="prescale_factor"):
        hvd.allreduce(w, prescale_factor=2.0)


def test_a_keras_program_trains_with_horovod_and_trace_points(monkeypatch):
    hvd, pvti = map(importlib.import_module, ["horovod.tensorflow.keras", "libpvti"])
    channel = pvti.createTraceChannel("training")
    own = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
    with eagerly(), pvti.Tracepoint(channel, "fit"):
        model = one_weight(hvd.size())
        model.compile(hvd.DistributedOptimizer(model.optimizer), "mse")
        pvti.instrument_fn(channel)(fit_four)(model, callbacks=own)
        assert model.get_weights()[0].item() == pytest.approx(0.98 * 0.92 * 0.82 * 0.68)
    monkeypatch.setenv("PVTI_OPTIONS", '{"enable": "true"}')
    with pytest.raises(NotImplementedError, match="PVTI_OPTIONS"):
        pvti.createTraceChannel("training")


@pytest.mark.parametrize("variable", ["POPDIST_NUM_INSTANCES", "OMPI_COMM_WORLD_SIZE"])
def test_processes_that_would_each_train_alone_are_refused(variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    for ask in (
        importlib.import_module("popdist").isPopdistEnvSet,
        ipu.horovod.rank,
        PopDistStrategy,
    ):
        with pytest.raises(UserError, match=f"{variable} is 4"):
            ask()


def test_a_second_worker_is_refused():
    with pytest.raises(UserError, match="runs one worker"):
        multi_worker(2)


@pytest.mark.parametrize(
    ("make", "wrap", "share"),
    [
        (PopDistStrategy, lambda x: x, [1, 1]),
        (lambda: PopDistStrategy(add_ipu_cross_replica_reductions=False), lambda x: x, [1, 0]),
        (IPUHorovodStrategy, ipu.optimizers.CrossReplicaOptimizer, [0.5, 0.5]),
        (lambda: multi_worker(variables_on_host=True), lambda x: x, [1, 0]),
        (
            multi_worker,
            lambda x: ipu.optimizers.CrossReplicaGradientAccumulationOptimizerV2(x, 1),
            [0.5, 0.5],
        ),
    ],
)
def test_a_strategy_trains_with_each_replicas_share_of_the_gradient(make, wrap, share):
    configure(2)
    start, ids = RNG.normal(size=[5, 3]), RNG.integers(0, 5, [6, 4])

    def body(ids):
        w = tf.get_variable("w", initializer=start)
        optimizer = wrap(tf.train.MomentumOptimizer(0.1, 0.0))
        return tf.group(optimizer.minimize(tf.nn.l2_loss(tf.gather(w, ids)), step))

    with (strategy := make()).scope():
        step, infeed = tf.train.create_global_step(), infeed_of(ids)
        train = strategy.experimental_run_v2(
            ipu.ipu_compiler.compile, [lambda: ipu.loops.repeat(3, body, [], infeed)]
        )
        session = started(infeed)
        session.run(train)
    expected = start
    for counts in np.eye(5)[ids].sum(1).reshape(3, 2, 5):
        expected = expected * (1 - 0.1 * (share @ counts))[:, None]
    np.testing.assert_allclose(session.run(tf.trainable_variables()[0]), expected, rtol=1e-6)
    assert (session.run(step), strategy.num_replicas_in_sync) == (3, 1)


@pytest.mark.parametrize(("joins", "replicas_summed"), [(True, 2), (False, 1)])
def test_the_popdist_strategy_runs_eager_programs(joins, replicas_summed):
    configure(2)
    start, x = RNG.normal(size=[2, 4]).astype(np.float32)
    with eagerly(), (strategy := PopDistStrategy(add_ipu_cross_replica_reductions=joins)).scope():
        w, optimizer = tf.compat.v2.Variable(start), tf.train.GradientDescentOptimizer(0.1)

        @tf.function
        def step(x):
            optimizer.apply_gradients([(x, w)])
            return ipu.all_to_all_op.all_to_all(x, 0, 0, 2)

        np.testing.assert_array_equal(strategy.run(step, [tf.constant(x)]), [*x[:2], *x[:2]])
        np.testing.assert_allclose(w, start - 0.1 * replicas_summed * x, atol=1e-6)
        with pytest.raises(UserError, match="host embedding is part of a graph"):
            ipu.embedding_ops.create_host_embedding("table", [3, 2], tf.float32)
