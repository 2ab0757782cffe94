"""Each shipped experiment reaches the quality that the manual promises."""

import json
from pathlib import Path

import pytest

from meshipu.cli.main import main

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


@pytest.fixture
def train(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flag):
        assert main(["train", flag]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("flag", ["--model=mnist", "--flagfile=mnist"])
def test_mnist(train, flag):
    assert train(flag)["accuracy"] >= 0.95


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="needs: apt-get install dataset-fashion-mnist",
)
def test_fashion_mnist(train):
    result = train("--flagfile=fashion_mnist")
    assert result["examples"] == 10_000
    assert result["accuracy"] >= 0.89


def test_gpt(train):
    assert train("--flagfile=gpt")["bits_per_byte"] < 2.5


def test_toy(train):
    # Predicting the mean would leave a squared error of 1/9 + 1/12 + 1/3.
    assert train("--model=toy")["loss"] < 0.01
