"""What is refused before anything runs."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from meshipu import ipu
from tests.activation.commands import python
from tests.ipu.keras import models
from tests.ipu.keras.models import X, fit_four, one_weight


def rows():
    return tf.data.Dataset.from_tensor_slices((X, X))


@pytest.mark.parametrize(
    "arguments, phrase",
    [
        (lambda: {"x": X, "y": X, "batch_size": 3}, "divisible by the batch size"),
        (lambda: {"x": X, "y": X, "batch_size": 4}, "fewer than the 2 replicas"),
        (lambda: {"x": rows().repeat(3).batch(2, True)}, r"\(2\) must be a divisor .* \(3\)"),
        (lambda: {"x": rows().batch(2)}, "drop_remainder"),
        (lambda: {"x": rows().batch(1, True).repeat()}, "number of steps"),
        (lambda: {"x": rows().batch(1, True).filter(lambda *_: True)}, "number of steps"),
        (lambda: {"x": rows().batch(1, True), "steps_per_epoch": 8}, "enough data"),
        (lambda: {"x": rows().batch(1, True), "steps_per_epoch": 2, "epochs": 3}, "enough data"),
        (lambda: {"x": (pair for pair in [(X, X)])}, "generator cannot feed"),
        (lambda: {"x": X, "y": X, "batch_size": 2, "validation_data": (X[1:], X[1:])}, "divisible"),
        (lambda: {"x": X, "y": X, "batch_size": 1, "validation_split": 0.25}, "fewer than"),
    ],
)
def test_unfit_data(arguments, phrase):
    given, model = arguments(), one_weight(2, 2)
    with pytest.raises(ValueError, match=phrase):
        model.fit(**given)
    assert model.optimizer.iterations == 0


def test_the_accumulation_count_divides_the_steps_in_force():
    model = one_weight(steps=8)
    model.set_gradient_accumulation_options(8)
    with pytest.raises(RuntimeError, match=r"\(4\) is not divisible by .* \(8\)"):
        fit_four(model)


@pytest.mark.parametrize(
    "method, arguments, error, phrase",
    [
        ("gradient_accumulation", {"gradient_accumulation_steps_per_replica": 0}, ValueError, "1"),
        ("gradient_accumulation", {"gradient_accumulation_reduction_method": 1}, ValueError, "SUM"),
        ("gradient_accumulation", {"opt": None}, ValueError, "sets that itself"),
        ("gradient_accumulation", {"dtpye": None}, TypeError, "'dtype'"),
        ("gradient_accumulation", {"experimental_normalize_gradients": True}, ValueError, "mean"),
        ("pipelining", {"gradient_accumulation_steps_per_replica": 2.0}, ValueError, "whole"),
        ("pipelining", {"device_mapping": (0, 1)}, ValueError, "list of integers"),
        ("pipelining", {"device_mapping": [0, [1]]}, ValueError, "whole number"),
        ("pipelining", {"repeat_count": 2}, ValueError, "sets that itself"),
        ("pipelining", {"pipeline_schedule": "fast"}, ValueError, "PipelineSchedule"),
        ("replication", {"replicated_metric_reduction_method": "max"}, ValueError, "LIST"),
        ("infeed_queue", {"dataset": None}, ValueError, "sets that itself"),
        ("outfeed_queue", {"outfeed_mode": None}, ValueError, "sets that itself"),
    ],
)
def test_bad_options(method, arguments, error, phrase):
    with pytest.raises(error, match=phrase):
        getattr(one_weight(), f"set_{method}_options")(**arguments)


@pytest.mark.parametrize("method", ["train_step", "make_train_function"])
def test_a_training_loop_of_the_models_own(method):
    with models.on(1):
        model = type("Own", (keras.Sequential,), {method: lambda *_: None})([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match=f"`{method}` .* overridden"):
        fit_four(model)


def test_what_compile_is_given():
    class Own(keras.optimizers.SGD):
        def minimize(self, *args, **kwargs):
            pass

    model = one_weight()
    model.set_gradient_accumulation_options(2)
    with model.distribute_strategy.scope():
        model.compile(Own(), "mse", steps_per_execution=2)
    with pytest.raises(ValueError, match="must not override `minimize`"):
        fit_four(model)
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(RuntimeError, match="cannot run eagerly"):
        fit_four(model)
    with pytest.raises(ValueError, match="has to be a number"):
        model.compile("sgd", "mse", steps_per_execution="auto")


def test_shards_are_no_stages():
    def call(x):
        with ipu.scopes.ipu_shard(1):
            return tf.tanh(x)

    with models.on(2), pytest.raises(ValueError, match="pipeline stages instead"):
        keras.Sequential([keras.layers.Lambda(call)]).predict(X, 1, 0)


def test_other_models_stay_stock():
    one_weight()
    with ipu.ipu_strategy.IPUStrategy(enable_keras_extensions=False).scope():
        assert not hasattr(keras.Sequential(), "set_pipelining_options")
    model = keras.Sequential([keras.layers.Activation("linear")])
    with pytest.raises(AttributeError, match="IPUStrategy's scope"):
        model.set_pipelining_options(2)
    with pytest.raises(RuntimeError, match="scope"), ipu.keras.PipelineStage(0):
        pass
    np.testing.assert_array_equal(model.predict(X, 3, 0), X)


def test_the_first_releases_classes():
    with pytest.raises(RuntimeError, match=r"Make a tf\.keras model"):
        ipu.keras.Sequential([])


@pytest.mark.full
@pytest.mark.parametrize(
    "before, inside",
    [("import keras; x = keras.Input([1])", "keras.Model(x, x + 1)"), ("", "import keras")],
)
def test_keras_3_is_refused(before, inside):
    program = (
        f"from meshipu import ipu\n{before}\n"
        "try:\n"
        "    with ipu.ipu_strategy.IPUStrategy().scope():\n"
        f"        {inside}\n"
        "except (ImportError, RuntimeError) as error:\n"
        "    print(error)\n"
        "import keras; print(keras.__version__[0], keras.Sequential().layers)"
    )
    refusal, afterwards = python("-c", program).stdout.splitlines()
    assert "Keras 3" in refusal
    assert "meshipu.activate()" in refusal
    assert afterwards == "3 []"
