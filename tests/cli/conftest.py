import json
from typing import NamedTuple

import pytest

from meshipu.cli.main import main


class Outcome(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `meshipu` in this process, from an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        actual = main([str(word) for word in words])
        outcome = Outcome(*capsys.readouterr())
        assert actual == status, outcome.err
        return outcome

    return run


@pytest.fixture
def refusal(cli):
    """Runs a command that has a mistake in it, and returns the message."""

    def run(*words):
        outcome = cli(*words, status=2)
        assert not outcome.out
        assert "Traceback" not in outcome.err
        return outcome.err.partition("meshipu: error: ")[2]

    return run
