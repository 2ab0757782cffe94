"""AdamW, clipping and schedules, against NumPy in float64."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.nn.optimizers import AdamW, Clipped, warmup_cosine, warmup_linear
from tests.named.running import Model, normal

STEPS = 4
X, Y = normal(STEPS, 6, 5), normal(STEPS, 6, 3)
START = {"in": normal(5, 7), "norm/scale": normal(7), "out": normal(7, 3), "bias": normal(3)}
DIMS = {"in": "x hidden", "norm/scale": "hidden", "out": "hidden y", "bias": "y"}


def train(optimizer, x=X, dtype=tf.float32, **options):
    with Model() as model:
        step = tf.train.get_or_create_global_step()
        w = {k: model.variable(k, v, DIMS[k], activation_dtype=dtype) for k, v in START.items()}
        x, y = (
            mtf.import_tf_tensor(model.mesh, tf.gather(tf.cast(v, dtype), step), shape)
            for v, shape in ((x, [("batch", 6), ("x", 5)]), (Y, [("batch", 6), ("y", 3)]))
        )
        hidden = meshipu.stage_boundary(mtf.matmul(x, w["in"]) * w["norm/scale"])
        error = mtf.to_float(mtf.matmul(hidden, w["out"]) + w["bias"] - y)
        updates = model.minimize(mtf.reduce_mean(mtf.square(error)), optimizer)
        return model.train(updates, STEPS, **options)[1]


def gradients(w, step, max_norm):
    inner = X[step] @ w["in"]
    hidden = inner * w["norm/scale"]
    d_out = 2 * (hidden @ w["out"] + w["bias"] - Y[step]) / Y[step].size
    d_hidden = d_out @ w["out"].T
    grads = {
        "in": X[step].T @ (d_hidden * w["norm/scale"]),
        "norm/scale": (d_hidden * inner).sum(0),
        "out": hidden.T @ d_out,
        "bias": d_out.sum(0),
    }
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in grads.values()]))
    return {k: g * min(1, max_norm / (norm + 1e-6)) for k, g in grads.items()}


def adamw(rates, max_norm=np.inf, decayed=("in", "out"), betas=(0.9, 0.999), epsilon=1e-8):
    """`rates` has the rate of each step that is taken. The weight decay is 0.3."""
    w = {k: v.astype(np.float64) for k, v in START.items()}
    m, v = dict.fromkeys(w, 0), dict.fromkeys(w, 0)
    for t, (step, rate) in enumerate(rates.items(), 1):
        for k, g in gradients(w, step, max_norm).items():
            m[k] = betas[0] * m[k] + (1 - betas[0]) * g
            v[k] = betas[1] * v[k] + (1 - betas[1]) * g**2
            direction = m[k] / (1 - betas[0] ** t) / (np.sqrt(v[k] / (1 - betas[1] ** t)) + epsilon)
            w[k] = w[k] * (1 - rate * 0.3 * (k in decayed)) - rate * direction
    return w


def assert_weights(actual, expected, tolerance=2e-6):
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=tolerance, err_msg=name)


def full(**options):
    return pytest.param(options, marks=pytest.mark.full)


@pytest.mark.conformance
@pytest.mark.parametrize(
    "options",
    [
        {"mesh_shape": "a:2,b:2", "layout": "batch:a,hidden:b", "shard_state": "optimizer"},
        full(),
        full(mesh_shape="a:4", layout="batch:a", shard_state="weights"),
        full(mesh_shape="stage:2,a:2", layout="x:a", micro_batches=3),
        full(micro_batches=2),
    ],
    ids=str,
)
def test_clipped_adamw_follows_numpy(options):
    optimizer = Clipped(AdamW(lambda step: 0.1 / (step + 1), 0.3, epsilon=1e-2), 15)
    rates = {step: 0.1 / (step + 1) for step in range(STEPS)}
    expected = adamw(rates, 15, epsilon=1e-2)
    assert np.abs(expected["in"] - adamw(rates, epsilon=1e-2)["in"]).max() > 1e-3
    assert_weights(train(optimizer, **options), expected)


def test_betas_and_the_choice_of_what_decays():
    optimizer = AdamW(0.05, 0.3, 0, 0.5, decays=lambda variable: variable.name == "bias")
    expected = adamw(dict.fromkeys(range(STEPS), 0.05), decayed=["bias"], betas=(0, 0.5))
    assert_weights(train(optimizer), expected)


@pytest.mark.parametrize("clips_outside", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_step_that_loss_scaling_skips_is_not_counted(clips_outside):
    x, inner = X.copy(), AdamW(0.05, 0.3, epsilon=1e-2)
    x[1, 2, 3] = np.inf
    optimizer = meshipu.LossScaleOptimizer(inner if clips_outside else Clipped(inner, 15), 8)
    actual = train(Clipped(optimizer, 15) if clips_outside else optimizer, x, tf.float16)
    assert actual["bias/adam_steps"] == 3
    assert_weights(actual, adamw(dict.fromkeys([0, 2, 3], 0.05), 15, epsilon=1e-2), 1e-3)


def test_weights_keep_the_digits_that_their_activations_lack():
    assert_weights(train(AdamW(1e-6, 0.3), dtype=tf.bfloat16), START, 1e-5)


@pytest.mark.parametrize("max_norm", [0.5, 1e3])
def test_any_optimizer_can_be_clipped(max_norm):
    w = START
    for step in range(STEPS):
        w = {k: w[k] - 0.01 * g for k, g in gradients(w, step, max_norm).items()}
    assert_weights(train(Clipped(mtf.optimize.SgdOptimizer(0.01), max_norm)), w)


def test_schedules():
    steps = np.arange(1, 15)
    warmup, share = np.minimum(steps / 3, 1), np.minimum(steps / 10, 1)
    cosine = 0.05 + 0.95 * np.cos(share * np.pi / 2) ** 2
    np.testing.assert_allclose(warmup_cosine(2, 3, 10)(steps - 1), 2 * warmup * cosine, rtol=1e-5)
    np.testing.assert_allclose(warmup_linear(2, 0, 10, 0)(steps - 1), 2 - 2 * share, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AdamW("1e-3"), "learning_rate is '1e-3'; it must be a schedule or a number"),
        (lambda: AdamW(0.1, -1), "weight_decay is -1"),
        (lambda: AdamW(0.1, beta_2=1), "beta_2 is 1; it must be at least 0 and below 1"),
        (lambda: AdamW(0.1, decays=["bias"]), "a function of a variable"),
        (lambda: Clipped(AdamW, 1), "Wrap a Mesh TensorFlow optimizer"),
        (lambda: Clipped(AdamW(0.1), 0), "max_norm is 0"),
        (lambda: Clipped(AdamW(0.1), 1).apply_grad(None, None), "all the gradients at once"),
        (lambda: warmup_cosine(0.1, 0.1, 10), "warmup_steps is 0.1; it must be a whole number"),
        (lambda: warmup_linear(0.1, 1, 10, floor=2), "floor is 2"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(meshipu.UserError, match=message):
        make()
