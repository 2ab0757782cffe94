import dataclasses
from html.parser import HTMLParser

import numpy as np
import pytest

from meshipu.cli.main import main
from meshipu.cost.traffic import Collective
from meshipu.ir import timetable
from meshipu.ir.types import Dim
from meshipu.report import page, pictures
from meshipu.report.explanation import Choice, Explanation, Pipeline, Slice, Stage, StepTime


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def named(name):
    """An explanation in which every name that a user can choose is `name`."""
    run = timetable.simulate(timetable.build("interleaved", [0, 1], True), 3)
    return Explanation(
        model=name,
        choice=Choice(name, name, 3),
        mesh=(("stage", 2), (name, 3)),
        rules=((name, name),),
        hardware=name,
        variables=(Slice(name, "weight", "float32", (Dim(name, 7, (name,), 3),), 0, 12, 1),),
        stages=(Stage(12, 24, 100, 5.0), Stage(0, 0, 50, 5.0)),
        flops=30.0,
        repeated_share=0.0,
        collectives=(Collective("all_reduce", (name,), 2, 40, name),),
        pipeline=Pipeline(run.spans, run.idle_share, run.peak_activations),
        time=StepTime(6.0, 0.0, 0.0, 2.0),
        notes=(name,),
    )


@pytest.mark.parametrize("name", ["<b>&amp;", '" hidden="', "<!--", "'><i>"])
def test_names_stay_text(name):
    plain, odd = Page(page.render(named("PLAIN"))), Page(page.render(named(name)))
    assert plain.text.count("PLAIN") > 10
    assert odd.text == plain.text.replace("PLAIN", name)
    assert odd.tags == [
        (tag, {key: value.replace("PLAIN", name) for key, value in attrs.items()})
        for tag, attrs in plain.tags
    ]


def test_the_command_writes_a_page_that_needs_nothing_else(tmp_path):
    path = tmp_path / "page.html"
    words = ["--model=toy", "--mesh_shape=a:3", "--layout=hidden:a", f"--html={path}"]
    assert main(["explain", *words]) == 0
    written = Page(path.read_text())
    assert "toy on 3 devices" in written.text and "hidden 22 of 64" in written.text
    assert not [x for x in written.tags if x[0] == "script" or {"src", "href"} & x[1].keys()]
    assert "url(" not in written.text and "@import" not in written.text


def test_a_step_that_holds_and_sends_nothing_has_a_page():
    empty = {"variables": (), "stages": (Stage(0, 0, 0, 0.0),), "time": StepTime(0, 0, 0, 0)}
    nothing = (Collective("all_reduce", (), 1, 0, "x"),)
    x = dataclasses.replace(named("x"), **empty, mesh=(), collectives=nothing, pipeline=None)
    assert "x on 1 device" in page.render(x)


@pytest.mark.parametrize("sizes", [(), (5,), (4096,), (2, 3), (3, 1, 2), (16, 8, 8), (4, 9, 5, 7)])
def test_the_mesh_is_a_full_grid_of_rightly_numbered_devices(sizes):
    axes = [(f"axis{i}", size) for i, size in enumerate(sizes)]
    table = pictures.mesh(axes, {name: name for name, _ in axes})
    devices = [cell for cell in table.iter("td") if cell.get("class") != "gap"]
    numbers = np.arange(np.prod(sizes, dtype=int)).reshape(sizes).squeeze()
    for cell in devices:
        position = tuple(map(int, cell.get("title", "").replace(",", "").split()[1::2]))
        assert int(cell.text) == numbers[position]
    assert (int(devices[0].text), int(devices[-1].text)) == (0, numbers.max())
    assert len(devices) == numbers.size if numbers.size <= 16 else len(devices) <= 128
    widths = np.zeros(len(table), int)
    for index, row in enumerate(table):
        for cell in row:
            widths[index : index + int(cell.get("rowspan", 1))] += int(cell.get("colspan", 1))
    assert len(set(widths)) == 1


def test_the_filled_part_of_a_variable_is_one_devices_share():
    dims = Dim("a", 10, ("x",), 4), Dim("b", 1000), Dim("c", 6, ("y",), 2)
    whole, held, *cuts = pictures.split(dims, {"x": "x", "y": "y"})
    shares = [float(held.get(side)) / float(whole.get(side)) for side in ("height", "width")]
    assert shares == pytest.approx([0.3, 0.5], rel=1e-4)
    assert {cut.get("class"): cut.get("d").count("M") for cut in cuts} == {"cut x": 3, "cut y": 1}


def test_the_timetable_draws_each_pass_when_it_happens():
    x = named("x")
    passes = [attrs for tag, attrs in Page(page.render(x)).tags if tag == "rect" and "x" in attrs]
    first = [(a["class"][0], float(a["x"][:-1]) * 8 / 100) for a in passes if a["y"] == "0"]
    assert first == [("F", 0), ("F", 1), ("B", 3), ("F", 4), ("B", 5), ("B", 7)]


def test_a_very_long_timetable_is_cut_short_and_says_so():
    run = timetable.simulate(timetable.build("grouped", range(16), True), 1000)
    x = dataclasses.replace(named("x"), pipeline=Pipeline(run.spans, 0.1, run.peak_activations))
    html = page.render(x)
    assert "shows the first" in html and len(html) < 1.5e6
