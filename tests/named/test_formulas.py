"""Which of a user's functions the engine opens up, and so can fuse and apply to padding."""

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.named.slicewise import Formulas
from tests.named.running import Model, lower, normal


def test_ones_like_is_element_wise_but_a_size_is_not():
    def floor_at_one(x):
        return tf.maximum(x, tf.ones_like(x))

    def sizes(x):
        return tf.fill(tf.shape(x), tf.cast(tf.size(x), x.dtype))

    formulas = Formulas()
    assert formulas.of(floor_at_one, [tf.float32]) is not None
    assert formulas.of(sizes, [tf.float32]) is None
    with Model() as m:
        y = mtf.cwise(floor_at_one, [m.tensor(2 * normal(5), "a")])
        np.testing.assert_array_equal(m.run(y, "all:2", "a:all"), np.maximum(2 * normal(5), 1))


def test_softmax_on_an_uneven_batch_needs_no_collective():
    with Model() as m:
        x = m.tensor(normal(5, 3), "batch classes")
        y = mtf.softmax(x, x.shape[1])
        assert lower(m.mesh, "all:2", "batch:all")[0].collectives(y) == []
