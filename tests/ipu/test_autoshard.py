"""Where the cuts fall. test_patterns.py runs the sharded programs."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu.ipu import sharding
from meshipu.ipu._core.tags import tagging
from meshipu.ipu.autoshard import automatic_sharding, ipu_autoshard


@pytest.fixture(autouse=True)
def on_ipu(graph):
    with tf.device("/device:IPU:0"):
        yield


def shard(name):
    (index,) = sharding.get_sharding(tf.get_default_graph().get_operation_by_name(name))
    return index


def chain(widths, batch=3):
    inputs = x = tf.placeholder(tf.float32, [batch, widths[0]], "x")
    for n, shape in enumerate(itertools.pairwise(widths)):
        x = tf.matmul(x, tf.get_variable(f"w{n}", shape, use_resource=True), name=f"product{n}")
        x = tf.tanh(x, f"tanh{n}")
    return inputs, tf.reduce_sum(x, name="loss")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("optimizer", "slots"), [("GradientDescent", 0), ("Adam", 2)])
def test_the_cut_is_the_best_of_all(graph, seed, optimizer, slots):
    rng = np.random.default_rng(seed)
    widths, batch, shards = rng.integers(1, 30, 6).tolist(), int(rng.integers(1, 40)), 2 + seed % 3
    inputs, loss = chain(widths, batch)
    getattr(tf.train, f"{optimizer}Optimizer")(0.1).minimize(loss)
    automatic_sharding(shards, inputs, loss)

    # Gradients read the input and each tanh, but no product.
    costs = {"x": batch * widths[0]}
    for n, (rows, columns) in enumerate(itertools.pairwise(widths)):
        costs |= {f"product{n}": rows * columns * (1 + slots), f"tanh{n}": batch * columns}
    costs["loss"] = 0

    def rank(places):
        totals = np.bincount(places, list(costs.values()))
        return totals.max(), (totals**2).sum()

    splits = itertools.combinations(range(1, len(costs)), shards - 1)
    everything = [[sum(cut <= n for cut in cuts) for n in range(len(costs))] for cuts in splits]
    assert [shard(name) for name in costs] == min(everything, key=rank)
    for n in range(5):
        followers = [f"w{n}", f"w{n}/Assign", f"gradients/product{n}_grad/MatMul_1"]
        followers += [f"{optimizer}/update_w{n}/ResourceApply{optimizer}"]
        followers += [f"w{n}/Adam", f"w{n}/Adam_1"][:slots]
        assert {shard(name) for name in followers} == {shard(f"product{n}")}
    assert all(sharding.has_attr(op, "_XlaSharding") for op in graph.get_operations() if op.device)


def test_a_filter_forbids_cuts():
    inputs, loss = chain([9, 9, 9, 9])
    automatic_sharding(2, inputs, loss, lambda edge: edge != ("product2", "tanh2"))
    assert [shard("product2"), shard("tanh2")] == [0, 1]


def test_clipping_all_gradients_together_rules_out_no_cut():
    inputs, loss = chain([9, 9, 9])
    weights = tf.trainable_variables()
    decayed = [g + 0.1 * w for g, w in zip(tf.gradients(loss, weights), weights)]
    tf.clip_by_global_norm(decayed, 1.0)
    automatic_sharding(2, inputs, loss)
    assert [shard("w0"), shard("w1")] == [0, 1]


def test_a_residual_block_is_cut_before_only_in_frozen_inference():
    x = tf.placeholder(tf.float32, [1, 4], "x")
    y = tf.add(x, tf.matmul(x, tf.ones([4, 4]), name="product"), "sum")
    with pytest.raises(ValueError, match=r"fewer subgraphs \(1\) than available shards \(2\)"):
        automatic_sharding(2, x, y)
    automatic_sharding(2, x, y, frozen_inference=True)
    assert [shard("x"), shard("product"), shard("sum")] == [0, 1, 1]


def test_frozen_inference_balances_constants():
    inputs = x = tf.placeholder(tf.float32, [1, 50], "x")
    for n, shape in enumerate([(50, 20), (20, 20), (20, 20), (20, 10)]):
        x = tf.matmul(x, np.ones(shape, np.float32), name=f"product{n}")
    automatic_sharding(2, inputs, x, frozen_inference=True)
    assert [shard(f"product{n}") for n in range(4)] == [0, 1, 1, 1]


def test_marking_overrides_misleading_names(graph):
    with ipu_autoshard(), tf.name_scope("gradients"):
        inputs, loss = chain([9, 9, 9])
        forward = graph.get_operations()
        assert not graph.get_collection(sharding._IPU_AUTOSHARD)
    tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    automatic_sharding(2, inputs, loss)
    assert graph.get_collection(sharding._IPU_AUTOSHARD) == forward
    assert [shard("w0"), shard("w1")] == [0, 1]


def test_tags_spread_through_colocation(graph):
    with tagging([3]):
        tagged = tf.constant(1.0)
    plain = tf.constant(2.0)
    with tf.colocate_with(tagged):
        beside = -plain
    with tf.colocate_with(plain), tf.control_dependencies([beside]):
        fed = -tagged
    sharding.propagate_sharding(graph)
    assert [sharding.get_sharding(x.op) for x in (plain, beside, fed)] == [None, [3], [3]]
    assert sharding.get_shard_from_colocation(beside.op) == tagged.op.get_attr("_XlaSharding")
    assert sharding.dependencies([fed.op]) == set(graph.get_operations())


def test_mistakes():
    with tf.device("cpu"):
        on_host = tf.zeros([]) + 1
    with pytest.raises(ValueError, match="No ops placed on IPU device to shard"):
        automatic_sharding(2, on_host, on_host)
    inputs, loss = chain([2, 2])
    with pytest.raises(ValueError, match="does not depend on input_ts"):
        automatic_sharding(2, on_host, loss)
    with pytest.raises(ValueError, match="loss_ts must be computed by the forward pass"):
        automatic_sharding(2, inputs, on_host)
    with pytest.raises(TypeError, match="loss_ts must be one tensor"):
        automatic_sharding(2, inputs, [loss])
