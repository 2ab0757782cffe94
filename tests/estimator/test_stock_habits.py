"""What programs rely on in TensorFlow's own training loop still holds in ours."""

import math
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.compat.internals.seeds import Seeds
from meshipu.estimator.tpu import LogicalTPUEstimator
from tests.estimator.plain import fed, numbers, steps_saved


def endless():
    return numbers(1000)


def value_in(folder, name="total"):
    return tf.train.load_variable(str(folder), name)


def test_a_hook_fetches_and_feeds_the_random_numbers_that_the_model_uses(tmp_path):
    drawn, fetched = [], []

    class Peek(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs(drawn[0], {drawn[0]: [-1]} if len(fetched) == 2 else {})

        def after_run(self, run_context, run_values):
            fetched.append(run_values.results[0])

    def draw(_):
        drawn.append(tf.random.uniform([1], 0, 10**6, tf.int32))
        return drawn[0]

    seen = fed(tmp_path, endless, extra=draw, hooks=[Peek()], steps=3)
    assert seen == fetched
    assert seen[2] == -1


def test_a_saved_graph_runs_on_features_alone(tmp_path):
    def pairs():
        return endless().map(lambda x: {"a": x, "b": x})

    def noisy(features):
        return tf.add(tf.cast(features["a"], tf.float32), tf.random.uniform([1]), name="noisy")

    fed(tmp_path, pairs, extra=noisy, steps=2)
    with tf.Graph().as_default(), tf.Session() as session:
        path = str(tmp_path / "model.ckpt-2")
        tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
        assert 7 <= session.run("noisy:0", {"IteratorGetNext:0": [7]})[0] < 8


def test_an_init_fn_may_draw(tmp_path):
    def wire():
        start = tf.assign(tf.trainable_variables()[0], tf.random.uniform([], 10, 11))
        return {"scaffold": tf.train.Scaffold(init_fn=lambda _, session: session.run(start))}

    fed(tmp_path, endless, wire=wire, steps=2)
    assert 11 <= value_in(tmp_path) <= 12


def test_a_variable_may_start_from_the_first_batch(tmp_path):
    def centred(features):
        return features - tf.get_variable("first", initializer=features, trainable=False)

    def input_fn():
        return tf.data.make_one_shot_iterator(numbers(5, 99)).get_next()

    seen = [x for _ in range(2) for x in fed(tmp_path, input_fn, extra=centred, steps=2)]
    assert seen == [1, 2, 3, 4]


@pytest.mark.timeout(120)
def test_a_queue_that_shuffles_gives_each_example_once(tmp_path):
    def input_fn():
        return tf.train.batch(tf.train.slice_input_producer([np.arange(6)], num_epochs=1), 1)

    assert sorted(fed(tmp_path, input_fn, max_steps=math.inf)) == list(range(6))


@pytest.mark.parametrize("convert", [tf.sparse.from_dense, lambda x: tf.ragged.stack([x])])
def test_an_input_with_no_dense_tensor_resumes(convert, tmp_path):
    arguments = {"input_fn": lambda: numbers(1, 9).map(convert), "extra": lambda x: x.values}
    assert [x for _ in range(2) for x in fed(tmp_path, steps=2, **arguments)] == [1, 2, 3, 4]


def test_a_variable_of_unknown_shape_resumes(tmp_path):
    def wire():
        unknown = tf.placeholder_with_default([1.0, 2.0], None)
        tf.Variable(unknown, trainable=False, validate_shape=False, name="centres")
        return {}

    for _ in range(2):
        fed(tmp_path, endless, wire=wire, steps=1)
    assert value_in(tmp_path, "centres").tolist() == [1, 2]


def test_a_hook_finds_the_saver_in_the_programs_scaffold(tmp_path):
    def wire():
        scaffold = tf.train.Scaffold()
        hook = tf.train.CheckpointSaverHook(str(tmp_path / "copy"), None, 1, scaffold=scaffold)
        return {"scaffold": scaffold, "training_hooks": [hook]}

    fed(tmp_path / "run", endless, wire=wire, steps=3)
    assert value_in(tmp_path / "copy") == 0 + 1 + 2


@pytest.mark.parametrize("source", ["first format", "its folder", "objects"])
def test_a_warm_start_reads_tensorflows_other_formats(source, tmp_path):
    path = str(tmp_path / "old" / "vgg.ckpt")
    (tmp_path / "old").mkdir()
    with tf.Graph().as_default(), tf.Session() as session:
        total = tf.get_variable("total", initializer=100.0)
        session.run(total.initializer)
        if source == "objects":
            path = tf.train.Checkpoint(weight=total).save(path, session)
        else:
            tf.train.Saver(write_version=tf.train.SaverDef.V1).save(session, path)

    def kind(*arguments):
        start = str(tmp_path / "old") if source == "its folder" else path
        return tf.estimator.Estimator(*arguments, warm_start_from=start)

    fed(tmp_path / "new", endless, kind=kind, steps=3)
    assert value_in(tmp_path / "new") == 100 + 0 + 1 + 2


def test_a_state_file_may_name_a_checkpoint_in_another_folder(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    fed(old, endless, steps=3)
    new.mkdir()
    tf.train.update_checkpoint_state(str(new), str(old / "model.ckpt-3"))
    config = {"keep_checkpoint_max": 1, "save_checkpoints_steps": 1}
    assert fed(new, lambda: numbers(10, 20), config=config, max_steps=5) == [10, 11]
    assert value_in(new) == 0 + 1 + 2 + 10 + 11
    assert (steps_saved(old), steps_saved(new)) == ([0, 3], [5])


def test_each_call_takes_its_steps_from_an_input_that_has_so_many(tmp_path):
    calls = [fed(tmp_path, lambda: numbers(5), steps=steps) for steps in (4, 4, 9)]
    assert calls == [[0, 1, 2, 3], [4, 0, 1, 2], [3, 4]]


def test_a_loop_of_steps_stops_where_the_call_does_in_the_next_pass(tmp_path):
    def model_fn(features, mode, params):
        with tf.control_dependencies([features]):
            step = tf.assign_add(tf.train.get_global_step(), 1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    config = tf.estimator.tpu.RunConfig(tpu_config=tf.estimator.tpu.TPUConfig(100))
    estimator = LogicalTPUEstimator(model_fn, str(tmp_path), config, train_batch_size=1)
    for _ in range(2):
        estimator.train(lambda params: numbers(6), steps=4)
    assert estimator.get_variable_value("global_step") == 8


def test_an_input_that_seeks_by_the_step_variable_is_not_skipped_twice(tmp_path):
    def input_fn():
        noisy = endless().map(lambda x: x + tf.random.uniform([1], 0, 1, tf.int64), 2)
        return noisy.skip(tf.train.get_global_step())

    assert fed(tmp_path, input_fn, steps=3) + fed(tmp_path, input_fn, steps=3) == list(range(6))


def test_steps_count_from_where_a_hook_puts_the_step_which_may_not_go_back(tmp_path):
    class Load(tf.train.SessionRunHook):
        def begin(self):
            self.load = tf.assign(tf.train.get_global_step(), 100)

        def after_create_session(self, session, coord):
            session.run(self.load)

    assert fed(tmp_path, endless, hooks=[Load()], steps=3) == [0, 1, 2]
    with pytest.raises(meshipu.CheckpointError, match="step back to 100"):
        fed(tmp_path, endless, hooks=[Load()], steps=1)
    assert steps_saved(tmp_path) == [100, 103]


@pytest.mark.timeout(120)
def test_a_graph_in_another_thread_keeps_its_own_seeds():
    def build():
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            endless().map(lambda _: tf.random.normal([], seed=3))
            (function,) = tf.get_default_graph().as_graph_def().library.function
            found.extend(x.attr["seed"].i for x in function.node_def if "seed" in x.attr)

    found = []
    with tf.Graph().as_default(), Seeds(1, None).moved_by(7):
        thread = threading.Thread(target=build)
        thread.start()
        thread.join()
    assert found == [1]
