import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu.ipu._translation import shortcuts


def filter_gradient(padding, stride):
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.normal(size=s)) for s in [(3, 5, 6, 7, 2), (2, 3, 4, 2, 5)])
    kernel = tf.constant(kernel)
    y = tf.nn.conv3d(x, kernel, [1, stride, 1, 1, 1], padding)
    dy = np.float32(rng.normal(size=y.shape))
    return x, dy, tf.gradients(y, kernel, dy)[0].op


@pytest.mark.parametrize(
    ("padding", "widths"), [("SAME", [(0, 1), (1, 1), (1, 2)]), ("VALID", [(0, 0)] * 3)]
)
def test_a_3d_filters_gradient_matches_numpy(padding, widths):
    x, dy, op = filter_gradient(padding, 1)
    [ours] = tf.Session().run(shortcuts.for_op(op)(*op.inputs))
    x = np.pad(x, [(0, 0), *widths, (0, 0)])
    for tap in itertools.product(range(2), range(3), range(4)):
        window = x[:, *(slice(t, t + n) for t, n in zip(tap, dy.shape[1:4]))]
        np.testing.assert_allclose(ours[tap], np.einsum("bdhwi,bdhwo->io", window, dy), atol=1e-3)


def test_a_strided_convolution_keeps_its_kernel():
    *_, op = filter_gradient("SAME", 2)
    assert shortcuts.for_op(op) is op
