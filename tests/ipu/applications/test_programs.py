"""Programs in the manner of Graphcore's applications train under `meshipu run --tf1`."""

import json
from pathlib import Path

import pytest

from tests.activation.commands import meshipu_run

pytestmark = pytest.mark.full
PROGRAMS = Path(__file__).parent / "programs"


def report(folder, name, *flags):
    return json.loads(meshipu_run("--tf1", PROGRAMS / name, *flags, cwd=folder).stdout)


@pytest.mark.parametrize("flags", [(), ("--distributed",)], ids=" ".join)
def test_bert_learns_and_a_second_graph_starts_from_its_checkpoint(tmp_path, flags):
    losses = report(tmp_path, "bert.py", *flags)
    assert losses["first"] > 1.5
    assert max(losses["last"], losses["restored"]) < 0.2


@pytest.mark.parametrize(
    "flags", [(), ("--distributed",), ("--pipeline-schedule=Grouped",)], ids=" ".join
)
def test_the_cnn_learns_and_its_frozen_graph_classifies(tmp_path, flags):
    results = report(tmp_path, "cnn.py", *flags)
    assert results["last"] < results["first"] / 3
    assert results["accuracy"] > 0.95


def test_the_cnn_cannot_profile(tmp_path):
    result = meshipu_run("--tf1", PROGRAMS / "cnn.py", "--profile", cwd=tmp_path, status=1)
    assert "pva.openReport needs a report from Poplar" in result.stderr


def test_the_sales_forecast_learns_and_reports_its_latency(tmp_path):
    results = report(tmp_path, "sales.py")
    assert results["last"] < min(0.05, results["first"] / 2)
    assert results["batches"] >= 7 * 25 * 2
