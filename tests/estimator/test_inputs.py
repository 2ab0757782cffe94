"""An input resumes if it is the one that training last read, and otherwise starts at its start."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.estimator.plain import fed, fed_to_a_mesh, numbers


def generated(values):
    return tf.data.Dataset.from_generator(lambda: ([x] for x in values), tf.int64, [1])


SOURCES = {
    "dataset": lambda values: tf.data.Dataset.from_tensor_slices(np.array(values)[:, None]),
    "generator": generated,
    "one-shot": lambda values: tf.data.make_one_shot_iterator(
        SOURCES["dataset"](values)
    ).get_next(),
    "queue": lambda values: tf.estimator.inputs.numpy_input_fn(
        np.array(values), batch_size=1, shuffle=False
    )(),
}
CASES = [(fed, name) for name in SOURCES] + [(fed_to_a_mesh, x) for x in ("dataset", "one-shot")]


@pytest.mark.parametrize(("train", "source"), CASES)
def test_another_input_is_read_whole_and_the_same_one_goes_on(train, source, tmp_path):
    def reading(*bounds):
        return lambda: SOURCES[source](list(range(*bounds)))

    assert train(tmp_path, reading(50), steps=3) == [0, 1, 2]
    assert train(tmp_path, reading(50), steps=4) == [3, 4, 5, 6]
    assert train(tmp_path, reading(100, 110)) == list(range(100, 110))


@pytest.mark.parametrize("source", ["dataset", "generator"])
def test_an_input_that_only_begins_alike_is_another(source, tmp_path):
    fed(tmp_path, lambda: SOURCES[source]([0, 1, 2, 3, 4]), steps=3)
    assert fed(tmp_path, lambda: SOURCES[source]([0, 1, 7, 8])) == [0, 1, 7, 8]


def test_the_same_batches_through_other_ops_are_the_same_input(tmp_path):
    fed(tmp_path, lambda: numbers(9), steps=3)
    assert fed(tmp_path, lambda: numbers(20).take(6).prefetch(2)) == [3, 4, 5]


def test_inputs_that_take_turns_start_again_in_a_new_order(tmp_path):
    def turn(start):
        return fed(tmp_path, lambda: numbers(start, start + 99).shuffle(99), steps=5)

    assert len({tuple(turn(start)) for start in (0, 100, 0, 100)}) == 4


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_program_that_seeks_by_itself_is_not_skipped_twice(shuffled, tmp_path):
    def input_fn(config):
        has_trained = tf.train.latest_checkpoint(config.model_dir)
        step = tf.train.load_variable(config.model_dir, "global_step") if has_trained else 0
        dataset = numbers(5).shuffle(5, seed=1) if shuffled else numbers(5)
        return dataset.repeat().skip(step if shuffled else step % 5)

    # The third call starts where the first did, one pass later.
    resumed = [x for steps in (3, 2, 4) for x in fed(tmp_path / "a", input_fn, steps=steps)]
    assert resumed == fed(tmp_path / "b", input_fn, steps=9)
    assert sorted(resumed[:5]) == list(range(5))


def test_a_generator_that_goes_on_by_itself_loses_no_batch(tmp_path):
    stream, options = itertools.count(), tf.data.Options()
    options.autotune.enabled = False  # Or TensorFlow reads ahead.

    def input_fn():
        return generated(stream).with_options(options)

    assert fed(tmp_path, input_fn, steps=3) + fed(tmp_path, input_fn, steps=3) == list(range(6))


def test_an_unseeded_shuffle_goes_on_and_each_pass_has_a_new_one(tmp_path):
    def input_fn():
        return numbers(30).shuffle(30)

    first = fed(tmp_path, input_fn, steps=11) + fed(tmp_path, input_fn, steps=19)
    second = fed(tmp_path, input_fn, steps=30)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_a_pass_of_unknown_length_that_ended_with_the_last_call_starts_again(tmp_path):
    def input_fn():
        return numbers(4).filter(lambda x: x[0] > 0)

    assert [fed(tmp_path, input_fn, steps=3) for _ in range(2)] == [[1, 2, 3]] * 2


def test_augmenting_on_several_threads_does_not_make_an_input_another(tmp_path):
    def input_fn():
        noisy = numbers(40).map(lambda x: tf.to_float(x) + tf.random.uniform([], 0, 0.9), 8)
        return noisy.shuffle(40)

    seen = fed(tmp_path, input_fn, steps=15) + fed(tmp_path, input_fn)
    assert sorted(map(int, seen)) == list(range(40))


def test_an_input_that_never_repeats_itself_does_not_repeat_its_order(tmp_path):
    def input_fn():
        def jitter(x):
            return tf.py_func(lambda x: x + np.random.default_rng().uniform(0, 0.9), [x], tf.double)

        return tf.data.make_one_shot_iterator(numbers(99).shuffle(99).map(jitter)).get_next()

    first, second = (list(map(int, fed(tmp_path, input_fn, steps=8))) for _ in range(2))
    assert first != second


def test_a_shuffle_with_its_own_seed_keeps_the_order_that_tensorflow_gives_it(tmp_path):
    """Programs split off their validation data this way."""

    def input_fn():
        return numbers(20).shuffle(20, seed=3, reshuffle_each_iteration=False)

    with tf.Graph().as_default(), tf.Session() as session:
        whole = tf.data.make_one_shot_iterator(input_fn().batch(20)).get_next()
        expected = session.run(whole).ravel().tolist()
    assert [fed(tmp_path, input_fn) for _ in range(2)] == [expected] * 2
    assert len({tuple(fed_to_a_mesh(tmp_path / "mesh", input_fn)) for _ in range(2)}) == 1


def test_two_unseeded_maps_draw_different_numbers(tmp_path):
    def input_fn():
        added = numbers(3).map(lambda x: tf.random.uniform([1]))
        return added.map(lambda x: x - tf.random.uniform([1]))

    assert 0 not in fed_to_a_mesh(tmp_path, input_fn)


def test_an_iterator_that_a_hook_starts_with_a_feed_resumes(tmp_path):
    start = tf.train.SessionRunHook()

    def input_fn():
        values = tf.placeholder(tf.int64, [None, 1])
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(values))
        feeds = {values: np.arange(7)[:, None]}
        start.after_create_session = lambda session, _: session.run(iterator.initializer, feeds)
        return iterator.get_next()

    fed(tmp_path, input_fn, steps=3, hooks=[start])
    assert fed(tmp_path, input_fn, hooks=[start]) == [3, 4, 5, 6]


def test_a_stock_programs_optional_step_is_its_own(tmp_path):
    def input_fn(step=2):
        return numbers(0, 20, step)

    assert fed(tmp_path, input_fn, steps=2) + fed(tmp_path, input_fn, steps=2) == [0, 2, 4, 6]
    assert fed(tmp_path, lambda step: numbers(step, 6)) == [4, 5]


NOISES = {
    "normal": lambda _: tf.random.normal([1]),
    "seeded": lambda _: tf.random.uniform([1], seed=7),
    "dropout": lambda _: tf.reduce_sum(tf.nn.dropout(2.0 ** tf.range(20.0), rate=0.5)),
    "shuffle": lambda _: tf.random.shuffle(tf.range(10**5)),
    "categorical": lambda _: tf.random.categorical(tf.zeros([1, 10**5]), 1),
}


@pytest.mark.parametrize(
    ("train", "noise"), [(fed, name) for name in NOISES] + [(fed_to_a_mesh, "normal")]
)
def test_a_models_random_numbers_resume(train, noise, tmp_path):
    seed = {"config": {"tf_random_seed": 1}} if train is fed else {"seed": 1}

    def draws(folder, steps):
        input_fn = lambda: numbers(9)  # noqa: E731
        return train(tmp_path / folder, input_fn, extra=NOISES[noise], steps=steps, **seed)

    resumed = draws("a", 3) + draws("a", 3)
    assert resumed == draws("b", 6)
    assert len(set(resumed)) == 6


@pytest.mark.parametrize("seed", [None, 7])
def test_random_numbers_in_a_loop_or_of_another_kind_never_repeat(seed, tmp_path):
    def in_a_loop(_):
        body = lambda n, x: (n + 1, x + tf.random.uniform([], seed=seed))  # noqa: E731
        return tf.while_loop(lambda n, x: n < 2, body, (0, 0.0))[1]

    for name, noise in {"a": in_a_loop, "b": lambda _: tf.random.gamma([1], 2, seed=seed)}.items():
        arguments = {"extra": noise, "steps": 3, "config": {"tf_random_seed": 1}}
        seen = [x for _ in range(2) for x in fed(tmp_path / name, lambda: numbers(9), **arguments)]
        assert len(set(seen)) == 6


def test_random_ops_are_independent_unless_they_share_a_seed(tmp_path):
    def difference(seed):
        return lambda _: tf.random.normal([1], seed=seed) - tf.random.normal([1], seed=seed)

    assert fed(tmp_path / "a", lambda: numbers(3), extra=difference(4), steps=2) == [0, 0]
    assert 0 not in fed(tmp_path / "b", lambda: numbers(3), extra=difference(None), steps=2)
