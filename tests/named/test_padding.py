"""The padding of an uneven split never reaches a result."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

from meshipu import mtf
from tests.named.running import Model, dim, lower, normal, started

pytestmark = pytest.mark.conformance

UNEVEN = pytest.mark.parametrize(
    ("batch", "vocab", "mesh_shape", "layout"),
    [(3, 50257, "x:2", "vocab:x"), (1, 7, "x:4", "batch:x"), (5, 5, "x:4,y:3", "batch:x,vocab:y")],
)


@UNEVEN
def test_reductions_softmax_and_norms(batch, vocab, mesh_shape, layout):
    # All far below zero, so that a padded zero would win a maximum and swamp a softmax.
    values = normal(batch, vocab).astype(np.float64) - 20
    with Model() as m:
        x = m.tensor(values, "batch vocab", tf.float64)
        v = dim(x, "vocab")
        exps = np.exp(values)
        centred = values - values.mean(1, keepdims=True)
        narrow = mtf.to_float(x)
        pairs = [
            (mtf.reduce_sum(x + 1), (values + 1).sum()),
            (mtf.reduce_sum(1 / x), (1 / values).sum()),
            (mtf.reduce_mean(mtf.log(-x)), np.log(-values).mean()),
            (mtf.reduce_max(x), values.max()),
            (mtf.reduce_min(-x), (-values).min()),
            (mtf.reduce_all(mtf.less(x, 0)), True),
            (mtf.reduce_any(mtf.equal(x, 0)), False),
            (mtf.argmax(x, v), values.argmax(1)),
            (mtf.einsum([1 / x, mtf.exp(x)], []), (exps / values).sum()),
            (mtf.softmax(x, v), exps / exps.sum(1, keepdims=True)),
            (mtf.reduce_logsumexp(x, v), np.log(exps.sum(1))),
            (mtf.cumsum(1 / x, v), (1 / values).cumsum(1)),
            (mtf.shift(1 / x, -1, v, wrap=False), np.pad(1 / values[:, 1:], [(0, 0), (0, 1)])),
        ]
        norm = mtf.layers.layer_norm(narrow, v, epsilon=0)
        results, norm = m.run(([y for y, _ in pairs], norm), mesh_shape, layout)
    for i, (found, (_, expected)) in enumerate(zip(results, pairs)):
        assert_allclose(found, expected, rtol=1e-10, err_msg=f"pair {i}")
    assert_allclose(norm, centred / values.std(1, keepdims=True), atol=1e-3)


def language_model(m, batch, vocab):
    """Tied embeddings: a gather, a product over the width, and a cross-entropy."""
    table = m.variable("table", normal(vocab, 3), "vocab width")
    v = dim(table, "vocab")
    hidden = mtf.gather(table, m.tensor(tokens(batch, vocab), "batch"), v)
    logits = mtf.einsum([hidden, table], [dim(hidden, "batch"), v])
    labels = m.tensor(tokens(batch, vocab)[::-1], "batch")
    return mtf.reduce_mean(mtf.layers.softmax_cross_entropy_with_logits(logits, labels, v))


def tokens(batch, vocab):
    return vocab - 1 - np.arange(batch)


def true_gradient(batch, vocab):
    table, inputs = tf.constant(normal(vocab, 3), tf.float64), tokens(batch, vocab)
    with tf.GradientTape() as tape:
        tape.watch(table)
        logits = tf.matmul(tf.gather(table, inputs), table, transpose_b=True)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=inputs[::-1], logits=logits)
        loss = tf.reduce_mean(losses)
    return loss.numpy(), tf.convert_to_tensor(tape.gradient(loss, table)).numpy()


@UNEVEN
def test_gradients_adafactor_statistics_and_checkpoints(batch, vocab, mesh_shape, layout, tmp_path):
    with Model() as m:
        tf.train.get_or_create_global_step()
        loss = language_model(m, batch, vocab)
        (table,) = variables = list(m.graph.trainable_variables)
        grads = mtf.gradients([loss], [table.value])
        optimizer = mtf.optimize.AdafactorOptimizer(min_dim_size_to_factor=2)
        updates = optimizer.apply_grads(grads, variables)
        lowering, config = lower(m.mesh, mesh_shape, layout)
        step, saver = (
            lowering.train_step(updates, fetches=[loss, *grads]),
            tf.train.Saver(sharded=True),
        )
        with started(config) as session:
            _, (loss, grad) = session.run(step)
            path = saver.save(session, str(tmp_path / "model"), write_meta_graph=False)
    expected_loss, g = true_gradient(batch, vocab)
    assert_allclose(loss, expected_loss, rtol=1e-5)
    assert_allclose(grad, g, rtol=1e-3, atol=1e-6)

    # Adafactor's first step, whose decay rate is 0 and whose learning rate is 0.01.
    by_width, by_token, weights = (g**2).mean(0), (g**2).mean(1), normal(vocab, 3)
    direction = g / np.sqrt(by_width / by_width.mean() * by_token[:, None])
    direction /= max(1, np.sqrt((direction**2).mean()))
    stored = tf.train.load_checkpoint(path).get_tensor
    assert_allclose(stored("table_slot_vr"), by_width, rtol=1e-4)
    assert_allclose(stored("table_slot_vc"), by_token, rtol=1e-2, atol=1e-14)
    change = 0.01 * np.sqrt((weights**2).mean()) * direction
    assert_allclose(stored("table"), weights - change, atol=2e-5)

    with Model() as m:
        total = mtf.reduce_sum(mtf.exp(m.variable("table", np.zeros((vocab, 3)), "vocab width")))
        lowering, config = lower(m.mesh, "x:3", "vocab:x")
        fetches = [lowering.export_to_tf_tensor(x) for x in (total, m.graph.all_variables[0].value)]
        with started(config) as session:
            tf.train.Saver(tf.trainable_variables()).restore(session, path)
            total, restored = session.run(fetches)
    assert_array_equal(restored, stored("table"))
    assert_allclose(total, np.exp(restored.astype(np.float64)).sum(), rtol=1e-5)
