"""Sparse layers in loops, under replicas and in pipelines, against a masked dense matrix."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.sparse import layers, optimizers, sparse_training
from tests.ipu.running import compiled, configure, infeed_of, started
from tests.ipu.sparse.building import MaskedDense, move_on_host, random_layer

Momentum = optimizers.SparseOptimizer(tf.train.MomentumOptimizer)
RATE, MOMENTUM, MOVED, RUNS = 0.002, 0.9, 3, 3


def data(count, *sizes):
    rng = np.random.default_rng(2)
    return [rng.normal(size=(count, 5, size)).astype(np.float32) for size in sizes]


def every(period):
    """Whether this is the last of `period` iterations, by a counter in a variable."""
    counter = tf.get_variable("counter", [], tf.int32, tf.zeros_initializer(), trainable=False)
    return tf.equal(tf.assign_add(counter, 1) % period, 0)


def dense_gradients(oracles, x, targets):
    first, second = (oracle.w for oracle in oracles)
    hidden = np.maximum(x @ first, 0)
    error = hidden @ second - targets
    return [x.T @ (error @ second.T * (hidden > 0)), hidden.T @ error]


def two_layers():
    return [
        random_layer(24, 32, 0.5, 8, "first", relu=True),
        random_layer(32, 6, 0.2, 1, "second"),
    ]


def train_and_compare(network, program, infeed, outfeed, batches, replicas):
    """`batches` are x and targets, each `[run, update, micro-batch, replica, ...]`."""
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        write = [[layer.update_sparsity_op(), layer.update_slots_op()] for layer in network]
    oracles = [MaskedDense(layer, RATE, MOMENTUM) for layer in network]
    dequeue, session = outfeed.dequeue(), started(infeed)
    for run in zip(*batches):
        session.run(program)
        for update in zip(*run):
            gradients = [
                [dense_gradients(oracles, *batch) for batch in zip(*micro_batch)]
                for micro_batch in zip(*update)
            ]
            for number, oracle in enumerate(oracles):
                oracle.step(sum(g[number] for part in gradients for g in part) / replicas)
        found = session.run(dequeue)
        assert {len(entries) for entries in found.values()} == {1}
        entry = {key: x[0] if replicas > 1 else x for key, x in found.items()}
        assert len(entry) == 6
        for number, (layer, oracle) in enumerate(zip(network, oracles)):
            values, gradient = entry[layer.get_values_var().name], entry[f"{layer.name}/grad_w"]
            assert (values == values[0]).all()
            slots = {name: entry[name][0] for name in layer.sparse_slots}
            layer.sync_internal_representation({"values": values[0]}, slots)
            np.testing.assert_allclose(layer.extract_dense(), oracle.w, atol=1e-4)
            last = np.array([g[number] for g in gradients[-1]])
            np.testing.assert_allclose(gradient, last, atol=2e-3)
            move_on_host(layer, gradient.mean(0), MOVED)
            oracle.move(last.mean(0), MOVED)
            np.testing.assert_array_equal(layer.extract_mask(), oracle.mask)
        session.run(write, network[0].feed_dict() | network[1].feed_dict())


def feeds(updates, micro_batches, replicas):
    arrays = data(RUNS * updates * micro_batches * replicas, 24, 6)
    batches = [x.reshape(RUNS, updates, micro_batches, replicas, 5, -1) for x in arrays]
    return infeed_of(*arrays), ipu.ipu_outfeed_queue.IPUOutfeedQueue(), batches


def optimizer_for(network, due, outfeed):
    optimizer = Momentum(
        RATE,
        MOMENTUM,
        sparse_layers=network,
        dense_gradient_condition=due,
        prune_and_grow_outfeed=outfeed,
    )
    return ipu.optimizers.CrossReplicaOptimizer(optimizer)


@pytest.mark.parametrize(
    ("replicas", "micro_batches", "shards"), [(1, 1, 1), (3, 1, 1), (2, 2, 1), (2, 1, 2)]
)
def test_a_loop(replicas, micro_batches, shards):
    configure(replicas * shards)
    network, (infeed, outfeed, batches) = two_layers(), feeds(2, micro_batches, replicas)

    def body(x, targets):
        due = every(2 * micro_batches)
        for number, layer in enumerate(network):
            with ipu.scopes.ipu_shard(number % shards):
                x = layer(x, due)
        optimizer = optimizer_for(network, due, outfeed)
        if micro_batches > 1:
            optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(optimizer, micro_batches)
        return optimizer.minimize(tf.nn.l2_loss(x - targets))

    program = compiled(lambda: ipu.loops.repeat(2 * micro_batches, body, [], infeed))
    train_and_compare(network, program, infeed, outfeed, batches, replicas)


@pytest.mark.parametrize(
    ("schedule", "replicas", "recompute"),
    [("Grouped", 1, False), ("Interleaved", 2, True), ("Sequential", 1, False)],
)
def test_a_pipeline(schedule, replicas, recompute):
    configure(2 * replicas, recompute)
    network, (infeed, outfeed, batches) = two_layers(), feeds(2, 4, replicas)

    def first(x, targets):
        due = every(8)
        return network[0](x, due), targets, due

    def second(hidden, targets, due):
        return tf.nn.l2_loss(network[1](hidden, due) - targets), due

    def optimize(loss, due):
        optimizer = optimizer_for(network, due, outfeed)
        return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    program = compiled(
        lambda: ipu.pipelining_ops.pipeline(
            [first, second],
            gradient_accumulation_count=4,
            repeat_count=2,
            infeed_queue=infeed,
            outfeed_queue=ipu.ipu_outfeed_queue.IPUOutfeedQueue(),
            optimizer_function=optimize,
            pipeline_schedule=ipu.pipelining_ops.PipelineSchedule[schedule],
        )
    )
    train_and_compare(network, program, infeed, outfeed, batches, replicas)


def test_replicas_that_prune_and_grow_in_the_step_keep_one_pattern():
    configure(2)
    layer, (xs, targets) = random_layer(), data(12, 12, 8)
    infeed, outfeed = infeed_of(xs, targets), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    oracle = MaskedDense(layer, RATE, MOMENTUM)

    def body(x, y):
        due = every(2)
        optimizer = Momentum(RATE, MOMENTUM, sparse_layers=[layer])
        loss = tf.nn.l2_loss(layer(x, due) - y)

        def move():
            gradient = ipu.cross_replica_ops.cross_replica_sum(optimizer.dense_gradient(layer))
            return sparse_training.prune_and_grow_op(layer, MOVED, gradient)

        with tf.control_dependencies(
            [ipu.optimizers.CrossReplicaOptimizer(optimizer).minimize(loss)]
        ):
            moved = tf.cond(due, move, tf.no_op)
        with tf.control_dependencies([moved]):
            return outfeed.enqueue(layer(tf.eye(12)))

    program = compiled(lambda: ipu.loops.repeat(6, body, [], infeed))
    session = started(infeed)
    session.run(program)
    matrices = session.run(outfeed.dequeue())
    for step, (x, y) in enumerate(zip(xs.reshape(6, 10, 12), targets.reshape(6, 10, 8))):
        gradient = x.T @ (x @ oracle.w - y) / 2
        oracle.step(gradient)
        if step % 2:
            oracle.move(gradient, MOVED)
        np.testing.assert_allclose(matrices[step], [oracle.w, oracle.w], atol=1e-5)


def test_the_earlier_layer_with_an_outfeed_of_the_program_s_own():
    rng, (xs, targets) = np.random.default_rng(0), data(6, 12, 8)
    layer = layers.SparseFcLayer.from_random_generator(8, [5, 12], 0.3, 0.1, rng.standard_normal, 1)
    infeed, outfeed = infeed_of(xs, targets), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    oracle = MaskedDense(layer, RATE, MOMENTUM)

    def body(x, y):
        due = every(3)
        with tf.variable_scope("mine", reuse=tf.AUTO_REUSE):
            loss = tf.nn.l2_loss(layer(x, due) - y)
        optimizer = tf.train.MomentumOptimizer(RATE, MOMENTUM)
        update = optimizer.minimize(loss)
        layer.record_momentum_var(optimizer, "momentum")
        parts = layer.get_values_var(), layer.momentum_var, layer.get_dense_grad_w(loss)
        entry = [tf.convert_to_tensor(part) for part in parts]
        return tf.group(update, tf.cond(due, lambda: outfeed.enqueue(entry), tf.no_op))

    layer.create_placeholders(np.float32)
    program = compiled(lambda: ipu.loops.repeat(3, body, [], infeed))
    write, dequeue = [layer.update_sparsity_op(), layer.update_momentum_op()], outfeed.dequeue()
    assert layer.get_values_var().name == "mine/nz_values:0"
    session = started(infeed)
    for run in (range(3), range(3, 6)):
        session.run(program)
        for step in run:
            oracle.step(gradient := xs[step].T @ (xs[step] @ oracle.w - targets[step]))
        (values,), (momentum,), (found,) = session.run(dequeue)
        np.testing.assert_allclose(found, [gradient], atol=1e-4)
        layer.sync_internal_data(values, momentum)
        rows, columns, velocity = layer.extract_momentum_triplets()
        np.testing.assert_allclose(velocity, oracle.velocity[rows, columns], atol=1e-4)
        moved = move_on_host(layer, found, layer.get_max_prune_count())
        layer.update_momentum_from_triplets(*moved["gs"].values())
        session.run(write, layer.feed_dict())
        oracle.move(gradient, 3)
        np.testing.assert_allclose(layer.extract_dense(), oracle.w, atol=1e-5)
