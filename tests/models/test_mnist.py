import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.lib.stride_tricks import sliding_window_view

from meshipu import UserError
from meshipu.models import mnist
from tests.models.forward import run_with_random_weights


def classify(w, images):
    x = np.pad(images / 255, [(0, 0), (0, 1), (0, 2), (0, 0)])
    for at in ("conv_1", "conv_2"):
        patches = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        x = np.einsum("brcixy,xyio->brco", patches, w[f"{at}/kernel"]) + w[f"{at}/bias"]
        count, rows, columns, filters = x.shape
        x = np.maximum(x, 0).reshape(count, rows // 2, 2, columns // 2, 2, filters).max((2, 4))
    x = np.maximum(np.tensordot(x, w["hidden/kernel"], 3) + w["hidden/bias"], 0)
    scores = np.exp(x @ w["classes/kernel"] + w["classes/bias"])
    return scores / scores.sum(-1, keepdims=True)


def test_colour_images_of_any_size_are_classified_as_numpy_would():
    images = np.random.default_rng(0).integers(0, 256, (3, 7, 10, 3), dtype=np.uint8)

    def build(mesh):
        params = {"filters": 2, "hidden": 5, "classes": 6}
        output = mnist.model(mesh, tf.constant(images), None, "infer", params)
        return output.predictions["probabilities"]

    probabilities, weights = run_with_random_weights(build, "hidden:all")
    np.testing.assert_allclose(probabilities, classify(weights, images), rtol=1e-4)


def test_the_embedded_digits_are_balanced_and_held_apart():
    train, held_out = mnist.load(None, mnist.PARAMS)
    assert np.bincount(train.labels).tolist() == [400] * 10
    assert np.bincount(held_out.labels).tolist() == [100] * 10
    assert len({image.tobytes() for part in (train, held_out) for image in part.features}) == 5000


@pytest.mark.parametrize(
    ("x", "y", "complaint"),
    [
        (np.zeros((3, 8, 8)), [0, 5, 25], "--params=classes=26"),
        (np.zeros((3, 8, 8)), [0, -1, 2], "Number them from 0"),
        (np.zeros((3, 8, 8)), [0, 0.5, 2], "one whole class number"),
        (np.zeros((3, 8, 8)), np.eye(3), "one whole class number"),
        (np.zeros((3, 50)), [0, 1, 2], r"shape \[3, 50\]"),
        (np.full((3, 8, 8), 300), [0, 1, 2], "from 0 to 255"),
    ],
)
def test_data_that_does_not_fit_is_named(tmp_path, x, y, complaint):
    np.savez(tmp_path / "mine.npz", x=x, y=y)
    with pytest.raises(UserError, match=complaint) as error:
        mnist.load(tmp_path / "mine.npz", mnist.PARAMS)
    assert "mine.npz" in str(error.value)


def test_float_pixels_that_were_never_scaled_get_a_warning(tmp_path):
    np.savez(tmp_path / "mine.npz", x=np.full((3, 8, 8), 255.0))
    with pytest.warns(UserWarning, match=r"mine\.npz are floats up to 255"):
        mnist.load(tmp_path / "mine.npz", mnist.PARAMS)
