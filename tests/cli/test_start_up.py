import gc
import json
import sys
import time

import pytest
import tensorflow.compat.v1 as tf

from meshipu.cli import console

STEP = "train_steps"
TOY = ("train", "--model=toy", "--model_dir=run")


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_TICKS", 0.001)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_STAGES", 0)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 3600)


def until(capfd, text):
    """What is written to stderr until it holds `text`."""
    err, deadline = "", time.monotonic() + 60
    while text not in err:
        assert time.monotonic() < deadline, err
        time.sleep(0.01)
        err += capfd.readouterr().err
    return err


@pytest.mark.usefixtures("hurried")
def test_a_log_file_gets_one_plain_line_for_each_stage(capfd):
    with console.Status("first") as status:
        err = until(capfd, "so far\n")
        status.stage = "second"
        err += until(capfd, "so far\n")
    err += capfd.readouterr().err
    assert [line.partition(",")[0] for line in err.split("\n")] == ["first", "second", ""]


@pytest.mark.usefixtures("hurried")
def test_a_terminal_gets_one_line_that_is_wiped_even_after_an_error(capfd, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(KeyError), console.Status("first") as status:
        status.stage = "second"
        err = until(capfd, "second, ")
        raise KeyError
    err += capfd.readouterr().err
    assert "\n" not in err
    assert err.endswith(" \r")


def test_training_reports_each_stage_in_order_and_stops_at_its_first_step(cli, monkeypatch):
    class Status(console.Status):
        def __setattr__(self, name, value):
            if name == "stage":
                print(value, file=sys.stderr)
            super().__setattr__(name, value)

        def _tick(self):
            pass

        def __exit__(self, *exception):
            print("over", file=sys.stderr)
            super().__exit__(*exception)

    monkeypatch.setattr(console, "Status", Status)
    thresholds = gc.get_threshold()
    lines = [line.partition(": loss")[0] for line in cli(*TOY, "--train_steps=1").err.splitlines()]
    shown = [line for line in lines if line.startswith(("starting", "over", "step", "evaluating"))]
    assert shown[:2] == ["starting: building the model", "starting: compiling"]
    last = ["starting: preparing TensorFlow's graph", "over", "step 1/1", "evaluating", "over"]
    assert shown[-5:] == last
    assert gc.get_threshold() == thresholds


def test_the_session_prepares_the_step_once_and_summaries_keep_their_steps(
    cli, monkeypatch, tmp_path
):
    stock, fetched = tf.Session.run, []

    def run(session, fetches, *args, **kwargs):
        if isinstance(fetches, dict) and getattr(fetches.get("caller"), "name", "") == STEP:
            fetched.append(frozenset(x.name for x in tf.nest.flatten(list(fetches.values()))))
        return stock(session, fetches, *args, **kwargs)

    monkeypatch.setattr(tf.Session, "run", run)
    cli(*TOY, "--train_steps=7", "--log_every=3")
    assert len(fetched) > 3
    assert len(set(fetched)) == 1
    (path,) = tmp_path.glob("run/events.*")
    events = [x for x in tf.train.summary_iterator(str(path)) if x.summary.value]
    events = [x for x in events if x.summary.value[0].tag != "gradient_norm"]
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [x.step for x in events] == [3, 6, 7]
    losses = [x.summary.value[0].simple_value for x in events]
    assert losses == pytest.approx([row["loss"] for row in rows])
