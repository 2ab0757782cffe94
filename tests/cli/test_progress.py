import json
import sys

import pytest

from meshipu.cli.console import ProgressBar
from meshipu.cli.work.metrics_log import MetricsLog


@pytest.mark.parametrize(
    ("tail", "resume_at", "steps"),
    [("", 4, [2, 4, 7]), ("", 5, [2, 4, 7]), ('{"step": 8, "lo', 6, [2, 4, 6, 7]), ("", 0, [7])],
)
def test_a_resume_drops_rows_that_will_be_redone(tmp_path, tail, resume_at, steps):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(f'{{"step": {step}, "loss": 1.5}}\n' for step in (2, 4, 6)) + tail)
    log = MetricsLog(tmp_path)
    log.rewind(resume_at)
    log.append(7, 0.5)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == steps


def test_the_bar_shows_loss_speed_and_time_left_without_the_first_slow_call(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with ProgressBar(last_step=1011, batch_size=50) as bar:
        bar.update(step=1, loss=3.0, steps=1, seconds=30.0)
        bar.update(step=11, loss=0.25, steps=10, seconds=2.0)
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("step 11/1011 |")
    assert "loss 0.25, 250 examples/s, 03:20 left" in last
