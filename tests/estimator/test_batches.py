"""Every example counts once, and padding changes nothing."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.estimator.batching.examples import Examples
from tests.estimator import toy

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("params", [{"scalar": True}, {"scalar": True, "fixed_batch": 8}])
def test_a_scalar_loss_is_exact_on_a_short_last_batch(params, trained):
    scores = toy.estimator(trained, params=params).evaluate(toy.every_example)
    assert scores["examples"] == 43
    assert scores["loss"] == pytest.approx(toy.loss_of(toy.trained(8)), rel=1e-5)


def test_a_model_that_mixes_examples_meets_no_padding(trained):
    rows = toy.estimator(trained, params={"mix": True}).predict(toy.every_example)
    alone = toy.logits_of(toy.trained(8))
    groups = np.split(alone, [8, 16, 24, 32, 40, 41, 42])
    expected = np.concatenate([group - group.mean(0) for group in groups])
    np.testing.assert_allclose([row["logits"] for row in rows], expected, atol=1e-4)


def test_batches_of_any_sizes_have_equal_weight_per_example(trained):
    def ragged():
        pieces = zip(
            np.split(toy.X, [1, 9, 12, 20, 28, 35]), np.split(toy.Y, [1, 9, 12, 20, 28, 35])
        )
        signature = tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int32)
        return tf.data.Dataset.from_generator(lambda: pieces, output_signature=signature)

    scores = toy.estimator(trained).evaluate(ragged)
    assert scores["loss"] == pytest.approx(toy.loss_of(toy.trained(8)), rel=1e-5)
    with pytest.raises(meshipu.UserError, match="8 examples, but the model is built for 4"):
        toy.estimator(trained, batch_size=4).evaluate(ragged)


def test_training_masks_the_padding_of_a_short_batch(tmp_path):
    toy.estimator(tmp_path).train(lambda: toy.every_example().repeat(), steps=8)
    toy.assert_trained(tmp_path, 8, lambda step: slice(step % 6 * 8, step % 6 * 8 + 8))


def test_training_refuses_a_short_batch_that_it_cannot_mask(tmp_path):
    estimator = toy.estimator(tmp_path, params={"scalar": True})
    estimator.train(toy.every_example, steps=5)
    with pytest.raises(meshipu.UserError, match=r"has 3 examples.*drop_remainder=True"):
        estimator.train(toy.every_example, steps=1)
    toy.assert_trained(tmp_path, 5)


def test_plain_arrays_are_one_batch(trained):
    assert toy.estimator(trained).evaluate(lambda: (toy.X, toy.Y), steps=1)["examples"] == 43


def test_the_end_of_the_input_is_quiet(trained, capfd):
    toy.estimator(trained).evaluate(toy.every_example)
    assert "cancelled" not in capfd.readouterr().err


def test_an_empty_input_is_not_a_loss_of_zero(trained):
    with pytest.raises(meshipu.UserError, match="no examples"):
        toy.estimator(trained, None, None).evaluate(lambda: toy.one_pass().take(0))


def test_predictions_are_turned_batch_first(trained):
    def model(mesh, features):
        logits = toy.forward(mesh, features, {})
        return meshipu.ModelOutput(
            predictions={"t": mtf.transpose(logits, logits.shape.dims[::-1])}
        )

    rows = toy.estimator(trained, model=model).predict(toy.every_example)
    np.testing.assert_allclose([r["t"] for r in rows], toy.logits_of(toy.trained(8)), atol=1e-4)


BATCH, WIDTH = mtf.Dimension("batch", 4), mtf.Dimension("width", 6)
HALVES = [mtf.Dimension("two", 2), mtf.Dimension("three", 3)]


@pytest.mark.parametrize(
    ("apart", "compute"),
    [
        (True, lambda x, raw: mtf.softmax(x, WIDTH)),
        (True, lambda x, raw: mtf.cumsum(x, WIDTH)),
        (True, lambda x, raw: mtf.argmax(x, WIDTH)),
        (True, lambda x, raw: mtf.reshape(x, [BATCH, *HALVES])),
        (True, lambda x, raw: mtf.shift(x, 1, WIDTH, wrap=True)),
        (False, lambda x, raw: mtf.softmax(x, BATCH)),
        (False, lambda x, raw: mtf.cumsum(x, BATCH)),
        (False, lambda x, raw: mtf.reshape(x, [WIDTH, BATCH])),
        (False, lambda x, raw: mtf.shift(x, 1, BATCH, wrap=True)),
        (False, lambda x, raw: mtf.slicewise(lambda t: t[::-1], [x], splittable_dims=[WIDTH])),
        (False, lambda x, raw: x / mtf.import_tf_tensor(x.mesh, tf.reduce_sum(raw), [])),
    ],
)
def test_mixing_of_examples_is_recognized(apart, compute):
    with tf.Graph().as_default():
        raw, mesh = tf.placeholder(tf.float32, [4, 6]), mtf.Mesh(mtf.Graph(), "mesh")
        y = compute(mtf.import_tf_tensor(mesh, raw, [BATCH, WIDTH]), raw)
        assert Examples(mesh.graph, raw, 4).apart([y]) == apart
