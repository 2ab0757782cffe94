import gc
import runpy
import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf

from meshipu import ipu
from meshipu.compat.internals.graphs import find_function
from meshipu.ipu._tracing import binding
from tests.ipu.running import configure
from tests.test_manual import blocks

RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(size=[16, 5, 3])), np.float32(RNG.normal(size=[16, 5, 2]))
W1, W2 = np.float32(RNG.normal(size=[3, 4])), np.float32(RNG.normal(size=[4, 2]))
Outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue
CALL = "StatefulPartitionedCall"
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
    sums = [op for op in graph.get_operations() if "all_reduce" in op.name and op.type == CALL]
    assert [len(op.inputs) for op in sums] == ([2 * replicas] if replicas > 1 else [])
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


def test_reading_rows_is_no_write_but_assigning_a_variable_to_itself_is(strategy):
    configure(2)
    table, outfeed = tf.Variable(tf.zeros([3])), Outfeed()

    @tf.function
    def add():
        own = tf.cast(ipu.replication_ops.replication_index(), tf.float32)
        outfeed.enqueue(table.assign_add([own + 1] * 3)[0])

    for between in (
        lambda: tf.gather(table, [1]),
        tf.function(lambda: tf.nn.embedding_lookup(table, [1])),
        lambda: table.assign(table),
        lambda: (tf.gather(table, [1]), table.assign(table.numpy())),
        lambda: None,
    ):
        strategy.run(add)
        between()
    assert outfeed.dequeue().numpy().tolist() == [[1, 2], [2, 4], [3, 6], [4, 5], [5, 6]]


def test_keras_and_tensorflow_iterate_on_the_host_inside_the_scope(strategy):
    layer = tf.keras.layers.Normalization()
    layer.adapt(X, batch_size=5)  # The last batch is partial, which no infeed takes.
    np.testing.assert_allclose(np.ravel(layer.mean), X.mean((0, 1)), atol=1e-6)
    np.testing.assert_array_equal(list(rows(X).as_numpy_iterator()), X)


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


def test_shards_hold_their_variables_and_gradients(strategy, emitted):
    configure(2)
    w1, w2, optimizer = tf.Variable(W1), tf.Variable(W2), OPTIMIZERS["legacy"]()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            with ipu.scopes.ipu_shard(0):
                hidden = tf.tanh(x @ w1)
            with ipu.scopes.ipu_shard(1):
                loss = tf.reduce_mean((hidden @ w2 - y) ** 2)
        optimizer.minimize(loss, [w1, w2], tape=tape)
        return loss

    results = [strategy.run(step, batch) for batch in zip(X, Y)]
    weights, losses = oracle(1)
    np.testing.assert_allclose(results, losses, rtol=1e-5)
    np.testing.assert_allclose(w2, weights[1], atol=1e-5)
    assert [numbers(strategy.extended.devices_of(w)) for w in (w1, w2)] == [[0], [1]]
    (graph,) = emitted
    assert (devices_of(graph, "TanhGrad"), devices_of(graph, "Mean")) == ([0], [1])
    w2.assign(0 * W2)
    np.testing.assert_allclose(strategy.run(step, (X[0], Y[0])), np.mean(Y[0] ** 2), rtol=1e-5)


def test_only_new_types_and_python_values_make_a_new_program(strategy, emitted):
    scaled = tf.function(lambda iterator, x, factor: (next(iterator) * x * factor, None))

    def run(start, x, factor):
        return strategy.run(scaled, [iter(rows([start])), tf.constant(x), factor])[0].numpy()

    assert [run(2.0, 3.0, 1), run(5.0, 7.0, 1), len(emitted)] == [6, 35, 1]
    assert [run(2.0, 3.0, 2), run(2.0, [4.0], 2), len(emitted)] == [12, [16], 3]


@pytest.mark.full
def test_a_program_goes_with_its_function(strategy, emitted):
    strategy.run(tf.function(lambda x: x + 1), [tf.ones(2)])
    graph = weakref.ref(emitted.pop())
    gc.collect()
    gc.collect()
    assert graph() is None


def test_the_end_of_the_data_keeps_the_finished_iterations(strategy):
    configure(4)
    total = tf.Variable(0.0)

    @tf.function
    def add(iterator):
        for _ in tf.range(9):
            x = next(iterator)
            with ipu.scopes.ipu_shard(1):
                total.assign_add(strategy.extended.reduce_to("mean", x, x))

    @tf.function
    def program(iterator):
        tf.distribute.get_replica_context().merge_call(lambda _: add(iterator))

    with pytest.raises(tf.errors.OutOfRangeError):
        strategy.run(program, [iter(rows([1.0, 2.0, 3.0, 5.0, 100.0]))])
    assert total.numpy() == 1.5 + 4
    assert strategy.reduce("sum", total + 0, axis=None) == 5.5


def test_random_numbers_are_new_each_time_and_follow_the_seeds(strategy):
    configure(2)
    outfeed = Outfeed()

    @tf.function
    def draw():
        for _ in tf.range(2):
            outfeed.enqueue(tf.random.uniform([]))

    def two_runs(seed):
        seed(3)
        strategy.run(draw)
        strategy.run(draw)
        return np.ravel(outfeed.dequeue()).tolist()

    assert len(set(two_runs(lambda _: tf.random.set_seed(None)))) == 8
    for seed in tf.random.set_seed, ipu.utils.reset_ipu_seed:
        first = two_runs(seed)
        assert len(set(first)) == 8 and two_runs(seed) == first
    tf.random.set_seed(None)


@pytest.mark.timeout(60)
def test_another_thread_reads_an_outfeed_before_and_during_a_run(strategy):
    outfeed, newest, seen = Outfeed(), Outfeed(ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST), []
    asked, halfway = threading.Event(), threading.Event()

    def read():
        seen.append(outfeed.dequeue())
        asked.set()
        while len(seen) < 3:
            seen.extend(x.numpy() for x in outfeed)
        halfway.set()

    def data():
        yield from (0, 1)
        yield 2 if halfway.wait(30) else -1

    @tf.function
    def program(iterator):
        for _ in tf.range(3):
            x = next(iterator)
            outfeed.enqueue(x)
            newest.enqueue({"twice": 2 * x})

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    asked.wait()
    spec = tf.TensorSpec([], tf.int32)
    strategy.run(program, [iter(tf.data.Dataset.from_generator(data, output_signature=spec))])
    reader.join()
    assert (seen, outfeed.dequeue().numpy().tolist()) == ([[], 0, 1], [2])
    assert newest.dequeue() == {"twice": 4}


def test_every_kind_of_function_runs(strategy):
    configure(2)
    made = []

    def total(x):
        if not made:
            made.append(tf.Variable(tf.ones([])))
        return ipu.cross_replica_ops.cross_replica_sum(x * made[0].assign_add(1))

    one = tf.constant(1.0)
    assert strategy.run(tf.function(total), [one]) == 4
    assert strategy.run(tf.function(total).get_concrete_function(one), [one]) == 6
    assert tf.function(lambda x: [made[0].assign(9), strategy.run(total, [x])][1])(one) == 20

    @tf.function
    def inner_data(dataset, total=0):
        for x in dataset:
            total += x
        return total

    assert strategy.run(inner_data, [rows([1, 2, 4])]) == 7


def test_in_a_graph_it_makes_a_program_for_a_session():
    configure(2)
    with tf.Graph().as_default():
        strategy = ipu.ipu_strategy.IPUStrategy(enable_keras_extensions=False)
        with strategy.scope():
            w, optimizer = tf.Variable(3.0), tf.compat.v1.train.MomentumOptimizer(0.25, 0.5)
            step = strategy.run(lambda: {"before": w * 1, "op": optimizer.minimize(w * w)})
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            assert [session.run(step)["before"], session.run(w)] == [3, 0]


@pytest.mark.full
def test_float16_trains_with_a_loss_scale(strategy):
    configure(2)
    layer = tf.keras.layers.Dense(1, None, False, "ones", dtype="mixed_float16")
    optimizer = tf.keras.mixed_precision.LossScaleOptimizer(OPTIMIZERS["legacy"](), True, 4, 1)

    @tf.function
    def step(iterator):
        optimizer.minimize(lambda: layer(next(iterator)), lambda: layer.trainable_variables)

    iterator = iter(rows(np.float32([1, 60000, 1, 2]).reshape(4, 1, 1)))
    strategy.run(step, [iterator])
    assert (layer.kernel.numpy(), optimizer.loss_scale) == (1, 2)
    strategy.run(step, [iterator])
    np.testing.assert_allclose(layer.kernel, [[0.97]])


def test_an_index_out_of_range_on_any_replica_stops_the_run(strategy):
    configure(2)
    table = tf.Variable(W1)
    look_up = tf.function(lambda iterator: tf.gather(table, next(iterator)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"out of range for the 3 rows.*\[7\]"):
        strategy.run(look_up, [iter(rows([0, 7]))])


def test_the_example_runs(tmp_path):
    # AutoGraph needs the source.
    first, _, example = blocks("docs/ipu.md", "python")
    (tmp_path / "example.py").write_text(first.partition("def run")[0] + example)
    assert "assert " in example
    runpy.run_path(str(tmp_path / "example.py"))


def test_iterators_are_stock_elsewhere(strategy):
    with pytest.raises(RuntimeError, match="in eager mode is not supported"):
        next(iter(rows([1])))
    found = []
    thread = threading.Thread(target=lambda: found.extend(rows([1, 2])))
    thread.start()
    thread.join()
    assert found == [1, 2]


def test_stock_iterators_can_be_asked_for():
    strategy = ipu.ipu_strategy.IPUStrategy(enable_dataset_iterators=False)
    with strategy.scope():
        iterator = iter(rows([1, 2]))
        assert [next(iterator), strategy.run(tf.function(lambda: next(iterator)))] == [1, 2]


def used_after_its_loop():
    inside = []
    ipu.loops.repeat(2, lambda x: inside.append(x + 1) or x, [0])
    return inside[0]


def enqueues_two_kinds():
    outfeed = Outfeed()
    outfeed.enqueue(1)
    outfeed.enqueue([1.0, 2.0])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda run: run(lambda: 1), ValueError, "does not support eager"),
        (lambda run: run(tf.function(abs), tf.ones(1)), ValueError, "list or a tuple"),
        (lambda run: run(tf.function(lambda x: 1), [np.ones(2)]), TypeError, "float64 argument"),
        (lambda run: run(tf.function(lambda: np.ones(2))), TypeError, "float64 result"),
        (lambda run: run(tf.function(used_after_its_loop)), ValueError, "after the loop"),
        (lambda run: run(tf.function(enqueues_two_kinds)), ValueError, "second queue"),
        (lambda _: iter(rows([1, 2, 3]).batch(2)), ValueError, "drop_remainder"),
        (lambda _: iter(rows([1])).get_next_as_optional(), NotImplementedError, "tf.range"),
        (lambda _: Outfeed().dequeue(), ValueError, "has not been enqueued"),
        (lambda _: Outfeed().enqueue(1), ValueError, "IPUStrategy.run"),
        (lambda _: ipu.ipu_strategy.IPUStrategy("gpu:0"), ValueError, "not an IPU device"),
        (
            lambda _: tf.function(lambda: ipu.cross_replica_ops.cross_replica_sum(1.0))(),
            tf.errors.InvalidArgumentError,
            "outside ipu_compiler.compile and IPUStrategy.run",
        ),
    ],
)
def test_mistakes_are_named(strategy, use, error, message):
    with pytest.raises(error, match=message):
        use(strategy.run)
