import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshipu.errors import UserError
from meshipu.plan.cuts import balanced_cuts


def brute_force(costs, groups):
    def rank(edges):
        totals = [sum(costs[a:b]) for a, b in itertools.pairwise(edges)]
        return max(totals), sum((groups * total - sum(costs)) ** 2 for total in totals)

    cuts = itertools.combinations(range(1, len(costs)), groups - 1)
    edges = min(((0, *inner, len(costs)) for inner in cuts), key=rank)
    return tuple(range(a, b) for a, b in itertools.pairwise(edges))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=9), st.data())
def test_the_cuts_are_the_best_of_all(costs, data):
    groups = data.draw(st.integers(1, len(costs)))
    assert balanced_cuts(costs, groups) == brute_force(costs, groups)


def test_groups_beside_a_dominant_piece_are_still_even():
    assert balanced_cuts([100, 1, 1, 1, 1], 3) == (range(1), range(1, 3), range(3, 5))


@pytest.mark.parametrize(("costs", "groups"), [([1, 2], 3), ([1], 0), ([], 1), ([1, -1], 1)])
def test_impossible_requests_are_refused(costs, groups):
    with pytest.raises(UserError):
        balanced_cuts(costs, groups)
