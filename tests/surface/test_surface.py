"""What `promised.txt` lists stays for good. It may gain lines and optional arguments."""

import ast
import re
from pathlib import Path

import pytest

from tests.surface.listing import PROMISED, listing

DOCS = Path(__file__).parents[2] / "docs"


def parameters(signature):
    """The names that may be given by position, and each name's default: None if it has none."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [x.arg for x in (*found.posonlyargs, *found.args)]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    names = [*positional, *(x.arg for x in found.kwonlyargs)]
    by_name = {name: x and ast.unparse(x) for name, x in zip(names, defaults + found.kw_defaults)}
    by_name |= {name: "any" for name, x in (("*", found.vararg), ("**", found.kwarg)) if x}
    return positional + ["*"] * bool(found.vararg), by_name


def takes_every_call(old, new):
    (old_order, old_defaults), (new_order, new_defaults) = parameters(old), parameters(new)
    return (
        new_order[: len(old_order)] == old_order
        and old_defaults.keys() <= new_defaults.keys()
        and all(new_defaults[name] == x for name, x in old_defaults.items() if x)
        and all(new_defaults[name] for name in new_defaults.keys() - old_defaults.keys())
    )


def broken(promised, present):
    def split(line):
        return re.fullmatch(r"([\w. ]+)(\(.*\))|(.*)", line).group(1, 2)

    signatures = dict(map(split, present))
    lost = {line: split(line) for line in promised if line not in present}
    return [
        line
        for line, (name, old) in lost.items()
        if not (name and name in signatures and takes_every_call(old, signatures[name]))
    ]


def test_every_promise_is_kept():
    assert broken(PROMISED.read_text().splitlines(), set(listing())) == []


def test_nothing_is_public_by_accident():
    added = sorted(set(listing()).difference(PROMISED.read_text().splitlines()))
    assert added == [], "Make these private, or run `python -m tests.surface.listing`."


def test_the_manual_names_all_of_it_but_graphcores_api():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in DOCS.glob("*.md"))))
    # These are another library's methods, or the fields of a command's JSON.
    exempt = (
        r"^returned |^meshipu\.(ipu|RestoreHook|SaverListener)\."
        r"|\.(apply_grad|export_saved_model|predict)\("
    )
    names = {
        name
        for line in listing()
        if not re.search(exempt, line)
        for name in re.findall(r"(?:[.(]|--|params=|, (?=\w+[=,)]))([a-zA-Z]\w*)", line)
    }
    assert sorted(names - words) == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, d=0, *, c=2, e=0)", True),
        ("f(a=0, b=1, c=2)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=3, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f", False),
    ],
)
def test_only_compatible_changes_pass(now, is_kept):
    promised = ["f(a, b=1, *, c=2)", "$ meshipu train --seed: int, by default None"]
    assert broken(promised, {now}) == promised[is_kept:]
