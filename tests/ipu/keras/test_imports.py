"""Every name that a program has for Keras leads to the same one."""

import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from meshipu import ipu
from tests.ipu.keras.models import FEATURES, TARGETS, assert_close
from tests.test_manual import blocks

_SGD, _DENSE = tf_keras.optimizers.legacy.SGD, tf_keras.layers.Dense


@pytest.mark.parametrize(
    "program, expected",
    [
        ("import keras; x = keras.ipu.PipelineStage", ipu.keras.PipelineStage),
        ("from keras.ipu import PipelineStage as x", ipu.keras.PipelineStage),
        ("from tensorflow.keras.ipu import PipelineStage as x", ipu.keras.PipelineStage),
        ("import tensorflow as tf; x = tf.keras.ipu", ipu.keras),
        ("from tensorflow.keras.optimizers import SGD; x = type(SGD())", _SGD),
        ("from keras.optimizer_v2.gradient_descent import SGD as x", _SGD),
        ("from keras.engine.base_layer import Layer as x", tf_keras.layers.Layer),
        ("from keras.layers.core import Dense as x", _DENSE),
        ("from tensorflow.python import keras; x = keras.Model", tf_keras.Model),
        ("from tensorflow.python.keras.layers import Dense as x", _DENSE),
        ("import tensorflow.python.keras.layers as layers; x = layers.Dense", _DENSE),
        ("from tensorflow.python.keras.datasets import mnist as x", tf_keras.datasets.mnist),
        ("from tensorflow.python.keras.optimizer_v2.gradient_descent import SGD as x", _SGD),
    ],
)
def test_the_paths(program, expected):
    exec(program, names := {"__name__": "__main__"})
    assert names["x"] is expected


def test_a_keras_3_program_is_told_how_to_get_it():
    with pytest.raises(AttributeError, match="TF_USE_LEGACY_KERAS=0"):
        exec("import keras; keras.ops", {})


def test_tensorflow_keeps_its_own_copy():
    exec("from tensorflow.python.keras.layers import Dense", names := {"__name__": "tensorflow.x"})
    assert names["Dense"].__module__.startswith("tensorflow.python.keras")


def test_optimizers_take_the_options_of_either_generation():
    with pytest.warns(UserWarning, match="`lr`"):
        earlier = tf_keras.optimizers.Adam(lr=0.5, decay=0.25).get_config()
    assert (earlier["learning_rate"], earlier["decay"]) == (0.5, 0.25)
    assert tf_keras.optimizers.Adam(weight_decay=0.5).get_config()["weight_decay"] == 0.5


def test_a_program_without_ipus_keeps_the_later_optimizers(monkeypatch):
    optimizers = tf_keras.optimizers

    class Mine(optimizers.Adam):
        pass

    assert issubclass(Mine, optimizers.legacy.Adam)
    for name in ("tensorflow.python.ipu", "meshipu.ipu.config", "meshipu.ipu.keras"):
        monkeypatch.delitem(sys.modules, name, raising=False)

    class Plain(optimizers.Adam):
        pass

    assert type(optimizers.Adam()) is Plain.__base__ is optimizers.experimental.Adam
    assert type(optimizers.SGD(decay=0.5)) is _SGD
    for made in (optimizers.AdamW(), _SGD(), Mine(), Plain()):
        assert isinstance(made, optimizers.Optimizer)


def test_a_subclass_gets_the_base_whose_methods_it_defines():
    class Later(tf_keras.optimizers.Optimizer):
        def __init__(self):
            super().__init__("later")
            self._learning_rate = self._build_learning_rate(0.5)

        def update_step(self, gradient, variable):
            variable.assign_sub(self.learning_rate * gradient)

    class Earlier(tf_keras.optimizers.Optimizer):
        def _resource_apply_dense(self, gradient, variable):
            return variable.assign_sub(0.5 * gradient)

    for optimizer in (Later(), Earlier("earlier")):
        optimizer.apply_gradients([(tf.constant(4.0), w := tf.Variable(3.0))])
        assert w.numpy() == 1


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_the_newest_formats_keep_their_state(name, tmp_path):
    def make():
        model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=[5])])
        model.compile(tf_keras.optimizers.Adam(), "mse", run_eagerly=True)
        return model

    model, loaded, path = make(), make(), str(tmp_path / name)
    model.train_on_batch(FEATURES, TARGETS)
    (model.save if name.endswith("keras") else model.save_weights)(path)
    loaded.load_weights(path)
    assert all(map(np.any, loaded.optimizer.get_weights()))
    assert_close(loaded.optimizer.get_weights(), model.optimizer.get_weights())


def test_an_archive_keeps_a_loss_scale_that_has_moved(tmp_path):
    model, path = tf_keras.Sequential([_DENSE(2, input_shape=[5])]), str(tmp_path / "model.keras")
    scaling = tf_keras.mixed_precision.LossScaleOptimizer(_SGD(), True, 4, dynamic_growth_steps=2)
    model.compile(scaling, "mse", run_eagerly=True)
    model.fit(FEATURES, TARGETS, batch_size=16, verbose=0)
    model.save(path)
    loaded = tf_keras.models.load_model(path).optimizer
    assert_close([loaded.loss_scale, loaded.dynamic_counter, loaded.iterations], [8, 1, 3])


@pytest.mark.full
def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks("docs/ipu-keras.md", "python")
    assert "assert " in example
    exec(compile(example, "docs/ipu-keras.md", "exec"), {})
