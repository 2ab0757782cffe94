import numpy as np
import pytest
import tensorflow as tf

from meshipu import ipu
from meshipu.ipu._tracing import binding
from tests.ipu.running import configure

RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(size=[16, 5, 3])), np.float32(RNG.normal(size=[16, 5, 2]))
W1, W2 = np.float32(RNG.normal(size=[3, 4])), np.float32(RNG.normal(size=[4, 2]))
Outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue
OPTIMIZERS = {
    "keras": lambda: tf.keras.optimizers.SGD(0.01, momentum=0.5),
    "legacy": lambda: tf.keras.optimizers.legacy.SGD(0.01, momentum=0.5),
    "v1": lambda: tf.compat.v1.train.MomentumOptimizer(0.01, 0.5),
}


def rows(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays if arrays[1:] else arrays[0])


def oracle(group):
    """The weights after an update from the summed gradients of each `group` batches, and losses."""
    weights, speeds, losses = [W1, W2], [0, 0], []
    for start in range(0, len(X), group):
        totals = [0, 0]
        for x, y in zip(X[start : start + group], Y[start : start + group]):
            hidden = np.tanh(x @ weights[0])
            error = hidden @ weights[1] - y
            losses.append(np.mean(error**2))
            back = 2 * error / error.size
            totals[0] += x.T @ (back @ weights[1].T * (1 - hidden**2))
            totals[1] += hidden.T @ back
        speeds = [0.5 * speed - 0.01 * total for speed, total in zip(speeds, totals)]
        weights = [w + speed for w, speed in zip(weights, speeds)]
    return weights, losses


def numbers(devices):
    return [int(device.rpartition(":")[2]) for device in devices]


@pytest.fixture
def emitted(monkeypatch):
    """The graph of each program that was built."""
    graphs, emit = [], binding.emit

    def spy(program, *args):
        graphs.append(program.region.graph)
        return emit(program, *args)

    monkeypatch.setattr(binding, "emit", spy)
    return graphs


def devices_of(graph, kind):
    """The devices that were given an op of some kind, alone or in a function."""
    from meshipu.compat.internals.graphs import find_function

    def holds(op):
        name = op.get_attr("f").name if op.type.endswith("PartitionedCall") else None
        nodes = find_function(graph, name).cached_definition.node_def if name else [op.node_def]
        return any(node.op.endswith(kind) for node in nodes)

    return sorted(
        set(numbers(op.device for op in graph.get_operations() if op.device and holds(op)))
    )


@pytest.mark.parametrize(
    ("replicas", "kind"), [(1, "keras"), (2, "keras"), (2, "legacy"), (4, "v1")]
)
def test_a_training_loop_sums_gradients_over_replicas(strategy, emitted, replicas, kind):
    configure(replicas)
    w1, w2, optimizer, outfeed = tf.Variable(W1), tf.Variable(W2), OPTIMIZERS[kind](), Outfeed()

    @tf.function(jit_compile=True)
    def train(iterator, steps, outfeed):
        for _ in tf.range(steps):
            x, y = next(iterator)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.tanh(x @ w1) @ w2 - y) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, [w1, w2]), [w1, w2]))
            outfeed.enqueue(loss)

    iterator = iter(rows(X, Y))
    for steps in (1, 16 // replicas - 1):
        assert strategy.run(train, args=(iterator, tf.constant(steps), outfeed)) is None
    weights, losses = oracle(replicas)
    np.testing.assert_allclose(w1, weights[0], atol=1e-5)
    np.testing.assert_allclose(w2, weights[1], atol=1e-5)
    np.testing.assert_allclose(np.ravel(outfeed.dequeue()), losses, rtol=1e-5)
    (graph,) = emitted
    assert devices_of(graph, "MatMul") == numbers(strategy.extended.devices_of(w1))
    assert devices_of(graph, "MatMul") == list(range(replicas))
    assert strategy.num_replicas_in_sync == 1


@pytest.mark.parametrize(("replicas", "kind"), [(1, "v1"), (2, "keras"), (1, "legacy")])
def test_a_pipeline_keeps_each_stage_on_its_own_device(strategy, emitted, replicas, kind):
    configure(2 * replicas)
    w1, w2, optimizer, outfeed = tf.Variable(W1), tf.Variable(W2), OPTIMIZERS[kind](), Outfeed()
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(rows(X, Y))
    mean = tf.keras.metrics.Mean()

    def last(hidden, y):
        loss = tf.reduce_mean((hidden @ w2 - y) ** 2)
        mean(loss)
        return loss

    @tf.function(jit_compile=True)
    def train():
        return ipu.pipelining_ops.pipeline(
            [lambda x, y: (tf.tanh(x @ w1), y), last],
            gradient_accumulation_count=4,
            repeat_count=2 // replicas,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=lambda x: ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, x),
        )

    strategy.run(train)
    strategy.run(train)
    weights, losses = oracle(4 * replicas)
    np.testing.assert_allclose(w1, weights[0], atol=1e-5)
    np.testing.assert_allclose(w2, weights[1], atol=1e-5)
    np.testing.assert_allclose(np.ravel(outfeed.dequeue()), losses, rtol=1e-5)
    np.testing.assert_allclose(mean.result(), np.mean(losses[::replicas]), rtol=1e-5)
    first, second = [0, 2][:replicas], [1, 3][:replicas]
    slots = [x for x in optimizer.variables() if x.shape == w2.shape]
    assert numbers(strategy.extended.devices_of(w1)) == first
    assert [numbers(strategy.extended.devices_of(x)) for x in (w2, *slots)] == [second] * 2
    (graph,) = emitted
    assert devices_of(graph, "Tanh") == devices_of(graph, "TanhGrad") == first
    assert devices_of(graph, "Mean") == second


def test_replicas_drift_until_the_host_writes(strategy):
    configure(2)
    total, table, outfeed = tf.Variable(0), tf.Variable(tf.zeros([3])), Outfeed()

    @tf.function
    def add():
        own = ipu.replication_ops.replication_index()
        table.scatter_add(tf.IndexedSlices([1.0], [own]))
        outfeed.enqueue((total.assign_add(own), tf.gather(table, 1)))

    strategy.run(add)
    assert (total.numpy(), table.numpy().tolist()) == (0, [1, 0, 0])
    strategy.run(add)
    total.assign(0)  # That is what replica 0 has already.
    strategy.run(add)
    tf.function(lambda: (total.assign_add(5), table.scatter_add(tf.IndexedSlices([7.0], [1]))))()
    strategy.run(add)
    totals, entries = outfeed.dequeue()
    assert totals.numpy().tolist() == [[0, 1], [0, 2], [0, 1], [5, 6]]
    assert entries.numpy().tolist() == [[0, 1], [0, 2], [0, 3], [7, 8]]


def test_repeat_runs_the_effects_of_its_body(strategy):
    configure(2)
    seen, outfeed = tf.Variable(0.0), Outfeed()
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(rows(np.arange(6, dtype=np.float32)))

    def body(total, x):
        seen.assign_add(x)
        outfeed.enqueue({"x": x})
        return total + ipu.cross_replica_ops.cross_replica_sum(x)

    @tf.function
    def program(start):
        seen.assign(100.0)
        return {"total": ipu.loops.repeat(3, body, [start], infeed), "seen": seen + 0}

    for _ in range(2):
        assert infeed.initializer is None
        result = strategy.run(program, kwargs={"start": np.float32(1)})
        assert {k: x.numpy() for k, x in result.items()} == {"total": 16, "seen": 106}
    assert next(outfeed)["x"].numpy().tolist() == [0, 1]
    assert outfeed.dequeue()["x"].numpy().tolist() == [[2, 3], [4, 5], [0, 1], [2, 3], [4, 5]]
    assert list(outfeed) == []
