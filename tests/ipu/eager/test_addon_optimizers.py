import json

import numpy as np
import pytest
import tensorflow as tf

from meshipu import ipu
from tests.ipu.running import configure

optimizers, legacy = ipu.keras.optimizers, tf.keras.optimizers.legacy
RNG = np.random.default_rng(0)
START = np.float32(RNG.normal(size=[3, 2]))
# They shrink, so that AMSGrad's maximum matters.
GRADIENTS = np.float32(RNG.normal(size=[8, 3, 2]) * np.geomspace(1, 0.01, 8)[:, None, None])


def copied(optimizer, **custom_objects):
    config = json.dumps(optimizer.get_config(), default=float)
    return type(optimizer).from_config(json.loads(config), custom_objects)


def trained(optimizer, start=START, name="layer/kernel", gradients=GRADIENTS):
    weight = tf.Variable(start, name=name)
    for gradient in gradients:
        optimizer.apply_gradients([(tf.cast(gradient, weight.dtype), weight)])
    return weight


def adam(w, amsgrad=False, debiasing=True, decay=0.0, clip=None):
    """With a `clip` it is LAMB."""
    m = v = largest = 0
    for t, g in enumerate(np.float64(GRADIENTS), 1):
        m, v = 0.8 * m + 0.2 * g, 0.6 * v + 0.4 * g * g
        largest = np.maximum(largest, v) if amsgrad else v
        first, second = (1 - 0.8**t, 1 - 0.6**t) if debiasing else (1, 1)
        step = m / first / (np.sqrt(largest / second) + 0.01) + decay * w
        if clip and w.any():
            step *= min(np.linalg.norm(w), clip) / np.linalg.norm(step)
        w = w - 0.1 * step
    return w


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"debiasing": False}])
def test_adam_adds_epsilon_after_debiasing(options):
    optimizer = copied(optimizers.AdamIpuOptimizer(0.1, 0.8, 0.6, 0.01, **options))
    np.testing.assert_allclose(trained(optimizer), adam(START, **options), atol=1e-5)


@pytest.mark.parametrize(
    ("start", "options", "wanted"),
    [
        (START, {}, {"decay": 0.3, "clip": np.inf}),
        (0 * START, {}, {"decay": 0.3, "clip": np.inf}),
        (START, {"weight_norm_clip": 0.5}, {"decay": 0.3, "clip": 0.5}),
        (START, {"exclude_from_weight_decay": ["bias", "kernel$"]}, {"clip": np.inf}),
        (START, {"exclude_from_layer_adaptation": ["^layer"]}, {"decay": 0.3}),
    ],
)
def test_lamb_scales_its_step_to_the_weight(start, options, wanted):
    optimizer = copied(optimizers.LAMBIpuOptimizer(0.1, 0.8, 0.6, 0.01, 0.3, **options))
    np.testing.assert_allclose(trained(optimizer, start), adam(start, **wanted), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.2, "decay": 0.5},
        {"momentum": 0.7, "clipnorm": 0.1},
        {"momentum": 0.7, "nesterov": True},
        {"learning_rate": tf.keras.optimizers.schedules.ExponentialDecay(0.5, 2, 0.5)},
    ],
)
@pytest.mark.filterwarnings("ignore:The `lr` argument")
def test_sgd_is_that_of_keras(options):
    ours = trained(copied(optimizers.SGDIpuOptimizer(**options)))
    np.testing.assert_allclose(ours, trained(legacy.SGD(**options)), atol=1e-6)


def test_a_sparse_gradient_counts_as_a_dense_one():
    weight, optimizer = tf.Variable(START), optimizers.SGDIpuOptimizer(0.5)
    optimizer.apply_gradients([(tf.IndexedSlices(tf.ones([3, 2]), tf.constant([2, 0, 2])), weight)])
    np.testing.assert_allclose(weight, START - [[0.5], [0], [1]], atol=1e-6)


def test_wide_slots_of_a_half_weight_survive_a_checkpoint(tmp_path):
    def make():
        return copied(optimizers.AdamIpuOptimizer(0.1, m_dtype=tf.float32, v_dtype=np.float32))

    optimizer, again = make(), make()
    # The squares of these are too small for float16.
    weight = trained(optimizer, np.float16(START), gradients=[np.full([3, 2], 2.0**-13)])
    np.testing.assert_allclose(weight, START - 0.1, atol=2e-3)
    path = tf.train.Checkpoint(o=optimizer, w=weight).save(str(tmp_path / "state"))
    other = tf.Variable(np.float16(START))
    tf.train.Checkpoint(o=again, w=other).restore(path).expect_partial()
    again.apply_gradients([(tf.zeros_like(other), other)])
    np.testing.assert_allclose(again.get_slot(other, "v"), 2.0**-26 * 0.000999, rtol=1e-4)


def halve(gradient, variable):
    return gradient / 2


def test_wrappers_nest_and_share_the_inner_state():
    mapped = optimizers.MapGradientOptimizerInvertedChaining
    inner = mapped(mapped(legacy.Adam(1.0), lambda g, _: g + 1), halve)
    optimizer = optimizers.GradientAccumulationOptimizer(inner, 4, reduction_method="mean")
    with pytest.raises(ValueError, match="function 'halve'"):
        copied(optimizer)
    optimizer = copied(optimizer, halve=halve, **{"<lambda>": lambda g, _: g + 1})
    optimizer.learning_rate = 0.1
    means = GRADIENTS.reshape(2, 4, 3, 2).mean(1)
    plain = legacy.Adam(0.1)
    wanted = trained(plain, gradients=means / 2 + 1)
    np.testing.assert_allclose(trained(optimizer), wanted, atol=1e-6)
    for ours, theirs in zip(optimizer.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.GradientAccumulationOptimizer(optimizers.SGDIpuOptimizer(0.1, 0.5), 2),
        lambda: optimizers.GradientAccumulationOptimizer(
            optimizers.CrossReplicaOptimizer(legacy.SGD(0.1, 0.5)), 2
        ),
        lambda: ipu.optimizers.GradientAccumulationOptimizerV2(
            tf.compat.v1.train.MomentumOptimizer(0.1, 0.5), 2
        ),
    ],
)
def test_replicas_accumulate_across_runs_of_a_plain_loop(strategy, make):
    configure(2)
    weight, optimizer = tf.Variable(START), make()

    @tf.function
    def train(iterator, steps):
        for _ in tf.range(steps):
            optimizer.apply_gradients([(next(iterator), weight)])

    iterator = iter(tf.data.Dataset.from_tensor_slices(GRADIENTS))
    strategy.run(train, [iterator, tf.constant(1)])
    np.testing.assert_array_equal(weight, START)
    strategy.run(train, [iterator, tf.constant(3)])
    first, second = GRADIENTS.reshape(2, 4, 3, 2).sum(1)
    np.testing.assert_allclose(weight, START - 0.1 * (1.5 * first + second), atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("name", ["m.h5", "m"])
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_saved_model_loads_with_its_optimizer(tmp_path, name):
    model = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=[3])])
    inner = optimizers.LAMBIpuOptimizer(0.1, m_dtype=tf.float16)
    model.compile(optimizers.GradientAccumulationOptimizer(inner, 2), "mse")
    model.fit(GRADIENTS[..., 0], GRADIENTS[:, 0], batch_size=2, verbose=0)
    assert inner.iterations == 2
    model.save(str(tmp_path / name))
    loaded = tf.keras.models.load_model(str(tmp_path / name)).optimizer
    assert type(loaded) is type(model.optimizer)
    assert loaded.get_config() == model.optimizer.get_config()
    if name.endswith("h5"):  # Keras restores the slots of these optimizers from no SavedModel.
        for ours, theirs in zip(loaded.get_weights(), inner.get_weights(), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: optimizers.AdamIpuOptimizer(beta_2=1), ValueError, r"beta_2` must be in \[0, 1\)"),
        (lambda: optimizers.AdamIpuOptimizer(m_dtype=tf.int32), ValueError, "floating-point"),
        (lambda: optimizers.AdamIpuOptimizer(momentum=0.9), TypeError, "momentum"),
        (lambda: optimizers.LAMBIpuOptimizer(exclude_from_weight_decay="b"), ValueError, "list"),
        (lambda: optimizers.LAMBIpuOptimizer(exclude_from_weight_decay=["("]), ValueError, "read"),
        (lambda: optimizers.GradientAccumulationOptimizer(legacy.SGD(), 0), ValueError, "least 1"),
        (lambda: optimizers.CrossReplicaOptimizer("sgd"), TypeError, "wraps one of"),
        (lambda: optimizers.ALSOptimizer(legacy.SGD()), NotImplementedError, "no ALSOptimizer"),
    ],
)
def test_mistakes_are_named(use, error, message):
    with pytest.raises(error, match=message):
        use()
