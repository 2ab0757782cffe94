"""16-bit activations with float32 weights and sums, and loss scaling."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

from meshipu import LossScaleOptimizer, UserError, mtf
from tests.named.running import Model, corrects, dim, lower, normal, started

pytestmark = pytest.mark.conformance

NARROW = pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16], ids=lambda dtype: dtype.name)
SPLIT = ("x:2,y:3", "a:x,b:y")
OPTIMIZERS = {
    "sgd": lambda: mtf.optimize.SgdOptimizer(0.1),
    "momentum": lambda: mtf.optimize.MomentumOptimizer(0.1, 0.5),
    "adam": lambda: mtf.optimize.AdamWeightDecayOptimizer(0.01, weight_decay_rate=0.1),
    "adafactor": lambda: mtf.optimize.AdafactorOptimizer(beta1=0.5, min_dim_size_to_factor=2),
}


def rounded(values, dtype):
    return np.asarray(values).astype(dtype.as_numpy_dtype).astype(np.float64)


@NARROW
@pytest.mark.parametrize("devices", [1, 3, 4])
def test_sums_accumulate_in_float32_and_round_once(dtype, devices):
    values = rounded(1 + normal(1200, 2) / 50, dtype)
    with Model() as m:
        x, ones = m.tensor(values, "a c", dtype), m.tensor(np.ones((1200, 3)), "a d", dtype)
        a = dim(x, "a")
        fetches = [mtf.reduce_sum(x, reduced_dim=a), mtf.matmul(x, ones), mtf.cumsum(x, a)]
        total, product, running = m.run(fetches, f"x:{devices}", "a:x")
    expected = rounded(values.sum(0), dtype)
    assert total.dtype == product.dtype == dtype.as_numpy_dtype
    for found in (total, product[:, 0], running[-1]):
        assert_array_equal(found.astype(np.float64), expected)


def summed_over_devices(terms, dtype, result_dtype, **options):
    """The sum of the rows, with one on each device, and the bytes of an entry as it travels."""
    layout = f"x:{len(terms)}", "a:x"
    with Model() as m:
        x = m.tensor(terms, "a c", dtype)
        total = mtf.cast(mtf.reduce_sum(x, reduced_dim=dim(x, "a")), result_dtype)
        (sent,) = lower(m.mesh, *layout, **options)[0].collectives(total)
        return m.run(total, *layout, **options).astype(np.float64), sent.bytes / terms.shape[1]


@pytest.mark.parametrize("options", [{}, {"transport": "ring"}], ids=str)
def test_large_bfloat16_sums_travel_in_bfloat16(options):
    terms = rounded(normal(4, 2**17), tf.bfloat16)
    found, size = summed_over_devices(terms, tf.bfloat16, tf.bfloat16, **options)
    assert size == 2
    # Each of the three additions rounds.
    assert (np.abs(found - terms.sum(0)) <= 3 * 2**-8 * np.abs(terms).sum(0)).all()


@pytest.mark.parametrize(("devices", "size", "error"), [(64, 2, 0.02), (65, 4, 2**-8)])
def test_no_more_devices_round_a_sum_than_its_precision_allows(devices, size, error):
    terms = rounded(1 + normal(devices, 1024) / 2, tf.bfloat16)
    found, sent = summed_over_devices(terms, tf.bfloat16, tf.bfloat16, folded=True)
    assert sent == size
    assert np.sqrt(np.mean(np.square(found / terms.sum(0) - 1))) < error


def test_a_float16_sum_stays_finite_if_only_its_shares_would_overflow():
    terms = np.repeat([[60000.0], [60000], [-60000], [-50016]], 1024, 1)
    found, _ = summed_over_devices(terms, tf.float16, tf.float16)
    assert_array_equal(found, terms.sum(0))


def test_a_sum_of_float32_terms_is_finished_before_it_is_rounded():
    terms = np.repeat([[1001.0], [-1000]], 1024, 1)
    found, _ = summed_over_devices(terms, tf.float32, tf.bfloat16)
    assert_array_equal(found, terms.sum(0))


@NARROW
def test_the_gradient_of_a_gather_accumulates_in_float32(dtype):
    with Model() as m:
        table = m.tensor(np.zeros(3), "b", dtype)
        picked = mtf.gather(table, m.tensor(np.ones(4096, int), "a"), dim(table, "b"))
        found = m.run(mtf.gradients([picked], [table])[0], *SPLIT)
    assert_array_equal(found.astype(np.float64), [0, 4096, 0])


@corrects("ops.softmax")
def test_softmax_rounds_only_its_result():
    logits = rounded(4 * normal(4, 50), tf.bfloat16)
    with Model() as m:
        x = m.tensor(logits, "a b", tf.bfloat16)
        found = m.run(mtf.softmax(x, dim(x, "b")), *SPLIT)
    assert_allclose(found.astype(np.float64), tf.nn.softmax(logits), rtol=2**-8)


def test_float16_means_norms_softmax_and_masks_stay_in_range():
    values = rounded(300 * normal(2, 70000), tf.float16)
    with Model() as m:
        x = m.tensor(values, "a b", tf.float16)
        b = dim(x, "b")
        mask = mtf.cast(mtf.greater(mtf.range(m.mesh, b, tf.int32), 3), tf.float16) * -1e9
        fetches = [
            mtf.reduce_mean(mtf.abs(x)),
            mtf.layers.layer_norm(x, b),
            mtf.reduce_logsumexp(x * 0, b),
            mtf.softmax(x * 0 + mask, b),
        ]
        mean, norm, log_count, weights = m.run(fetches, *SPLIT)
    assert_allclose(mean, np.abs(values).mean(), rtol=1e-3)
    centred = values - values.mean(1, keepdims=True)
    assert_allclose(norm, centred / values.std(1, keepdims=True), atol=4e-3)
    assert_allclose(log_count, np.log(70000), rtol=1e-3)
    assert_array_equal(weights, np.tile((np.arange(70000) < 4) / 4, (2, 1)))


def test_dropout_draws_the_same_mask_in_every_precision():
    def kept(dtype):
        with Model() as m:
            y = mtf.dropout(m.tensor(np.ones(20000), "a", dtype), True, rate=0.002)
            return m.run(y).astype(np.float32) > 0

    assert 20 <= (~kept(tf.bfloat16)).sum() <= 60
    assert_array_equal(kept(tf.bfloat16), kept(tf.float16))


@corrects("optimize.SgdOptimizer.apply_grad")
def test_steps_too_small_for_the_activations_still_reach_the_weights():
    with Model() as m:
        w = m.variable("w", np.zeros(5), "a", activation_dtype=tf.float16)
        updates = m.minimize(mtf.reduce_sum(w) * 2**-14, mtf.optimize.SgdOptimizer(2**-13))
        _, stored = m.train(updates, 4, [], *SPLIT)
    assert stored["w"].dtype == np.float32
    assert_array_equal(stored["w"], [-(2**-25)] * 5)


@corrects("optimize.AdamWeightDecayOptimizer.apply_grad")
def test_adam_decays_weights_under_16_bit_activations():
    weights = rounded(normal(5), tf.bfloat16)
    with Model() as m:
        w = m.variable("w", weights, "a", activation_dtype=tf.bfloat16)
        _, stored = m.train(m.minimize(mtf.reduce_sum(w), OPTIMIZERS["adam"]()), 1, [], *SPLIT)
    assert_allclose(stored["w"], weights - 0.01 * (0.1 / (0.001**0.5 + 1e-6) + 0.1 * weights), 1e-5)
    assert_allclose([stored["w/adam_m"][0], stored["w/adam_v"][0]], [0.1, 0.001], rtol=1e-5)


def regression(m, dtype, factor=1.0):
    """A network of two layers on 7 examples. `factor` multiplies its loss."""
    x = m.tensor(normal(7, 4), "a c", dtype)
    first = m.variable("first", normal(4, 8) / 2, "c b", activation_dtype=dtype)
    second = m.variable("second", normal(8) / 2, "b", activation_dtype=dtype)
    y = mtf.to_float(mtf.matmul(mtf.tanh(mtf.matmul(x, first)), second))
    return mtf.reduce_mean(mtf.square(y - m.tensor(normal(7), "a"))) * factor


def trained(dtype, optimizer, factor=1.0, steps=20):
    with Model() as m:
        loss = regression(m, dtype, factor)
        history, stored = m.train(m.minimize(loss, optimizer()), steps, [loss], *SPLIT)
    return np.ravel(history) / factor, stored


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_mixed_precision_training_follows_float32(name):
    expected, _ = trained(tf.float32, OPTIMIZERS[name])
    assert expected[-1] < 0.9 * expected[0]
    for dtype, optimizer in [
        (tf.bfloat16, OPTIMIZERS[name]),
        (tf.float16, lambda: LossScaleOptimizer(OPTIMIZERS[name](), initial_scale=256)),
    ]:
        losses, stored = trained(dtype, optimizer)
        assert_allclose(losses, expected, atol=0.02 * expected[0])
        assert {x.dtype.name for x in stored.values() if x.dtype.kind != "i"} == {"float32"}


def test_loss_scaling_rescues_gradients_that_float16_would_lose():
    def sgd():
        return mtf.optimize.SgdOptimizer(0.1 * 2**30)

    expected, _ = trained(tf.float32, sgd, 2**-30)
    unscaled, _ = trained(tf.float16, sgd, 2**-30)
    scaled, stored = trained(tf.float16, lambda: LossScaleOptimizer(sgd(), 2**32), 2**-30)
    assert unscaled[-1] == unscaled[0]
    assert_allclose(scaled, expected, atol=0.01 * expected[0])
    assert set(stored) == {"first", "second", "global_step"}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflow_on_one_device_skips_the_whole_update(name):
    with Model() as m:
        tf.train.get_or_create_global_step()
        spike = tf.placeholder(tf.float32, [8])
        loss = regression(m, tf.float16)
        second = m.graph.name_to_variable["second"].value
        loss += mtf.reduce_sum(
            mtf.to_float(second) * mtf.import_tf_tensor(m.mesh, spike, second.shape)
        )
        optimizer = LossScaleOptimizer(OPTIMIZERS[name](), initial_scale=64, growth_interval=2)
        updates = m.minimize(loss, optimizer)
        lowering, config = lower(m.mesh, *SPLIT)
        step = lowering.train_step(updates, fetches=[lowering.summaries["loss_scale/skipped"]])
        variables = {v.op.name: tf.convert_to_tensor(v) for v in tf.global_variables()}
        skips, states = [], []
        with started(config) as session:
            for size in (0, 1e6, 0, 0, 0):
                skips += session.run(step, {spike: [0] * 7 + [size]})[1]
                states.append(session.run(variables))
    assert skips == [0, 1, 0, 0, 0]
    assert [state["loss_scale/scale"] for state in states] == [64, 32, 32, 64, 64]
    assert [state["global_step"] for state in states] == [1, 2, 3, 4, 5]
    for name in variables:
        if name.startswith(("first", "second")):
            assert_array_equal(states[1][name], states[0][name], name)
            assert not np.array_equal(states[2][name], states[1][name]), name


def test_loss_scaling_for_gradients_computed_in_a_serialized_step():
    optimizer = LossScaleOptimizer(mtf.optimize.SgdOptimizer(1.0), initial_scale=128)
    with Model() as m:
        x = m.tensor([1.0, 2, 3, 4], "a", tf.float16)

        def model(features):
            w = m.variable("w", 1.0, "", activation_dtype=tf.float16)
            return {"loss": optimizer.scaled(mtf.reduce_sum(features["x"] * w))}

        grads, _ = mtf.serialize_training_step({"x": x}, model, dim(x, "a"), 2)
        updates = optimizer.apply_grads(optimizer.unscaled(grads), m.graph.trainable_variables)
        assert m.train(updates, 1, [], *SPLIT)[1]["w"] == 1 - 10


def test_loss_scaling_refuses_misuse():
    sgd = mtf.optimize.SgdOptimizer(0.1)
    for arguments, options, message in [
        ([mtf.optimize.SgdOptimizer], {}, "Wrap a plain"),
        ([LossScaleOptimizer(sgd)], {}, "Wrap a plain"),
        ([sgd, 0], {}, "positive number"),
        ([sgd, "dynamic"], {}, "positive number"),
        ([sgd, 8], {"growth_interval": 5}, "fixed loss scale"),
        ([sgd], {"growth_interval": 0}, "at least 1"),
    ]:
        with pytest.raises(UserError, match=message):
            LossScaleOptimizer(*arguments, **options)
    with Model() as m, pytest.raises(UserError, match="did not come from a scaled loss"):
        w = m.variable("w", 1.0, "")
        LossScaleOptimizer(sgd).apply_grads(mtf.gradients([w * w], [w]), [w.operation])
