import numpy as np
import pytest

from meshipu.data.order import shuffled


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_each_pass_visits_every_example_once(size):
    passes = shuffled(size, seed=5, start=0, count=3 * size).reshape(3, size)
    np.testing.assert_array_equal(np.sort(passes), np.tile(np.arange(size), (3, 1)))


def test_any_position_can_be_entered_directly():
    whole = shuffled(37, seed=1, start=0, count=200)
    for start in (1, 30, 37, 150):
        np.testing.assert_array_equal(shuffled(37, 1, start, 20), whole[start : start + 20])


def test_passes_seeds_and_neighbours_are_unrelated():
    size = 5000
    first, second = shuffled(size, 0, 0, 2 * size).reshape(2, size)
    for other in (second, shuffled(size, 1, 0, size), np.arange(size), np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05


def test_a_huge_data_set_costs_nothing():
    indices = shuffled(10**15, seed=0, start=10**17, count=100)
    assert len(set(indices)) == 100
    assert 10**14 < indices.max() < 10**15


def test_the_order_never_changes_because_stored_runs_resume_into_it():
    stored = [603, 261, 608, 293, 815, 847, 511, 346]
    assert shuffled(1000, seed=7, start=995, count=8).tolist() == stored
