"""Programs whose answer, on stock Mesh TensorFlow, depends on the layout or on thread timing."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

from meshipu import UserError, mtf
from tests.named.running import Model, dim, lower, normal, started

pytestmark = pytest.mark.conformance


def test_renaming_is_right_between_any_two_layouts_of_a_matrix():
    values, weights = normal(4, 6), normal(4, 6, seed=1)
    # The names say where a dimension goes: x1 and x2 on axis x, y1 and y2 on y, the others nowhere.
    layouts = [f"{a}1 {b}2" for a, b in itertools.product("xyn", repeat=2) if a != b or a == "n"]
    with Model() as m:
        fetches = []
        for before, after in itertools.product(layouts, repeat=2):
            x, dy = m.tensor(values, before) * 2, m.tensor(weights, after) * 2
            y = mtf.reshape(x, dy.shape)
            fetches.append((y, mtf.gradients([y], [x], [dy])[0]))
        for y, dx in m.run(fetches, "x:2,y:2", "x1:x,x2:x,y1:y,y2:y"):
            assert_array_equal(y, 2 * values)
            assert_array_equal(dx, 2 * weights)


def test_causal_attention_with_both_lengths_split():
    values, (q, k, v, o) = normal(6, 4), normal(4, 2, 4, 3) / 2
    with Model() as m:
        x = m.tensor(values, "length io")
        with tf.variable_scope("multihead_attention"):
            m.variable("qkvo", [q, k, v, o], "qkvo heads io kv")
        mask = mtf.layers.attention_mask_autoregressive(mtf.range(m.mesh, x.shape[0], tf.int32))
        kv, heads = mtf.Dimension("kv", 3), mtf.Dimension("heads", 2)
        y = mtf.layers.multihead_attention(x, None, mask, kv, heads, is_training=False)
        found = m.run(y, "x:2,y:2", "length:x,memory_length:y")
    scores = np.exp((values @ q) @ (values @ k).transpose(0, 2, 1)) * np.tri(6)
    mixed = scores / scores.sum(-1, keepdims=True) @ (values @ v)
    assert_allclose(found, np.einsum("hlk,hik->li", mixed, o), atol=1e-5)


@pytest.mark.parametrize("devices", [2, 3])
def test_a_loop_finishes_each_sum_before_carrying_it(devices):
    state, matrix = normal(2, 6), normal(6, 6) / 3
    with Model() as m:
        w = m.tensor(matrix, "inner outer")

        def body(i, h):
            return [i + 1, mtf.matmul(mtf.rename_dimension(mtf.tanh(h), "outer", "inner"), w)]

        start = [m.tensor(0, ""), m.tensor(state, "batch outer")]
        end = mtf.while_loop(lambda i, _: mtf.less(i, 3), body, start)[1]
        found = m.run(end, f"x:{devices}", "inner:x")
    for _ in range(3):
        state = np.tanh(state) @ matrix
    assert_allclose(found, state, atol=1e-6)


def test_every_read_comes_before_any_write_even_without_resource_variables():
    a, b = normal(40, 40), normal(40, 40, seed=1)
    with Model() as m, tf.variable_scope("", use_resource=False):
        first, second = m.variable("a", a, "i j"), m.variable("b", b, "i j")
        updates = [mtf.assign(first, second), mtf.assign(second, first)]
        _, stored = m.train(updates, 201, [], "x:2", "i:x")
    assert_array_equal([stored["a"], stored["b"]], [b, a])


def test_the_step_moves_after_the_updates_that_read_it():
    with Model() as m:
        step = tf.train.get_or_create_global_step()
        seen = mtf.import_tf_tensor(m.mesh, tf.cast(step, tf.float32))
        total = m.variable("total", np.zeros(4), "a")
        update = mtf.assign_add(total, mtf.broadcast(seen, total.shape))
        lowering, config = lower(m.mesh, "x:2", "a:x")
        train = tf.group(lowering.lowered_operation(update), tf.assign_add(step, 1))
        lowering.copy_masters_to_slices()
        result = lowering.export_to_tf_tensor(total)
        with started(config) as session:
            for _ in range(1000):
                session.run(train)
            assert_array_equal(session.run(result), [sum(range(1000))] * 4)


@pytest.mark.parametrize("own_increment", [False, True])
def test_a_step_that_finds_no_input_changes_nothing(own_increment):
    with Model() as m:
        step = tf.train.get_or_create_global_step()
        batches = tf.data.Dataset.from_tensor_slices(normal(3, 4))
        x = mtf.import_tf_tensor(
            m.mesh, tf.data.make_one_shot_iterator(batches).get_next(), [("a", 4)]
        )
        loss = mtf.reduce_sum(x * m.variable("w", np.ones(4), "a"))
        updates = m.minimize(loss, mtf.optimize.MomentumOptimizer(0.1, 0.9))
        lowering, config = lower(m.mesh, "x:2", "a:x")
        if own_increment:
            train = tf.group([*map(lowering.lowered_operation, updates), tf.assign_add(step, 1)])
            lowering.copy_masters_to_slices()
        else:
            train, _ = lowering.train_step(updates)
        state = {v.op.name: tf.convert_to_tensor(v) for v in tf.global_variables()}
        with started(config) as session:
            for _ in range(3):
                session.run(train)
            before = session.run(state)
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(train)
            np.testing.assert_equal(session.run(state), before)
    assert before["global_step"] == 3


def draws(graph_seed, *placement):
    with Model() as m:
        tf.set_random_seed(graph_seed)
        shape = mtf.Shape([("a", 5), ("b", 7)])
        fetches = [
            mtf.random_uniform(m.mesh, shape),
            mtf.random_uniform(m.mesh, shape, seed=3),
            mtf.random_normal(m.mesh, shape),
            mtf.dropout(mtf.ones(m.mesh, shape), True, rate=0.5),
            mtf.get_variable(m.mesh, "w", shape, initializer=tf.random_normal_initializer()),
            mtf.sample_with_temperature(mtf.zeros(m.mesh, shape), shape[1]),
        ]
        return [x.tolist() for x in m.run(fetches, *placement, seed=None)]


def test_one_seed_fixes_every_draw_and_another_changes_them():
    first, other = draws(1), draws(2)
    assert draws(1) == first
    assert all(first[i] != other[i] for i in (0, 2, 3, 4, 5))


@pytest.mark.full
def test_one_seed_gives_the_same_draws_in_another_process():
    script = f"from {__name__} import *; print(json.dumps(draws(1)))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(printed) == draws(1)


@pytest.mark.parametrize("placement", [("x:2", "a:x"), ("x:2,y:3", "a:y,b:x"), ("x:8", "b:x")])
def test_random_numbers_do_not_depend_on_the_layout(placement):
    for found, expected in zip(draws(1, *placement), draws(1)):
        assert_allclose(found, expected, atol=1e-6)  # The last bit of a normal number may differ.


def test_each_iteration_of_a_loop_draws_afresh_and_alike_on_every_layout():
    def rows(*placement):
        with Model() as m:
            turn, a = mtf.Dimension("turn", 3), mtf.Dimension("a", 5)

            def body(i):
                return [i + 1, mtf.one_hot(i, turn) * mtf.random_uniform(m.mesh, [a])]

            start = [m.tensor(0, "")]
            ends = mtf.while_loop(lambda i: mtf.less(i, 3), body, start, has_accumulators=True)
            return m.run(ends[1], *placement)

    assert len(np.unique(rows())) == 15
    assert_array_equal(rows("x:2", "a:x"), rows())


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
def test_argmax_and_top_k_put_the_first_nan_first(devices):
    rows = np.tile(np.arange(6.0), (8, 1))
    rows[np.arange(6), np.arange(6)] = rows[6, [2, 4]] = np.nan
    with Model() as m:
        x = m.tensor(rows, "a b")
        top = mtf.top_k(x, dim(x, "b"), mtf.Dimension("k", 2))[1]
        best, top = m.run([mtf.argmax(x, dim(x, "b")), top], f"x:{devices}", "b:x")
    assert_array_equal(best, np.argmax(rows, 1))
    assert_array_equal(top, np.stack([best, [5, 5, 5, 5, 5, 4, 4, 4]], 1))


@pytest.mark.parametrize("dtype", [tf.uint8, tf.int8, tf.int16, tf.int64], ids=lambda d: d.name)
def test_indices_of_any_integer_type_on_a_split_dimension(dtype):
    labels, logits = np.array([0, 127, 44]), normal(3, 600)
    with Model() as m:
        x, indices = m.tensor(logits, "a b"), m.tensor(labels, "a", dtype)
        loss = mtf.layers.softmax_cross_entropy_with_logits(x, indices, dim(x, "b"))
        hot, loss = m.run([mtf.one_hot(indices, dim(x, "b")), loss], "x:2", "b:x")
    assert_array_equal(hot, np.eye(600)[labels])
    assert_allclose(loss, np.log(np.exp(logits).sum(1)) - logits[[0, 1, 2], labels], rtol=1e-5)


@pytest.mark.parametrize("devices", [1, 3])
def test_cutting_and_joining_along_a_split_dimension(devices):
    values = normal(7, 2)
    with Model() as m:
        x = m.tensor(values, "a c") * 1
        rows = mtf.unstack(x, dim(x, "a"))
        pairs = [
            (mtf.slice(x, 2, 4, "a"), values[2:6]),
            (mtf.pad(x, [1, 2], "a"), np.pad(values, [(1, 2), (0, 0)])),
            (mtf.concat([x, x], "a"), np.concatenate([values, values])),
            (mtf.split(x, dim(x, "a"), [3, 4])[1], values[3:]),
            (rows[5], values[5]),
            (mtf.stack(rows[::-1], "a"), values[::-1]),
        ]
        results = m.run([y for y, _ in pairs], f"x:{devices}", "a:x")
    for found, (_, expected) in zip(results, pairs):
        assert_array_equal(found, expected)


@pytest.mark.parametrize("layout", ["h:x,w:y", "out:x,in:y"])
def test_convolution_and_its_transpose_with_any_dimension_split(layout):
    images, kernel = normal(2, 6, 5, 4), normal(3, 3, 4, 4)
    with Model() as m:
        x, out = m.tensor(images, "n h w in"), mtf.Dimension("out", 4)
        arguments = (x, out, (3, 3), (1, 1), "SAME", tf.constant_initializer(kernel))
        fetches = [mtf.layers.conv2d(*arguments), mtf.layers.conv2d_transpose(*arguments)]
        found = m.run(fetches, "x:2,y:2", layout)
    transposed = tf.nn.conv2d_transpose(images, kernel, images.shape, 1, "SAME")
    assert_allclose(found, [tf.nn.conv2d(images, kernel, 1, "SAME"), transposed], atol=1e-4)


@pytest.mark.parametrize("devices", [3, 4])
@pytest.mark.parametrize(
    ("before", "after"), [((12,), (2, 6)), ((12, 12), (144,)), ((12, 12), (8, 18))]
)
def test_reshapes_that_factor_or_merge_a_split_dimension(before, after, devices):
    values, weights = normal(*before), normal(*after)
    with Model() as m:
        x = m.tensor(values, " ".join("ab"[: len(before)])) * 1
        dy = m.tensor(weights, " ".join("cd"[: len(after)])) * 1
        y = mtf.reshape(x, dy.shape)
        y, dx = m.run([y, mtf.gradients([y], [x], [dy])[0]], f"x:{devices}", "a:x,c:x")
    assert_array_equal(y, values.reshape(after))
    assert_array_equal(dx, weights.reshape(before))


def test_top_k_with_the_k_dimension_split():
    rows = normal(3, 12)
    with Model() as m:
        x = m.tensor(rows, "a b")
        values, indices = m.run(mtf.top_k(x, dim(x, "b"), mtf.Dimension("k", 6)), "x:4", "k:x")
    assert_array_equal(indices, np.argsort(-rows)[:, :6])
    assert_array_equal(values, -np.sort(-rows)[:, :6])


def test_variables_that_the_program_stacked_itself_are_refused():
    with Model() as m:
        product = m.variable("u", normal(5), "a") * m.variable("v", np.ones(5), "a")
        m.graph.rewrite_stack_variables()
        assert isinstance(m.graph.all_variables[0], mtf.StackedVariable)
        with pytest.raises(UserError, match="stack"):
            m.run(product)


@pytest.mark.conformance(only="tensorflow")
def test_importing_a_tensor_that_is_already_laid_out():
    with Model() as m:
        slices = [tf.constant([1.0, 2]), tf.constant([3.0, 4])]
        laid_out = mtf.placement_mesh_impl.PlacementMeshImpl.LaidOutTensor(slices)
        x = mtf.import_laid_out_tensor(m.mesh, laid_out, [("a", 4)])
        assert_array_equal(m.run(mtf.cumsum(x, dim(x, "a")), "x:2", "a:x"), [1, 3, 6, 10])


def test_tensors_of_more_dimensions_than_tensorflow_broadcasts():
    full, odd, even = normal(2, 3, 2, 3, 2, 3, 2), normal(2, 2, 2, 2), normal(3, 3, 3)
    spread, other = odd.reshape(2, 1, 2, 1, 2, 1, 2), even.reshape(1, 3, 1, 3, 1, 3, 1)
    with Model() as m:
        x, y, z = m.tensor(full, "a b c d e f g"), m.tensor(odd, "a c e g"), m.tensor(even, "b d f")
        pairs = [
            (x + y, full + spread),
            (mtf.multiply(y, z, x.shape), spread * other),
            (mtf.broadcast(y, x.shape), spread + 0 * full),
            (mtf.where(mtf.less(z, 0), x, y, x.shape), np.where(other < 0, full, spread)),
            (mtf.reduce_max(x, output_shape=y.shape), full.max((1, 3, 5))),
            (mtf.einsum([x, z], y.shape), (full * other).sum((1, 3, 5))),
            (mtf.shift(x, 1, dim(x, "d"), wrap=True), np.roll(full, 1, 3)),
            (mtf.pad(x, [1, 0], "d"), np.concatenate([0 * full[:, :, :, :1], full], 3)),
            (mtf.cumsum(x, dim(x, "d")), full.cumsum(3)),
        ]
        for i, found in enumerate(m.run([y for y, _ in pairs], "x:2,y:2", "d:x,e:y")):
            assert_allclose(found, pairs[i][1], atol=1e-5, err_msg=f"pair {i}")
