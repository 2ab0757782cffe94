"""docs/operations.md against the real functions."""

import functools
import inspect
import re
from pathlib import Path

import pytest

from meshipu import mtf
from tests.named.running import Model, lower, normal

PAGE = (Path(__file__).parents[2] / "docs/operations.md").read_text()
ROWS = [line.split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]
CALLS = [(*x, row[-1]) for row in ROWS for x in re.findall(r"`([\w.]+)\((.*?)\)`", row[0])]


def function_named(name):
    return functools.reduce(getattr, name.split("."), mtf)


def test_each_signature_is_a_valid_call():
    assert len(CALLS) == sum(row[0].count("(") for row in ROWS) > 40
    for name, arguments, _ in CALLS:
        signature, words = inspect.signature(function_named(name)), arguments.split(", ")
        positional = [word for word in words if not word.endswith("=")]
        assert list(signature.parameters)[: len(positional)] == positional, name
        keywords = [word[:-1] for word in words if word.endswith("=")]
        assert set(keywords) <= set(signature.parameters), name
        signature.bind(*positional, **dict.fromkeys(keywords))


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("exp", [], {}),
        ("transpose", [["d", "batch"]], {}),
        ("reduce_mean", [], {"reduced_dim": "d"}),
        ("softmax", ["d"], {}),
        ("log_softmax", ["d"], {}),
        ("layers.layer_norm", ["d"], {}),
        ("layers.dense", [mtf.Dimension("out", 3), "d"], {}),
        ("cumsum", ["d"], {}),
        ("rename_dimension", ["d", "e"], {}),
        ("Print", [], {}),
    ],
)
def test_a_split_costs_what_the_page_says(name, arguments, keywords):
    with Model() as m:
        y = function_named(name)(m.variable("x", normal(2, 4), "batch d"), *arguments, **keywords)
        sent = [x.kind for x in lower(m.mesh, "all:2", "d:all")[0].collectives(y)]
    (cost,) = (cost for each, _, cost in CALLS if each == name)
    kinds = re.findall("all-(?:reduce|gather)", cost) * (1 + cost.startswith("Two"))
    assert [str(kind).replace("_", "-") for kind in sent] == kinds
