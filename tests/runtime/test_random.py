import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from meshipu.runtime import initializers, random

SHAPE = (300, 400)


def draw(distribution, key=1, dtype="float32", sizes=SHAPE, rows=None):
    rows = np.arange(SHAPE[0]) if rows is None else np.array(rows)
    indices = [tf.constant(rows[:, None]), tf.range(SHAPE[1])]
    key = tf.constant(random.key_from(key), tf.uint64)
    return random.draw(distribution, key, indices, sizes, dtype).numpy().astype(float)


def distance(sample, cdf):
    """The Kolmogorov-Smirnov statistic, scaled so that 1.95 is its 99.9th percentile."""
    ordered = np.sort(sample.ravel())
    expected = np.arange(0.5, ordered.size) / ordered.size
    return np.abs(np.vectorize(cdf)(ordered) - expected).max() * math.sqrt(ordered.size)


def normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("distribution", "cdf"),
    [
        ("uniform", lambda x: x),
        ("integer", lambda x: x / 2**63),
        ("normal", normal_cdf),
        ("truncated_normal", lambda x: (normal_cdf(x) - normal_cdf(-2)) / (1 - 2 * normal_cdf(-2))),
    ],
)
def test_draws_follow_their_distribution(distribution, cdf, dtype):
    assert distance(draw(distribution, dtype=dtype), cdf) < 1.95


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_uniform_numbers_stay_below_one(dtype):
    sample = draw("uniform", dtype=dtype)
    assert sample.min() == 0
    assert 0.99 < sample.max() < 1


def test_neighbours_and_keys_are_uncorrelated():
    x, y = draw("uniform"), draw("uniform", key=2)
    for a, b in [(x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (x, y)]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / math.sqrt(a.size)


def test_a_tensor_of_more_than_32_bits_of_entries_does_not_repeat():
    first, wrapped = draw("uniform", sizes=(2**24, 2**9), rows=[0, 2**23])
    assert not (first == wrapped).any()


@pytest.mark.parametrize(
    "initializer",
    [
        tf.glorot_uniform_initializer(1),
        tf.glorot_normal_initializer(1),
        tf.variance_scaling_initializer(2.0, "fan_out", "untruncated_normal", 1),
        tf.random_uniform_initializer(-3, 5, 1),
        tf.truncated_normal_initializer(1.0, 0.1, 1),
        tf2.random_normal_initializer(2.0, 3.0, 1),
        tf2.keras.initializers.HeNormal(1),
        tf.constant_initializer(0.3),
        tf2.ones_initializer(),
    ],
)
def test_recipes_match_the_libraries_own_draws(initializer):
    shape = [3, 3, 100, 200]
    recipe = initializers.recognize(initializer, shape, tf.float32)
    ours = initializers.draw_slice(recipe, 5, shape, [0] * 4, shape, tf.float32, "cpu:0").numpy()
    theirs = initializer(shape, tf.float32).numpy()
    levels = [0.01, 0.2, 0.5, 0.8, 0.99]
    np.testing.assert_allclose(
        np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.04 * theirs.std()
    )


def test_other_initializers_are_not_guessed_at():
    class Doubled(tf.random_normal_initializer):
        pass

    for initializer in (Doubled(), tf.orthogonal_initializer(), tf.constant_initializer([1, 2])):
        assert initializers.recognize(initializer, [2], tf.float32) is None
