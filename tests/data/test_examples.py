import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import UserError
from meshipu.data import Examples, Text
from meshipu.data.examples import fingerprint

ROWS = np.arange(53)


def read(make_dataset, count):
    batches = []
    with tf.Graph().as_default(), tf.Session() as session:
        batch = tf.data.make_one_shot_iterator(make_dataset()).get_next()
        for _ in range(count):
            try:
                batches.append(session.run(batch))
            except tf.errors.OutOfRangeError:
                break
    return batches


def test_a_dataset_that_starts_at_a_step_continues_the_one_that_started_at_zero():
    examples = Examples({"b": ROWS * 2.0, "a": ROWS}, -ROWS)
    whole = read(lambda: examples.training_dataset(3, 8), 12)
    np.testing.assert_equal(read(lambda: examples.training_dataset(3, 8, step=5), 7), whole[5:])
    for features, labels in whole:
        np.testing.assert_equal(features, {"a": -labels, "b": -2.0 * labels})
    first_pass = np.concatenate([features["a"] for features, _ in whole])[:53]
    assert sorted(first_pass) == list(ROWS) != list(first_pass)


def test_the_ordered_pass_has_every_example_once():
    batches = read(lambda: Examples(ROWS).ordered_dataset(10), 100)
    np.testing.assert_array_equal(np.concatenate(batches), ROWS)


def test_the_held_out_tenth_is_scattered_and_apart():
    train, held_out = Examples(np.arange(1000), np.arange(1000) // 100).split()
    assert sorted([*train.features, *held_out.features]) == list(range(1000))
    assert len(held_out) == 100
    assert set(held_out.labels) == set(range(10))


def test_text_windows_start_anywhere_and_never_reach_the_held_out_end():
    train, held_out = Text(np.arange(205), length=5).split()
    tokens, following = train.batch(seed=0, step=0, batch_size=179)
    np.testing.assert_array_equal(following, tokens + 1)
    assert sorted(tokens[:, 0]) == list(range(179))
    np.testing.assert_array_equal(held_out.features.ravel(), np.arange(184, 204))
    np.testing.assert_array_equal(held_out.labels.ravel(), np.arange(185, 205))


def test_too_little_data_is_refused_by_name():
    with pytest.raises(UserError, match=r"only 3 bytes in a\.txt.*at least 9"):
        Text("abc", 8, "a.txt")
    with pytest.raises(UserError, match=r"only 9 bytes in a\.txt.*at least 18"):
        Text("abcdefghi", 8, "a.txt").split()
    with pytest.raises(UserError, match=r"one example in a\.npz"):
        Examples(ROWS[:1], source="a.npz").split()


def test_the_fingerprint_follows_contents_not_names():
    same = fingerprint(Examples(ROWS, ROWS, "here"))
    assert fingerprint(Examples(ROWS.copy(), ROWS, "there")) == same
    assert fingerprint(Examples(ROWS, ROWS[::-1])) != same
    assert fingerprint(Examples(ROWS[:, None], ROWS)) != same


@pytest.mark.parametrize(
    ("tokens", "length", "complaint"),
    [
        (np.ones((9, 2), int), 2, r"int64\[9, 2\]"),
        (np.ones(9), 2, "vector of integers"),
        ("some text", 0, "length is 0"),
    ],
)
def test_a_text_that_has_no_windows_is_refused(tokens, length, complaint):
    with pytest.raises(UserError, match=complaint):
        Text(tokens, length)


@pytest.mark.parametrize("examples", [Examples(ROWS), Text(ROWS, 4)], ids=["rows", "text"])
def test_an_empty_batch_and_a_negative_step_are_refused(examples):
    for complaint, call in [
        ("batch_size is 0", lambda: examples.batch(0, 0, 0)),
        ("batch_size is 0", lambda: examples.training_dataset(0, 0)),
        ("batch_size is 0", lambda: examples.ordered_dataset(0)),
        ("step is -1", lambda: examples.batch(0, -1, 4)),
    ]:
        with pytest.raises(UserError, match=complaint):
            call()
