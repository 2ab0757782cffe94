"""Labels of -1 count in no mean, and any other label out of range is the user's mistake."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose

import meshipu
from meshipu import UserError, mtf
from meshipu.models import gpt

RNG = np.random.default_rng(0)
X = RNG.normal(size=(7, 5, 2)).astype(np.float32)
LENGTHS = np.array([5, 1, 0, 3, 2, 0, 4])
Y = np.where(np.arange(5) < LENGTHS[:, None], RNG.integers(3, size=(7, 5)), -1).astype(np.int32)
W = RNG.normal(size=(2, 3)).astype(np.float32)
SPLIT = {"mesh_shape": "x:2", "layout": "batch:x", "micro_batches": 2}


def tagger(mesh, features, labels):
    batch, length, width = map(mtf.Dimension, ("batch", "length", "width"), features.shape)
    classes = mtf.Dimension("classes", 3)
    w = mtf.get_variable(mesh, "w", [width, classes], initializer=tf.constant_initializer(W))
    logits = mtf.matmul(mtf.import_tf_tensor(mesh, features, [batch, length, width]), w)
    targets = mtf.import_tf_tensor(mesh, labels, [batch, length])
    return meshipu.ModelOutput(
        loss=mtf.layers.softmax_cross_entropy_with_logits(logits, targets, classes),
        metrics={"accuracy": mtf.equal(mtf.argmax(logits, classes), targets)},
        optimizer=mtf.optimize.SgdOptimizer(1.0),
    )


def data(x, y, size, **options):
    return lambda: tf.data.Dataset.from_tensor_slices((x, y)).batch(size, **options)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize(("options", "whole"), [({}, True), (SPLIT, True), (SPLIT, False)])
def test_training_and_evaluation_average_over_the_real_labels(tmp_path, options, whole):
    estimator = meshipu.Estimator(tagger, model_dir=tmp_path, **options)
    estimator.train(data(X, Y, 4, drop_remainder=whole), steps=1 if whole else 2)
    w = W
    for rows in [slice(0, 4), slice(4, 7)][: 1 if whole else 2]:
        x, y = X[rows][Y[rows] >= 0], Y[rows][Y[rows] >= 0]
        w = w - x.T @ (softmax(x @ w) - np.eye(3)[y]) / len(y)
    assert_allclose(estimator.get_variable_value("w"), w, rtol=1e-5)
    p, y = softmax(X[Y >= 0] @ w), Y[Y >= 0]
    loss, accuracy = -np.log(p[range(len(y)), y]).mean(), (p.argmax(1) == y).mean()
    expected = {"loss": loss, "accuracy": accuracy, "examples": 7, "global_step": 2 - whole}
    assert estimator.evaluate(data(X, Y, 4)) == pytest.approx(expected, rel=1e-5)


def test_a_batch_of_padding_moves_nothing_and_cannot_be_evaluated(tmp_path):
    estimator, padding = meshipu.Estimator(tagger, model_dir=tmp_path), np.full_like(Y, -1)
    estimator.train(data(X, padding, 7, drop_remainder=True), steps=1)
    assert_allclose(estimator.get_variable_value("w"), W)
    with pytest.raises(UserError, match="Every label"):
        estimator.evaluate(data(X, padding, 7))


def test_a_label_out_of_range_is_a_user_error_and_the_steps_before_it_are_kept(tmp_path):
    estimator, wrong = meshipu.Estimator(tagger, model_dir=tmp_path, **SPLIT), Y.copy()
    wrong[6, 0] = 3
    words = r"^Operation softmax.* label 3, but dimension classes has size 3\. Give 0 to 2, or -1"
    for call in (estimator.train, estimator.evaluate):
        with pytest.raises(UserError, match=words):
            call(data(X, wrong, 4))
        assert estimator.get_variable_value("global_step") == 1


def test_gpt_scores_real_tokens_only(tmp_path):
    params = {"layers": 1, "width": 4, "heads": 2, "d_ff": 4, "length": 5, "vocab": 3}
    estimator, tokens = meshipu.Estimator(gpt.model, model_dir=tmp_path, params=params), Y.clip(0)
    estimator.train(data(tokens, Y, 4), steps=1)
    logits = np.array([row["logits"] for row in estimator.predict(data(tokens, Y, 4))])
    loss = -np.log(softmax(logits[Y >= 0])[range(LENGTHS.sum()), Y[Y >= 0]]).mean()
    found = estimator.evaluate(data(tokens, Y, 4))
    assert_allclose([found["loss"], found["bits_per_byte"]], [loss, loss / np.log(2)], rtol=1e-5)
    with pytest.raises(UserError, match="looks up embedding, got the index 3"):
        list(estimator.predict(data(tokens + 1, Y, 4)))
