"""meshipu.Estimator's training: loops, exact resume, signals and failures."""

import functools
import resource
import signal

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint, mtf
from tests.estimator import hand_wired, toy

pytestmark = pytest.mark.conformance

NOISY = {"dropout": True, "optimizer": "default"}


def shuffled():
    dataset = tf.data.Dataset.from_tensor_slices((toy.X, toy.Y))
    return dataset.shuffle(43).batch(toy.BATCH, drop_remainder=True).repeat()


def one_device(folder, **arguments):
    return toy.estimator(folder, None, None, **arguments)


def steps_saved(folder):
    return [verdict.step for verdict in checkpoint.verify(folder)]


def test_host_calls_end_on_every_log_save_and_last_step(tmp_path):
    config = {"log_step_count_steps": 6, "save_checkpoints_steps": 10}
    estimator = toy.estimator(tmp_path, steps_per_run=4, config=config)
    calls = []
    estimator.train(toy.train_input, steps=3, on_progress=calls.append)
    estimator.train(toy.train_input, max_steps=19, on_progress=calls.append)
    assert [call.step for call in calls] == [3, 6, 10, 12, 16, 18, 19]
    assert [call.steps for call in calls] == [3, 3, 4, 2, 4, 2, 1]
    for call in calls:
        rows = toy.rows_of(call.step - 1)
        expected = toy.loss_of(toy.trained(call.step - 1), toy.X[rows], toy.Y[rows])
        assert call.loss == pytest.approx(expected, rel=1e-4)
    assert steps_saved(tmp_path) == [0, 3, 10, 19]
    toy.assert_trained(tmp_path, 19)


def test_resuming_is_bit_exact_on_one_layout_and_close_on_another(tmp_path):
    first = toy.estimator(tmp_path / "a", params=NOISY).train(shuffled, steps=7)
    seed = checkpoint.read_record(tmp_path / "a").seed
    assert first.seed == seed
    toy.estimator(tmp_path / "a", params=NOISY).train(shuffled, steps=7)
    toy.estimator(tmp_path / "b", params=NOISY, seed=seed, steps_per_run=1).train(
        shuffled, steps=14
    )
    toy.assert_same(tmp_path / "a", tmp_path / "b")

    toy.estimator(tmp_path / "c", params=NOISY, seed=seed).train(shuffled, steps=7)
    toy.estimator(tmp_path / "c", "x:3", "batch:x", params=NOISY).train(shuffled, steps=7)
    for name, value in toy.weights(tmp_path / "b").items():
        np.testing.assert_allclose(toy.weights(tmp_path / "c")[name], value, rtol=1e-4, atol=1e-6)


def test_an_input_function_that_takes_step_is_not_skipped(trained):
    offered = []

    def seeking(step):
        offered.append(step)
        return toy.train_input().skip(step)

    one_device(trained).train(seeking, steps=2)
    assert offered == [8]
    toy.assert_trained(trained, 10)


def test_a_one_shot_iterator_is_skipped_too(trained):
    def input_fn():
        return tf.data.make_one_shot_iterator(toy.train_input()).get_next()

    one_device(trained).train(input_fn, steps=2)
    toy.assert_trained(trained, 10)


def test_numpy_input_fn_is_skipped_too(tmp_path):
    input_fn = tf.estimator.inputs.numpy_input_fn(toy.X, toy.Y, toy.BATCH, shuffle=False)
    estimator = one_device(tmp_path).train(input_fn, steps=3).train(input_fn, steps=2)
    toy.assert_trained(tmp_path, 5)
    assert estimator.evaluate(input_fn)["examples"] == 43


def test_a_finite_input_trains_one_pass_for_each_call(tmp_path):
    estimator = one_device(tmp_path, steps_per_run=3)
    for steps, reached in [(None, 5), (5, 10), (2, 12), (None, 15)]:
        estimator.train(toy.one_pass, steps=steps)
        toy.assert_trained(tmp_path, reached)
    assert checkpoint.read_record(tmp_path).data_position == 0


def test_each_pass_is_shuffled_afresh_and_resumes_within_itself(tmp_path):
    def input_fn():
        return tf.data.Dataset.from_tensor_slices((toy.X, toy.Y)).shuffle(43).batch(8, True)

    def losses(folder, calls):
        seen = []
        estimator = one_device(tmp_path / folder, params={"rate": 0.0}, seed=0, steps_per_run=1)
        for steps in calls:
            estimator.train(input_fn, steps=steps, on_progress=lambda p: seen.append(p.loss))
        return seen

    straight = losses("a", [None, None])
    assert len(set(straight)) == 10
    assert losses("b", [None, 2, None]) == straight


def test_hooks_see_every_step_and_may_fetch_the_input(tmp_path):
    seen = []

    class Peek(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs("IteratorGetNext:1")

        def after_run(self, run_context, run_values):
            seen.extend(run_values.results)

    one_device(tmp_path).train(toy.train_input, [Peek()], steps=5)
    assert seen == list(toy.Y[:40])
    toy.assert_trained(tmp_path, 5)


@pytest.mark.parametrize("of_input", [False, True])
def test_summaries_are_written_and_take_no_batch(of_input, tmp_path):
    def model(mesh, features, labels):
        output = toy.model(mesh, features, labels, {})
        mtf.scalar_summary("worst", mtf.reduce_max(output.loss))
        if of_input:
            tf.summary.scalar("first", features[0, 0])
        return output

    one_device(tmp_path, model=model, config={"save_summary_steps": 4}).train(toy.one_pass, steps=5)
    toy.assert_trained(tmp_path, 5)
    [events] = tmp_path.glob("events.*")
    found = {
        (event.step, value.tag): value.simple_value
        for event in tf.train.summary_iterator(str(events))
        for value in event.summary.value
    }
    rows = toy.rows_of(3)
    expected = toy.loss_of(toy.trained(3), toy.X[rows], toy.Y[rows])
    assert found[4, "loss"] == pytest.approx(expected, rel=1e-4)
    assert found[5, "worst"] > found[5, "loss"]
    assert found.get((4, "first")) == (toy.X[24, 0] if of_input else None)


class Raise(tf.train.SessionRunHook):
    def __init__(self, number, runs):
        self._number, self._runs = number, runs

    def before_run(self, run_context):
        self._runs -= 1
        if self._runs == 0:
            signal.raise_signal(self._number)
            signal.raise_signal(self._number)  # As when a launcher passes it on too.


@pytest.mark.parametrize(
    ("number", "exit_by"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize("kind", ["ours", "default", "hand-wired"])
def test_a_signal_saves_and_exits(kind, number, exit_by, tmp_path):
    estimator = {
        "ours": lambda: one_device(tmp_path),
        "default": lambda: tf.estimator.Estimator(meshipu.model_fn(toy.model), str(tmp_path)),
        "hand-wired": lambda: tf.estimator.Estimator(hand_wired.model_fn(), str(tmp_path)),
    }[kind]()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(exit_by) as caught:
            estimator.train(toy.train_input, [Raise(number, runs=3)], steps=50)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGINT, usual)
    assert getattr(caught.value, "code", 143) == 143
    toy.assert_trained(tmp_path, 3)


def test_a_later_signal_skips_the_save(tmp_path, monkeypatch):
    monkeypatch.setattr("meshipu.estimator.loop.guard.ECHO_SECONDS", 0)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            one_device(tmp_path).train(toy.train_input, [Raise(signal.SIGINT, runs=3)], steps=50)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert steps_saved(tmp_path) == [0]


def test_arguments_bound_by_partial_are_not_replaced(tmp_path):
    model = functools.partial(toy.model, params={"rate": 0.0})
    one_device(tmp_path, model=model).train(toy.train_input, steps=1)
    np.testing.assert_array_equal(toy.weights(tmp_path)["w1"], toy.INITIAL["w1"])


def test_training_is_kept_even_with_periodic_saves_off(tmp_path):
    one_device(tmp_path, config={"save_checkpoints_steps": None}).train(toy.train_input, steps=2)
    toy.assert_trained(tmp_path, 2)


def test_a_second_trainer_is_refused(tmp_path):
    def intrude(progress):
        with pytest.raises(meshipu.CheckpointError, match="Another trainer"):
            one_device(tmp_path).train(toy.train_input, steps=1)

    one_device(tmp_path).train(toy.train_input, steps=1, on_progress=intrude)
    toy.assert_trained(tmp_path, 1)


@pytest.mark.parametrize("bad_step", [2, 3])
def test_divergence_displaces_no_checkpoint(bad_step, tmp_path):
    """An infinite input gives a finite loss here, and NaN weights; the next loss is NaN."""

    def poisoned():
        spike = tf.one_hot(0, toy.INPUTS, np.inf, 0.0)
        poison = lambda i, xy: (tf.where(tf.equal(i, bad_step), xy[0] + spike, xy[0]), xy[1])  # noqa: E731
        return toy.train_input().enumerate().map(poison)

    estimator = one_device(tmp_path, config={"save_checkpoints_steps": 2, "keep_checkpoint_max": 1})
    cause = "the loss is nan" if bad_step == 2 else "'w1' became NaN"
    with pytest.raises(meshipu.NonFiniteError, match=f"step 4: {cause}.*ckpt-2"):
        estimator.train(poisoned, steps=10)
    assert steps_saved(tmp_path) == [2]
    toy.assert_trained(tmp_path, 2)


def test_a_damaged_newest_checkpoint_is_passed_over(trained, caplog):
    damaged = max(trained.glob("model.ckpt-8.data*"), key=lambda file: file.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    estimator = one_device(trained)
    assert estimator.evaluate(toy.every_example)["global_step"] == 4
    assert damaged.name in caplog.text
    estimator.train(toy.train_input, max_steps=8)
    toy.assert_trained(trained, 8)
    assert (trained / "damaged/model.ckpt-8" / damaged.name).exists()


def test_a_disk_that_refuses_summaries_is_a_clear_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(progress):
        if progress.step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))

    estimator = one_device(tmp_path, config={"save_summary_steps": 1, "save_checkpoints_steps": 2})
    with pytest.raises(meshipu.CheckpointError, match="Cannot write summaries"):
        try:
            estimator.train(toy.train_input, steps=9, on_progress=fill_disk)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    toy.assert_trained(tmp_path, 2)


def test_train_and_evaluate(tmp_path):
    estimator = toy.estimator(tmp_path, config={"save_checkpoints_steps": 3})
    scores, _ = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(toy.train_input, max_steps=5),
        tf.estimator.EvalSpec(toy.every_example, steps=None, throttle_secs=0),
    )
    assert scores["loss"] == pytest.approx(toy.loss_of(toy.trained(5)), rel=1e-5)
    [events] = (tmp_path / "eval").glob("events.*")
    assert {event.step for event in tf.train.summary_iterator(str(events))} >= {3, 5}


def test_the_record_describes_the_run(tmp_path):
    toy.estimator(tmp_path, seed=11, settings={"width": (1, 2)}).train(toy.train_input, steps=2)
    assert checkpoint.read_record(tmp_path) == checkpoint.Record(
        step=2,
        seed=11,
        data_position=2,
        model="model",
        settings={"width": [1, 2]},
        mesh_shape=toy.MESH,
        layout=toy.RULES,
        batch_size=8,
        features={"dtype": "float32", "shape": [5]},
        dimensions={"w1": ["inputs", "hidden"], "w2": ["hidden", "classes"]},
    )


def test_finished_steps_are_saved_when_the_input_fails(tmp_path):
    def failing():
        def check(number, batch):
            with tf.control_dependencies([tf.debugging.assert_less(number, np.int64(7))]):
                return tf.identity(batch[0]), batch[1]

        return toy.train_input().enumerate().map(check)

    with pytest.raises(tf.errors.InvalidArgumentError):
        toy.estimator(tmp_path, steps_per_run=5).train(failing, steps=20)
    toy.assert_trained(tmp_path, 7)


def test_each_call_trains_when_the_last_ended_with_its_input(tmp_path):
    def one_shot():
        return tf.data.make_one_shot_iterator(toy.one_pass()).get_next()

    estimator = toy.estimator(tmp_path)
    estimator.train(one_shot, steps=5).train(one_shot, steps=5)
    toy.assert_trained(tmp_path, 10)


def test_variables_outside_the_mesh_are_refused_as_untrained(tmp_path):
    def model(mesh, features, labels, params):
        return toy.model(mesh, features * tf.get_variable("scale", []), labels, params)

    with pytest.raises(ValueError, match=r"would not be trained: scale\."):
        toy.estimator(tmp_path, model=model).train(toy.train_input, steps=1)
