import numpy as np
import pytest

from meshipu.errors import LayoutError
from meshipu.ir.layout import Layout, Mesh

EXPECTED = Layout(Mesh((("replica", 2), ("ipu", 3))), (("batch", "replica"), ("hidden", "ipu")))


@pytest.mark.parametrize(
    ("mesh", "rules"),
    [
        ("replica:2,ipu:3", "batch:replica,hidden:ipu"),
        ("replica:2;ipu:3;", "batch:replica;hidden:ipu;batch:replica"),
        (" replica : 2 , ipu= 3 ", "batch = replica  hidden: ipu"),
        ("'replica:2,ipu:3'", '"batch:replica","hidden:ipu"'),
        ("\u201creplica:2,ipu:3\u201d", "{'batch': 'replica', 'hidden': 'ipu'}"),
        ("replica:2.ipu:3", "batch:replica.hidden:ipu"),
        ({"replica": 2, "ipu": np.int64(3)}, {"batch": "replica", "hidden": "ipu"}),
        ([("replica", 2), ["ipu", "3"]], [["batch", "replica"], ("hidden", "ipu")]),
    ],
)
def test_every_spelling_gives_the_same_layout(mesh, rules):
    assert Layout.parse(mesh, rules) == EXPECTED


@pytest.mark.parametrize(
    "rules",
    [
        "batch:b+one+a,heads:t",
        "batch = b + one + a; heads = t",
        "batch:b+one+a.heads:t",
        {"batch": "b+one+a", "heads": "t"},
        {"batch": ("b", "one", "a"), "heads": ["t"]},
        [("batch", ["b", "one", "a"]), ("heads", "t")],
    ],
)
def test_every_spelling_of_several_axes_keeps_their_order(rules):
    layout = Layout.parse("a:2,b:3,t:2,one:1", rules)
    assert layout.rules_text == "batch:b+one+a,heads:t"
    assert layout.splits == {"batch": ("b", "a"), "heads": ("t",)}


def objects(first, second):
    return "They must not."


def test_nothing_means_one_device():
    assert Layout.parse(None, None) == Layout.parse("", "") == Layout()
    assert Layout().mesh.size == 1


def test_a_name_may_hold_a_dot():
    assert Layout.parse("m:2", "layer.width:m").axes_of("layer.width") == ("m",)


@pytest.mark.parametrize(
    ("mesh", "rules", "message"),
    [
        ("2", "", r"Cannot read '2' in the mesh shape\. Write axis:size"),
        ("2x2", "", "Cannot read '2x2' in the mesh shape"),
        (4, "", "Cannot read 4 in the mesh shape"),
        ("m:2.0", "", "axis 'm' is '2.0', not a whole number"),
        ({"m": True}, "", "not a whole number"),
        ("m:0", "", "axis 'm' is 0; it must be at least 1"),
        ("m:-2", "", "must be at least 1"),
        (":2", "", "One side of ':2' in the mesh shape is empty"),
        ("m:2;m:3", "", "names axis 'm' twice"),
        ("m:100000", "", "100,000 devices; the most is 4,096"),
        ("m:2", "hidden", r"Cannot read 'hidden' in the layout\. Write dimension:axis"),
        ("m:2", "hidden:", "One side of 'hidden:' in the layout is empty"),
        ("replica:2", "batch:replicas", "unknown mesh axis 'replicas'. Did you mean 'replica'"),
        ("ipu:2", "batch:IPU", "Did you mean 'ipu'"),
        ("m:2", "m:hidden", "The dimension comes first: did you mean 'hidden:m'"),
        ("", "hidden:m", "The mesh shape has no axes"),
        ("m:2,n:2", "a:m,a:n", r"'a:m' and 'a:n' split one dimension in two ways.* 'a:m\+n'"),
        ("m:2,n:2", "a:m+m", "names mesh axis 'm' twice"),
        ("m:2,n:2", "a:m+", "lacks an axis"),
        ("m:2,n:2", {"a": []}, "lacks an axis"),
        ("m:2,nn:2", "a:m+nnn", "unknown mesh axis 'nnn'. Did you mean 'nn'"),
        ("m:2,stage:2", "a:m+stage", "names the pipeline axis"),
        ("m+n:2", "", r"has a '\+' in its name"),
    ],
)
def test_a_mistake_is_named(mesh, rules, message):
    with pytest.raises(LayoutError, match=message) as caught:
        Layout.parse(mesh, rules)
    assert len(caught.value.problems) == 1


def test_all_mistakes_are_reported_together():
    with pytest.raises(LayoutError, match="4 problems") as caught:
        Layout.parse("a:0,b:x,c:2", "batch:d,hidden,embed:a")
    assert all(f"  - {problem}" in str(caught.value) for problem in caught.value.problems)


def test_an_axis_of_one_device_splits_nothing():
    layout = Layout.parse("m:1", "a:m,b:m")
    assert layout.axes_of("a") == ()
    assert layout.clashes([("dense", ["a", "b"])], objects) == layout.idle_axes(["a"]) == []


def test_a_clash_names_the_operation_and_both_rules_once():
    tensors = [("input", ["a"]), ("dense", ["b", "a"]), ("relu", ["a", "b"])]
    (problem,) = Layout.parse("m:2", "a:m,b:m").clashes(tensors, objects)
    assert "'dense' (and 1 more)" in problem
    assert "'a:m' and 'b:m'" in problem and "They must not." in problem


def test_groups_differ_only_along_their_axes():
    mesh = Mesh.parse("a:2,b:3")
    assert mesh.groups(["a"]) == [[0, 3], [1, 4], [2, 5]]
    assert mesh.groups(["b"]) == [[0, 1, 2], [3, 4, 5]]
    assert mesh.groups(["a", "b"]) == [[0, 1, 2, 3, 4, 5]]
    assert mesh.groups(["b", "a"]) == [[0, 3, 1, 4, 2, 5]]
    assert mesh.positions(["b", "a"]) == [0, 2, 4, 1, 3, 5]
