import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from meshipu.report import sweep_plot, sweep_tables
from meshipu.report.sweep import Sweep, Trial

SVG = "{http://www.w3.org/2000/svg}"


def timed(pairs):
    trials = [
        Trial({"mesh_shape": f"a:{i}"}, "ok", step_seconds=x, predicted_step_seconds=y)
        for i, (x, y) in enumerate(pairs)
    ]
    return Sweep(("--model=toy",), (Trial({}, "failed", "It broke."), *trials))


def test_the_rank_correlation_is_spearmans_with_ties():
    pairs = np.random.default_rng(0).integers(1, 7, (15, 2)).astype(float)
    assert timed(pairs.tolist()).rank_correlation == pytest.approx(stats.spearmanr(pairs)[0])
    assert timed([(1, 2), (2, 3)]).rank_correlation is None
    assert timed([(1, 2), (2, 2), (3, 2)]).rank_correlation is None


def test_the_table_has_the_fastest_first_and_says_why_a_layout_failed():
    lines = sweep_tables.to_text(timed([(0.25, 0.5), (0.002, None)])).splitlines()
    assert [line.split() for line in lines[1:4]] == [
        ["2", "ms", "-", "-", "-", "a:1"],
        ["250", "ms", "500", "ms", "-", "-", "a:0"],
        ["failed", "-", "-", "-", "one", "device"],
    ]
    assert lines[-1] == "one device: failed. It broke."


def test_bars_are_as_long_as_their_figures():
    picture = ElementTree.fromstring(sweep_plot.render(timed([(3.0, 8.0), (1.0, 2.0)])))
    widths = np.array([float(x.get("width")) for x in picture.iter(f"{SVG}rect")][-4:])
    np.testing.assert_allclose(widths / widths[0], [1, 2, 3, 8], rtol=1e-4)


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-A1", "@SUM(A1)", " \t=A1", '=",\r\n=A1'])
def test_no_cell_is_a_formula(name):
    sweep = Sweep((), (Trial({"mesh_shape": name, "layout": name}, "failed", name),))
    (row,) = csv.DictReader(io.StringIO(sweep_tables.to_csv(sweep)))
    for column in ("mesh_shape", "layout", "message"):
        assert row[column] == "'" + " ".join(name.split())


def test_names_stay_text_in_the_plot_and_the_terminal():
    name = '</text><b class="x">&amp;\x1b'
    sweep = Sweep((name,), (Trial({"mesh_shape": name}, "failed", name),))
    picture = ElementTree.fromstring(sweep_plot.render(sweep))
    assert {x.tag.removeprefix(SVG) for x in picture.iter()} == {
        "svg",
        "title",
        "rect",
        "text",
        "path",
    }
    assert "".join(picture.itertext()).count('</text><b class="x">&amp;\\x1b') == 5
    assert "\x1b" not in sweep_tables.to_text(sweep)
