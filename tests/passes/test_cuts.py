import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshipu.errors import UserError
from meshipu.passes.pipeline.cuts import balanced_cuts, sections_between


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


def sections_by_removal(edges, last, whole_nodes):
    """Removes each edge, or each node's edges, in turn, and sees what still hangs on to the end."""
    nodes = set(range(last + 1))
    removals = (
        [{e for e in edges if e[0] == n} for n in nodes] if whole_nodes else [{e} for e in edges]
    )
    tails = {frozenset(nodes), frozenset()}
    for removed in removals:
        tail = {last}
        for _ in nodes:
            tail |= {n for edge in edges - removed if tail & set(edge) for n in edge}
        if 0 not in tail:
            tails.add(frozenset(tail))
    return [a - b for a, b in itertools.pairwise(sorted(tails, key=len, reverse=True))]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 9), st.booleans(), st.data())
def test_a_graph_is_split_at_every_narrow_place_and_nowhere_else(last, whole_nodes, data):
    edges = set()
    for node in range(last):
        readers = st.sets(st.integers(node + 1, min(node + 3, last)), min_size=1, max_size=2)
        edges |= {(node, reader) for reader in data.draw(readers)}
    sources = {node: [a for a, b in sorted(edges) if b == node] for node in range(last + 1)}
    sections = sections_between(sources, 0, last, lambda *edge: True, whole_nodes)
    assert list(map(set, sections)) == sections_by_removal(edges, last, whole_nodes)
