import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu._translation import shortcuts
from tests.ipu.running import compiled, configure, infeed_of
from tests.runtime.made_up_gpus import as_a_session_sees, on_cpus, places, two_gpus  # noqa: F401

pytestmark = pytest.mark.usefixtures("two_gpus")
BOTH, HOST = {"GPU:0", "GPU:1"}, {"CPU:0"}


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def test_ops_without_a_gpu_kernel_go_to_the_host(graph):
    configure(2)
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def step(x):
        w = tf.get_variable("w", initializer=normal(3))
        count = tf.get_variable("count", [], tf.int32, tf.zeros_initializer(), trainable=False)
        loss = tf.reduce_sum(ipu.rand_ops.dropout(x, 0.5) * w)
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        train = tf.cond(loss > 0, lambda: optimizer.minimize(loss, count), tf.no_op)
        return tf.group(train), outfeed.enqueue(tf.as_string(loss))

    infeed = infeed_of(normal(4, 3))
    compiled(lambda: ipu.loops.repeat(2, step, [], infeed))
    outfeed.dequeue()
    definition = as_a_session_sees(graph)
    for op_type in ("PyFunc", "MutableHashTableV2", "AsString"):
        assert places(definition, op_type) == HOST
    assert places(definition, "VarHandleOp", "count") == HOST
    assert places(definition, "VarHandleOp", "w") == BOTH
    for op in graph.get_operations():
        if op.type == "_ReadVariablesOp":
            assert len(set(op.get_attr("dtypes"))) == 1
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


def test_no_gpu_adds_in_a_varying_order_and_the_step_is_tensorflows(graph):
    def step():
        table = tf.get_variable("table", initializer=normal(5, 12), use_resource=True)
        bias = tf.get_variable("bias", initializer=normal(3), use_resource=True)
        images = tf.reshape(tf.gather(table, [4, 1, 4, 0]), [4, 2, 2, 3])
        images = tf.image.resize_bilinear(tf.nn.bias_add(images, bias), [3, 5])
        logits = tf.reduce_mean(tf.sin(images), [1, 2])
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[0, 2, 1, 2], logits=logits)
        return tf.train.GradientDescentOptimizer(0.5).minimize(loss)

    with tf.Graph().as_default(), tf.Session() as session:
        train = step()
        session.run(tf.global_variables_initializer())
        session.run(train)
        expected = session.run(tf.trainable_variables())

    configure(2)
    done = tf.group(compiled(step))
    start, after = tf.global_variables_initializer(), [x + 0 for x in tf.trainable_variables()]
    definition = as_a_session_sees(graph)
    varying = {"BiasAddGrad", "ResizeBilinearGrad", "ResourceScatterAdd"}
    varying.add("SparseSoftmaxCrossEntropyWithLogits")
    functions = [node for x in definition.library.function for node in x.node_def]
    assert not varying & {node.op for node in functions}
    assert set().union(*(places(definition, op_type) for op_type in varying)) == HOST
    assert places(definition, "VarHandleOp", "table") == HOST
    assert places(definition, "VarHandleOp", "bias") == BOTH
    with on_cpus(definition) as session:
        session.run(start.name)
        session.run(done.name)
        for ours, theirs in zip(session.run([x.name for x in after]), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_repeatable_forms_equal_the_kernels():
    logits, shares = normal(4, 3), np.abs(normal(4, 3))
    masked = np.where(np.eye(4, 3, 1), -np.inf, logits).astype(np.float32)
    raw = tf.raw_ops
    sparse = raw.SparseSoftmaxCrossEntropyWithLogits
    ops = [
        raw.BiasAddGrad(out_backprop=normal(2, 3, 4, 5)).op,
        raw.BiasAddGrad(out_backprop=normal(2, 3, 4, 5), data_format="NCHW").op,
        raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=shares)[0].op,
        sparse(features=masked, labels=[0, 1, 2, 2])[0].op,
    ]
    wrong = sparse(features=logits, labels=[0, 3, -1, 2])[0].op
    with tf.Session() as session:
        for op in ops:
            ours = session.run(shortcuts.for_op(op, on_gpu=True)(*op.inputs))
            for x, expected in zip(ours, session.run(op.outputs), strict=True):
                np.testing.assert_allclose(x, expected, atol=1e-5)
        losses, _ = session.run(shortcuts.for_op(wrong, on_gpu=True)(*wrong.inputs))
    assert np.isnan(losses).tolist() == [False, True, True, False]
