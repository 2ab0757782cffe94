"""What a released manual shows is still there. Anything else changes freely.

To break a promise, delete its word from `promised.txt`, and give the upgrade step in CHANGELOG.md.
"""

import pytest

from tests.surface.listing import _call, entries, read, shown


def broken(promised, entries):
    present = {
        (owner, form)
        for owner, words, _ in entries
        for word in words
        for form in (word, word.partition("@")[0])
    }
    return [
        (x, word) for x, words in promised.items() for word in words if (x, word) not in present
    ]


def test_every_promise_is_kept():
    assert broken(read(), entries()) == []


def released(a, b=1, hidden=2, *, c=3): ...


@pytest.mark.parametrize(
    ("now", "lost"),
    [
        (lambda a, b, c, new: 0, []),
        (lambda a, b: 0, ["c"]),
        (lambda x, b, c: 0, ["a@0"]),
        (lambda a, new, b, c: 0, ["b@1"]),
        (lambda a, *, b, c: 0, ["b@1"]),
    ],
)
def test_only_what_the_manual_shows_is_held(now, lost):
    pages = ["Call `f(a, b)` with a hidden reason, or give `c=`.", "`g` takes `hidden`."]
    promised = shown(_call("f", released, {"f"}), pages)
    assert promised == {"f()": ["a@0", "b@1", "c"]}
    assert broken(promised, _call("f", now, {"f"})) == [("f()", word) for word in lost]
