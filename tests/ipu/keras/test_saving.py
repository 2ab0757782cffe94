"""Stages and options in configs and files, and training that goes on from them."""

import json

import numpy as np
import pytest
import tf_keras as keras

from meshipu.ipu.keras._models import extension
from tests.activation.commands import python
from tests.ipu.keras import models
from tests.ipu.keras.models import FEATURES, TARGETS, assert_close, stages_of

CLASSES = {"Subclass": models.Subclass, "Block": models.Block}
MAKERS = [models.sequential, models.functional, models.subclass]


def prepared(make):
    with models.on(4):
        model = make()
        model.compile(keras.optimizers.Adam(0.01, epsilon=0.01), "mse", steps_per_execution=4)
    if make is models.subclass:  # These are not the stages that its `call` has.
        block, *others = records = model.get_pipeline_stage_assignment()
        for record in (*block.pipeline_stage_assignments[1:], *others):
            record.pipeline_stage = 1
        model.set_pipeline_stage_assignment(records)
    model.set_gradient_accumulation_options(3)
    model.set_pipelining_options(2, [1, 0], True, "running_mean")
    model.set_replication_options("sum")
    model.set_asynchronous_callbacks(True)
    model.set_infeed_queue_options(prefetch_depth=5)
    model.set_outfeed_queue_options(buffer_depth=2)
    return model


def fit(model, *callbacks, **options):
    return model.fit(FEATURES, TARGETS, 3, 2, 0, list(callbacks), shuffle=False, **options)


class Interruption(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations > 4:
            raise KeyboardInterrupt


def assert_alike(loaded, model):
    assert stages_of(loaded) == stages_of(model)
    assert extension.of(loaded).options == extension.of(model).options


@pytest.mark.parametrize("make", MAKERS)
def test_a_config_keeps_stages_and_options(make):
    model = prepared(make)
    config = json.loads(model.to_json())["config"]
    with models.on(4):
        loaded = type(model).from_config(config)
        loaded.build((None, 5))
    assert_alike(loaded, model)
    assert not hasattr(type(model).from_config(config), "set_pipelining_options")


@pytest.mark.full
@pytest.mark.parametrize(
    "make, name",
    [
        (make, name)
        for make in MAKERS
        for name in ("model", "model.h5", "model.keras")
        if (make, name) != (models.subclass, "model.h5")
    ],
)
def test_an_interrupted_fit_goes_on_from_its_checkpoint(make, name, tmp_path):
    model, path = prepared(make), str(tmp_path / name)
    first = model.get_weights()
    with pytest.raises(KeyboardInterrupt):
        fit(model, keras.callbacks.ModelCheckpoint(path), Interruption())
    with models.on(4):
        loaded = keras.models.load_model(path, CLASSES)
    assert_alike(loaded, model)
    fit(loaded, initial_epoch=1)
    whole = prepared(make)
    whole.set_weights(first)
    fit(whole)
    assert_close(loaded.get_weights(), whole.get_weights())
    assert loaded.optimizer.iterations == 8
    assert models.devices_of(loaded, loaded.trainable_weights[0]) == [1, 3]


@pytest.mark.full
@pytest.mark.parametrize("assigned", [False, True])
def test_a_subclass_has_no_stages_without_its_class(assigned, tmp_path):
    with models.on(2):
        model = models.subclass()
    if assigned:
        model.set_pipeline_stage_assignment(model.get_pipeline_stage_assignment())
    model.save(tmp_path)
    with models.on(2):
        loaded = keras.models.load_model(tmp_path)
    with pytest.raises(ValueError, match="custom_objects"):
        loaded.predict(FEATURES, 3, 0)
    loaded.reset_pipeline_stage_assignment()
    assert_close(loaded.predict(FEATURES, 3, 0), model(FEATURES))


@pytest.mark.full
def test_a_backup_is_restored(tmp_path):
    whole, model, again = (prepared(models.sequential) for _ in range(3))
    model.set_weights(whole.get_weights())
    with pytest.raises(KeyboardInterrupt):
        fit(model, keras.callbacks.BackupAndRestore(str(tmp_path)), Interruption())
    assert fit(again, keras.callbacks.BackupAndRestore(str(tmp_path))).epoch == [1]
    fit(whole)
    assert_close(again.get_weights(), whole.get_weights())


@pytest.mark.full
def test_keras_alone_opens_the_files(tmp_path):
    cases = [(models.functional, "a"), (models.sequential, "b.h5"), (models.subclass, "c.keras")]
    for make, name in cases:
        prepared(make).save(tmp_path / name)
    program = (
        "import sys, tf_keras as keras\n"
        "class Block(keras.Model):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.wide, self.narrow = keras.layers.Dense(6), keras.layers.Dense(5)\n"
        "    def call(self, x):\n"
        "        return self.narrow(self.wide(x))\n"
        "class Subclass(keras.Model):\n"
        "    def __init__(self, staged):\n"
        "        super().__init__()\n"
        "        self.block, self.last = Block(), keras.layers.Dense(2)\n"
        "        self.scale = self.add_weight('scale', [5])\n"
        "    def call(self, x):\n"
        "        return self.last(self.block(x))\n"
        "for path in sys.argv[1:]:\n"
        "    print(len(keras.models.load_model(path, {'Subclass': Subclass}).weights))\n"
    )
    paths = [str(tmp_path / name) for _, name in cases]
    assert python("-c", program, *paths).stdout.split() == ["6", "10", "7"]


@pytest.mark.parametrize("asynchronous", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_backup_from_the_middle_of_an_epoch_repeats_no_batch(asynchronous, tmp_path):
    def train(*callbacks):
        model = models.one_weight(ipus=2, steps=2)
        model.set_asynchronous_callbacks(asynchronous)
        model.fit(x, 0 * x, 1, 2, 0, list(callbacks), shuffle=False)
        return model.get_weights()[0].item()

    def interrupt(batch, logs):
        raise KeyboardInterrupt

    x = FEATURES[:12, :1]
    backups = [keras.callbacks.BackupAndRestore(str(tmp_path), save_freq=1) for _ in range(2)]
    with pytest.raises(KeyboardInterrupt):
        train(backups[0], keras.callbacks.LambdaCallback(on_train_batch_end=interrupt))
    assert_close(train(backups[1]), np.prod(1 - 0.02 * (x**2).reshape(6, 2).sum(1)) ** 2)
