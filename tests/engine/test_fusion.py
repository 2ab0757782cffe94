"""Whether a block is compiled depends on the size of its slices, so it must not change results."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.passes import fusible

ROWS, COLUMNS = mtf.Dimension("rows", 64), mtf.Dimension("columns", 48)
X = np.random.default_rng(0).normal(size=(64, 48)).astype(np.float32) * 3
X[:7, 5] = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3e30, -3e30]
UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor log log1p reciprocal
    rint round rsqrt sigmoid sign sin sinh softplus softsign sqrt square tan tanh
""".split()
FUNCTIONS = [
    *(getattr(tf.math, name) for name in UNARY),
    tf.nn.relu,
    tf.nn.relu6,
    tf.nn.elu,
    tf.nn.selu,
    tf.nn.leaky_relu,
]


def evaluate(build, large, monkeypatch):
    monkeypatch.setattr(fusible, "LARGE", large)
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        results = build(mtf.import_tf_tensor(mesh, X, [ROWS, COLUMNS]) * 0.5 + 0.0)
        lowering = meshipu.Lowering(mesh.graph, {mesh: meshipu.MeshImpl("", "")})
        _, values = lowering.train_step([], results)
        with tf.Session() as session:
            return session.run(values)


def test_elementwise_functions_agree_on_nan_and_infinity(monkeypatch):
    def build(x):
        return [mtf.cwise(function, [x]) + 1 for function in FUNCTIONS]

    for function, fused, plain in zip(
        FUNCTIONS, *(evaluate(build, n, monkeypatch) for n in (1, 2**30))
    ):
        np.testing.assert_allclose(fused, plain, rtol=1e-4, atol=1e-5, err_msg=function.__name__)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: [mtf.reduce_max(x, reduced_dim=COLUMNS), mtf.reduce_min(x, reduced_dim=ROWS)],
        lambda x: [
            mtf.maximum(x, 1.0),
            mtf.maximum(1.0, x),
            mtf.minimum(x, 1.0),
            mtf.minimum(1.0, x),
        ],
        lambda x: [mtf.layers.max_pool2d(mtf.reshape(x, [("h", 8), ("w", 8), COLUMNS]))],
        lambda x: [x - mtf.to_float(mtf.to_bfloat16(x))],
        lambda x: [(x + 1e8) - 1e8],
        lambda x: [mtf.to_int32(x) + 1],
        lambda x: [mtf.greater_equal(y := x * x + x * 0.3, mtf.reduce_max(y, reduced_dim=COLUMNS))],
    ],
)
def test_what_xla_would_compute_otherwise_is_exactly_the_same(build, monkeypatch):
    for fused, plain in zip(*(evaluate(build, n, monkeypatch) for n in (1, 2**30)), strict=True):
        np.testing.assert_array_equal(fused, plain)


def test_integer_division_by_zero_fails_when_fused(monkeypatch):
    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        evaluate(lambda x: [7 // (mtf.to_int32(x) * 0) + 1], 1, monkeypatch)
