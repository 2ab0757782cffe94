"""The numbers of `fit`, `evaluate` and `predict`, and where they are computed."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from meshipu import ipu
from meshipu.compat.internals.graphs import find_function
from meshipu.ipu._tracing import binding
from tests.ipu.keras import models
from tests.ipu.keras.models import FEATURES, TARGETS, WEIGHTS, X, assert_close, fit_four, one_weight

full = pytest.mark.full


def slow(*case):
    return pytest.param(*case, marks=full)


def result(model):
    loss = fit_four(model).history["loss"][0]
    return [model.get_weights()[0].item(), loss]


@pytest.mark.parametrize("steps", [slow(1), slow(2), slow(4), 8])
def test_steps_per_execution_changes_no_number(steps):
    model = one_weight(steps=steps)
    assert_close(result(model), [0.502732, 5.22571])
    assert (model.optimizer.iterations, model.steps_per_execution) == (4, steps)


@pytest.mark.parametrize(
    "ipus, count, method, expected",
    [
        slow(1, 4, "sum", [0.4, 7.5]),
        slow(1, 4, "mean", [0.85, 7.5]),
        slow(1, 4, "running_mean", [0.85, 7.5]),
        (2, 2, "mean", [0.7, 10]),
    ],
)
def test_gradients_are_accumulated_and_then_summed_over_replicas(ipus, count, method, expected):
    model = one_weight(ipus, count)
    model.set_gradient_accumulation_options(count, method)
    assert_close(result(model), expected)
    assert model.optimizer.iterations == 1


@pytest.mark.parametrize("averaged, loss", [slow(False, 7.5), (True, 3.91667)])
def test_a_pipeline_of_one_weight(averaged, loss):
    model = one_weight(2, 4, [0, 1])
    model.set_pipelining_options(4, accumulate_outfeed=averaged)
    assert_close(result(model), [0.4, loss])


@pytest.mark.parametrize(
    "method, loss",
    [
        slow("NONE", 8.48),
        ("list", np.array([4.145, 8.48])),
        slow("SUM", 12.625),
        slow("Mean", 6.3125),
    ],
)
@pytest.mark.parametrize("steps", [1, slow(2)])
def test_each_replica_keeps_its_own_metrics(method, loss, steps):
    model = one_weight(2, steps)
    model.set_replication_options(method)
    assert_close(result(model), [0.45, loss])


@pytest.mark.parametrize(
    "make, homes, schedule",
    [
        slow(models.sequential, [0, 0, 0, 0, 1, 1, 1, 1], "Interleaved"),
        (models.functional, [0, 0, 0, 0, 1, 1], "Grouped"),
        slow(models.subclass, [0, 0, 0, 0, 1, 1, 1], "Sequential"),
    ],
)
@pytest.mark.parametrize("later_optimizer", [False, slow(True)])
def test_replicas_accumulation_and_stages_together(make, homes, schedule, later_optimizer):
    kinds = keras.optimizers.experimental if later_optimizer else keras.optimizers

    def optimizer():
        # With the usual epsilon, Adam would blow up the rounding of a gradient that is zero.
        return kinds.Adam(0.01, epsilon=0.01, global_clipnorm=2.0)

    with models.on(4, recompute=later_optimizer):
        model = make()
        model.compile(optimizer(), "mse", weighted_metrics=[], steps_per_execution=4)
    model.set_pipelining_options(2, pipeline_schedule=ipu.pipelining_ops.PipelineSchedule[schedule])
    plain, losses = models.oracle(make, model.get_weights(), optimizer(), 2, 2, epochs=2)
    log = model.fit(FEATURES, TARGETS, 3, 2, 0, sample_weight=WEIGHTS, shuffle=False).history
    assert_close([model.get_weights(), log["loss"]], [plain.get_weights(), losses])
    places = [models.devices_of(model, x) for x in model.trainable_weights]
    assert places == [[k, 2 + k] for k in homes]
    slots = [x for x in model.optimizer.variables() if x.shape.rank]
    assert sorted(models.devices_of(model, x) for x in slots) == sorted(places * 2)


@full
@pytest.mark.parametrize("make", [models.functional, models.subclass])
def test_a_pipeline_evaluates_and_predicts(make):
    with models.on(4):
        model = make()
        model.compile(loss="mse", metrics=["mae"], steps_per_execution=4)
    plain = make(models.unstaged)
    plain.set_weights(model.get_weights())
    plain.compile(loss="mse", metrics=["mae"])
    assert_close(model.predict(FEATURES, 3, 0), plain(FEATURES).numpy())
    second = np.arange(48) // 3 % 2 == 1
    assert_close(
        model.evaluate(FEATURES, TARGETS, 3, 0),
        plain.evaluate(FEATURES[second], TARGETS[second], 3, 0),
    )


@pytest.mark.parametrize("make", [slow(models.functional), models.subclass])
def test_each_stage_of_each_replica_computes_on_its_own_device(make, monkeypatch):
    def devices(kind):
        def kinds(op):
            if not op.type.endswith("PartitionedCall"):
                return [op.type]
            function = find_function(op.graph, op.get_attr("f").name)
            return [node.op for node in function.cached_definition.node_def]

        ops = spy.call_args.args[0].region.graph.get_operations()
        return {int(op.device[-1]) for op in ops if op.device and kind in kinds(op)}

    monkeypatch.setattr(binding, "emit", spy := mock.Mock(wraps=binding.emit))
    with models.on(4):
        model = make()
        model.compile("sgd", "mse", steps_per_execution=2)
    model.set_pipelining_options(2, device_mapping=[1, 0])
    model.fit(FEATURES[:12], TARGETS[:12], 3, verbose=0)
    first, first_backward = ("Abs", "Sign") if make is models.functional else ("Tanh", "TanhGrad")
    assert devices(first) == devices(first_backward) == {1, 3}
    assert devices("SquaredDifference") == {0, 2}


@pytest.mark.parametrize(
    "rows, steps, per_execution, expected",
    [(96, 2, 2, 4), slow(60, None, 3, 60), slow(62, None, 5, 60)],
)
def test_predictions_come_in_the_order_of_the_data(rows, steps, per_execution, expected):
    x = np.arange(rows, dtype=np.float64)[:, None]
    assert_close(one_weight(2, per_execution).predict(x, 2, 0, steps), x[:expected])


@full
@pytest.mark.parametrize("as_dataset", [False, True])
def test_each_epoch_drops_the_same_last_batch(as_dataset, caplog):
    x = np.float64([[1], [2], [3], [4], [100]])
    data = [tf.data.Dataset.from_tensor_slices((x, 0 * x)).batch(1, True)] if as_dataset else []
    model = one_weight(2)
    model.fit(*data or [x, 0 * x, 1], epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights()[0], 0.45**2)
    assert "The last 1 of 5 batches are dropped" in caplog.text


@full
def test_a_long_dataset_goes_on_and_validation_starts_again():
    data = tf.data.Dataset.from_tensor_slices((X, 0 * X)).batch(1, True)
    model = one_weight(steps=2)
    log = model.fit(data, epochs=2, steps_per_epoch=2, validation_data=data, verbose=0).history
    assert_close(log["val_loss"], [7.5 * (0.98 * 0.92) ** 2, 7.5 * 0.502732**2])


@full
def test_data_that_runs_out_ends_the_training_between_updates():
    data = tf.data.Dataset.from_tensor_slices((X, 0 * X)).batch(1, True).filter(lambda *_: True)
    model = one_weight(steps=3)
    model.set_gradient_accumulation_options(3)
    model.fit(data, epochs=5, steps_per_epoch=3, verbose=0)
    assert_close(model.get_weights()[0], 1 - 0.02 * 14)


@full
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tf.compat.v1.train.GradientDescentOptimizer(0.01),
        lambda: keras.optimizers.SGD(lr=0.01, decay=0.5),
        lambda: keras.optimizers.experimental.SGD(0.01),
        lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.01)),
    ],
)
@pytest.mark.parametrize("count, weight", [(2, 0.4), (1, None)])
def test_every_kind_of_optimizer_sums_over_replicas(optimizer, count, weight):
    model = one_weight(2)
    with model.distribute_strategy.scope():
        model.compile(optimizer(), "mse", steps_per_execution=2)
    model.set_gradient_accumulation_options(count)
    decays = getattr(model.optimizer, "_initial_decay", 0) == 0.5
    assert_close(result(model)[0], weight or 0.9 * (1 - 0.5 / (1.5 if decays else 1)))


@full
def test_masks_and_dictionaries_cross_stages():
    def make(stage):
        ids = keras.Input([4], dtype="int32", name="ids")
        with stage(0):
            x = keras.layers.Embedding(9, 3, mask_zero=True)(ids)
        with stage(1):
            x = keras.layers.GRU(3)(x)
            y = {name: keras.layers.Dense(n, name=name)(x) for name, n in (("a", 1), ("b", 2))}
        model = keras.Model({"ids": ids}, y)
        model.compile("sgd", "mse", loss_weights={"a": 1, "b": 3}, steps_per_execution=2)
        return model

    with models.on(2):
        model = make(ipu.keras.PipelineStage)
    model.set_pipelining_options(2, gradient_accumulation_reduction_method="mean")
    plain = make(models.unstaged)
    plain.set_weights(model.get_weights())
    x = {"ids": np.random.default_rng(0).integers(3, size=(48, 4))}
    y = {"a": TARGETS[:, :1], "b": TARGETS}
    logs = [m.fit(x, y, n, shuffle=False, verbose=0).history for m, n in ((model, 6), (plain, 12))]
    assert_close([model.get_weights(), logs[0]], [plain.get_weights(), logs[1]])
    assert_close(model.predict(x, 6, 0), plain.predict(x, 6, 0))


@full
def test_all_replicas_predict_with_the_statistics_that_are_saved():
    with models.on(2):
        model = keras.Sequential([keras.layers.BatchNormalization(momentum=0.5)])
        model.compile("sgd", "mse")
    fit_four(model)
    assert_close(model.predict(X, 1, 0), model(X).numpy())


@full
def test_stages_survive_what_a_usual_classifier_has():
    def make():
        own = [keras.layers.Reshape([5, 1]), keras.layers.Conv1D(3, 2), keras.layers.LSTM(3)]
        model = keras.Sequential([keras.Input([5]), *own, keras.layers.Dense(1, "sigmoid")])
        model.compile("sgd", "bce", ["acc", keras.metrics.AUC(name="auc")], steps_per_execution=4)
        return model

    with models.on(2):
        model = make()
    model.set_pipeline_stage_assignment([0, 0, 1, 1])
    model.set_pipelining_options(2, gradient_accumulation_reduction_method="running_mean")
    plain = make()
    plain.set_weights(model.get_weights())
    labels = np.int32(TARGETS[:, 0] > 0)
    options = {"y": labels, "class_weight": {0: 1, 1: 2}, "shuffle": False, "verbose": 0}
    logs = [m.fit(FEATURES, batch_size=n, **options).history for m, n in ((model, 3), (plain, 6))]
    assert_close([model.get_weights(), logs[0]], [plain.get_weights(), logs[1]])


@full
def test_a_models_own_steps_give_the_logs_and_the_predictions():
    class Own(keras.Sequential):
        def test_step(self, data):
            return {"sign": 1.0 if tf.reduce_sum(data[0]) > 3 else -1.0}

        def predict_step(self, x):
            return {"text": tf.strings.as_string(self(x)[:, 0], 0)}

    with models.on(2):
        model = Own([keras.layers.Rescaling(2)])
        model.compile(steps_per_execution=2)
    model.set_replication_options("list")
    assert model.evaluate(X, X, 1, 0, return_dict=True)["sign"].tolist() == [-1, 1]
    assert model.predict(X, 1, 0)["text"].tolist() == [b"2", b"4", b"6", b"8"]


@full
def test_the_batch_methods_still_work():
    model = one_weight()
    assert_close(model.train_on_batch(X, 0 * X), 7.5)
    assert_close(model.predict_on_batch(X), 0.85 * X)
    assert_close(model.test_on_batch(X, 0 * X), 7.5 * 0.85**2)
