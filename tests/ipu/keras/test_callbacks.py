"""When callbacks are called, and with what."""

import threading

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from tests.ipu.keras.models import X, assert_close, fit_four, one_weight


class Listener(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps, self.values, self.threads = [], [], set()

    def on_train_batch_begin(self, batch, logs=None):
        self.steps.append(batch)

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append(batch)
        self.values.append(*logs.values())
        self.threads.add(threading.current_thread())

    on_predict_batch_end = on_train_batch_end


def test_hooks_are_called_once_for_each_execution():
    listener = Listener()
    fit_four(one_weight(steps=2), callbacks=[listener])
    assert listener.steps == [0, 1, 2, 3]
    assert_close(listener.values, [(1 + 4 * 0.98**2) / 2, 5.22571])
    assert listener.threads == {threading.current_thread()}


@pytest.mark.parametrize("steps", [pytest.param(1, marks=pytest.mark.full), 2])
def test_asynchronous_hooks_are_called_for_each_step_and_replica(steps):
    model, listener = one_weight(2, steps), Listener()
    model.set_asynchronous_callbacks(True)
    log = fit_four(model, callbacks=[listener]).history
    assert listener.steps == [0] * 4 + [1] * 4
    assert_close([listener.values, log["loss"]], [[1, 4, 4.145, 8.48], [8.48]])
    assert threading.current_thread() not in listener.threads


@pytest.mark.full
def test_asynchronous_predictions_and_a_hook_that_fails():
    model, listener = one_weight(2, 2), Listener()
    model.set_asynchronous_callbacks(True)
    failing = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda batch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.predict(7 * X, 1, 0, callbacks=[failing])
    assert_close(model.predict(X, 1, 0, callbacks=[listener]), X)
    assert_close(np.concatenate(listener.values), X)


@pytest.mark.full
def test_an_accumulated_outfeed_has_no_steps_to_report():
    model, listener = one_weight(2, 4, [0, 1]), Listener()
    model.set_asynchronous_callbacks(True)
    model.set_pipelining_options(4, accumulate_outfeed=True)
    fit_four(model, callbacks=[listener])
    assert listener.steps == [0, 3]


@pytest.mark.full
def test_what_callbacks_change_reaches_every_replica(capsys):
    model = one_weight(2)
    model.set_replication_options("LIST")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 * (1 - epoch)),
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: model.set_weights([np.float32([[1 + epoch]])])
        ),
    ]
    model(X)
    log = fit_four(model, callbacks=callbacks, epochs=2, verbose=1).history
    assert_close(np.array(log["loss"]), np.array([[4.145, 8.48], [20, 40]]))
    assert "2/2 [====" in capsys.readouterr().out


@pytest.mark.full
def test_training_stops_between_executions():
    model = one_weight(steps=2)
    stop = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: setattr(model, "stop_training", True)
    )
    fit_four(model, callbacks=[stop], epochs=3)
    assert model.optimizer.iterations == 2


@pytest.mark.timeout(120)
def test_an_asynchronous_hook_changes_weights_between_executions_on_every_replica():
    """The last two batches come only once the hook has had time to write, if it does not wait."""
    model, written = one_weight(2, 2), threading.Event()
    model.set_asynchronous_callbacks(True)
    model.set_replication_options("LIST")
    model(X)

    def batches():
        yield from zip(X[:2, None], 0 * X[:, None])
        written.wait(0.5)
        yield from zip(X[2:, None], 0 * X[:, None])

    def write(batch, logs):
        if not written.is_set():
            seen.append(model.get_weights()[0].item())
            model.set_weights([np.float32([[2]])])
            written.set()

    seen, spec = [], tf.TensorSpec([1, 1])
    data = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=write)
    log = model.fit(data, steps_per_epoch=4, verbose=0, callbacks=[hook]).history
    assert_close([seen, log["loss"][0]], [[0.45], np.array([4.145, 8.48])])
    assert_close(model.predict(X, 1, 0), 2 * X)
