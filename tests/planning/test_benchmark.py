import json

import pytest

from benchmarks import planning


@pytest.mark.full
def test_it_measures_and_then_compares_again_without_running(tmp_path, capsys, monkeypatch):
    words = ["mnist", f"--record={tmp_path / 'record.json'}"]
    planning.main([*words, "--layouts=2", "--rounds=2"])
    first = capsys.readouterr().out
    assert "Of 2 layouts of mnist, the first choice takes" in first
    whole, in_parts = json.loads((tmp_path / "record.json").read_text())["mnist"].values()
    assert len(whole["time"]) == 2 and whole["memory"] > 1.5 * in_parts["memory"] > 0

    monkeypatch.delattr(planning, "_apart")
    planning.main([*words, "--measure"])
    assert capsys.readouterr().out == first
