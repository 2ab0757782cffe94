"""Every operation refuses a dimension that its inputs lack."""

import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose

from meshipu import mtf
from tests.named.running import Model, corrects, normal

A, B, C, ODD = map(mtf.Dimension, ("a", "b", "c", "odd"), (4, 6, 2, 6))
REDUCTIONS = [getattr(mtf, f"reduce_{how}") for how in ("sum", "mean", "max", "min", "any", "all")]

CALLS = [
    lambda x: mtf.einsum([x, x], reduced_dims=[ODD]),
    lambda x: mtf.einsum([x, x], [A, ODD]),
    lambda x: mtf.matmul(x, x, reduced_dims=[ODD]),
    lambda x: mtf.layers.us_einsum([x, x], reduced_dims=[ODD]),
    lambda x: mtf.multiply(x, x, [A, ODD]),
    lambda x: mtf.divide(x, x, [A, ODD]),
    lambda x: mtf.add(x, 1.0, [A, ODD]),
    lambda x: mtf.where(mtf.less(x, 0), x, x, [A, ODD]),
    *(lambda x, f=f: f(x, reduced_dim=ODD) for f in REDUCTIONS),
    *(lambda x, f=f: f(x, output_shape=[A, ODD]) for f in REDUCTIONS),
    lambda x: mtf.reduce_first(x, ODD),
    lambda x: mtf.reduce_logsumexp(x, ODD),
    lambda x: mtf.softmax(x, ODD),
    lambda x: mtf.log_softmax(x, ODD),
    lambda x: mtf.cumsum(x, ODD),
    lambda x: mtf.top_k(x, ODD, C),
    lambda x: mtf.argmax(x, ODD),
    lambda x: mtf.sample_with_temperature(x, ODD),
    lambda x: mtf.nth_largest_element(x, 1, ODD),
    lambda x: mtf.gather(x, 0, ODD),
    lambda x: mtf.rename_dimension(x, "odd", "c"),
    lambda x: mtf.replace_dimensions(x, ODD, B),
    lambda x: mtf.transpose(x, [ODD, A]),
    lambda x: mtf.shift(x, 1, ODD, wrap=False),
    lambda x: mtf.dynamic_shift(x, mtf.constant(x.mesh, 1, dtype=tf.int32), ODD, wrap=False),
    lambda x: mtf.slice(x, 0, 1, "odd"),
    lambda x: mtf.pad(x, [1, 1], "odd"),
    lambda x: mtf.concat([x, x], "odd"),
    lambda x: mtf.split(x, ODD, 2),
    lambda x: mtf.unstack(x, ODD),
    lambda x: mtf.halo_exchange(x, ODD, B, 0),
    lambda x: mtf.left_halo_exchange(x, A, ODD, 0),
    lambda x: mtf.pool_tensor_1d(x, ODD),
    lambda x: mtf.dropout(x, rate=0.5, noise_shape=[ODD]),
    lambda x: mtf.dropout(x, False, rate=0.5, noise_shape=[ODD]),
    lambda x: mtf.slicewise(tf.exp, [x], splittable_dims=[ODD]),
    lambda x: mtf.cwise(tf.add, [x, mtf.rename_dimension(x, "b", "odd")]),
    lambda x: mtf.layers.annealed_dropout(x, True, 0, 9, 0.5, noise_shape=[ODD]),
    lambda x: mtf.layers.compress_mean(x, ODD, 2),
    lambda x: mtf.layers.conv2d_with_blocks(mtf.stack([x], "h"), C, (1, 1), h_blocks_dim=ODD),
    lambda x: mtf.layers.dense(x, [C], [ODD]),
    lambda x: mtf.layers.dense(x, [C], [B], expert_dims=[ODD]),
    lambda x: mtf.layers.dense_product(x, [ODD], [C]),
    lambda x: mtf.layers.layer_norm(x, ODD),
    lambda x: mtf.layers.softmax_cross_entropy_with_logits(x, x, ODD),
    lambda x: mtf.transformer.attention.attention(x, x, x, A, ODD, B),
]


@corrects(
    *(f"ops.{x}" for x in ("halo_exchange", "left_halo_exchange", "mtf_slice", "shift", "unstack")),
    *(f"layers.{x}" for x in ("annealed_dropout", "compress_mean", "dense", "dense_product")),
    "ops.concat",
)
def test_every_operation_refuses_and_names_it():
    for call in CALLS:
        with Model() as m, pytest.raises(ValueError, match=r"\bodd\b") as caught:
            m.run(call(m.tensor(normal(4, 6), "a b")))
        assert "is not in list" not in str(caught.value)


def test_a_name_with_another_size_is_absent_too():
    with Model() as m, pytest.raises(ValueError, match=r"'b' of size 5 .* size there is 6"):
        mtf.einsum([m.tensor(normal(4, 6), "a b")], reduced_dims=[mtf.Dimension("b", 5)])


def test_broadcasts_and_the_gradients_of_sums_still_add_dimensions():
    with Model() as m:
        x, w = m.tensor(normal(4, 6), "a b"), m.tensor(normal(6, 2), "b c")
        (dx,) = mtf.gradients([mtf.einsum([x, w], [C])], [x])
        wide, dx = m.run([mtf.einsum([x], [C, A, B]), dx])
    assert_allclose(wide, [normal(4, 6)] * 2)
    assert_allclose(dx, [normal(6, 2).sum(1)] * 4, rtol=1e-6)
