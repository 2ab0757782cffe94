import csv
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from meshipu.cli.work import sweeping
from meshipu.report.sweep import Trial
from tests.cli.runs import MESHIPU
from tests.planning.support import PROFILE

FIXTURE = Path(__file__).with_name("sweep_v1.json")
TOY = ["sweep", "--model=toy", "--seconds=0", "--json"]
# The name of the mesh's axis says how a trial is to go wrong.
TROUBLED = """
import os, signal, subprocess, sys, time
import tensorflow.compat.v1 as tf
import meshipu
from meshipu.models import toy

@meshipu.recipe(data=toy.load, params=toy.PARAMS)
def model(mesh, features, labels, mode, params):
    trouble = " ".join(sys.argv) if sys.argv[1:2] == ["trial"] else ""
    if "raises" in trouble:
        raise KeyError("no such luck")
    if "crashes" in trouble:
        os.abort()
    if "killed" in trouble:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hangs" in trouble:
        with open("pids.tmp", "w") as file:
            print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
        os.rename("pids.tmp", "pids")
        time.sleep(600)
    if "greedy" in trouble:
        features += tf.reduce_mean(tf.random.uniform([2**20, 2**20]))
    return toy.model(mesh, features, labels, mode, params)
"""


@pytest.fixture
def started(monkeypatch):
    """Lists the layouts that would have been run. One with micro-batches fails."""
    layouts = []

    def run(job, layout, *_):
        layouts.append(layout)
        if layout.get("micro_batches"):
            return Trial(layout, "failed", "Too many.")
        return Trial(layout, "ok", step_seconds=1 / len(layouts), memory=1000)

    monkeypatch.setattr(sweeping, "_run", run)
    return layouts


def has_ended(pid):
    for _ in range(100):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
        if state[:1] in (b"", b"Z"):
            return True
        time.sleep(0.1)
    return False


def test_it_measures_a_layout_and_goes_on_after_one_that_cannot_run(cli):
    words = [*TOY, "--params=hidden=8192", "--batch_size=1", "--mesh_shape=a:4"]
    bad, good = cli(*words, "--try=layout=hiden:a", "--try=layout=hidden:a").json["trials"]
    assert bad["status"] == "failed" and "Did you mean 'hidden'" in bad["message"]
    assert bad["predicted_step_seconds"] is None
    assert good["status"] == "ok" and good["predicted_step_seconds"] > 0
    assert 0 < good["fastest"] <= good["step_seconds"] <= good["slowest"]
    # Weights and Adam's two slots, in slices too small for the usual allocator to count.
    state = 3 * 4 * 8192 * (4 + 1 + 1)
    assert state < good["memory"] < 6 * state < good["resident_memory"]
    assert state < good["predicted_memory"]

    folder = Path("sweeps/toy")
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [row["layout"] for row in rows] == ["hiden:a", "hidden:a"]
    assert int(rows[1]["memory"]) == good["memory"]
    assert "a:4 hidden:a" in (folder / "sweep.svg").read_text()
    assert not list(folder.glob("*.tmp"))


def test_a_layout_that_takes_too_long_is_stopped(cli):
    (trial,) = cli(*TOY, "--try=mesh_shape=", "--timeout=0.01", status=1).json["trials"]
    assert (trial["status"], trial["step_seconds"]) == ("timed out", None)


def test_it_resumes_adds_layouts_and_retries_only_when_asked(cli, started):
    first = ["--try=mesh_shape=a:2 layout=batch:a", "--try=micro_batches=2"]
    cli(*TOY, *first)
    respelled = "--try=--layout=batch:a --mesh_shape=a:2 --micro_batches=1 --norecompute"
    trials = cli(*TOY, respelled, "--try=micro_batches=2", "--try=recompute").json["trials"]
    assert [trial["layout"] for trial in trials] == started
    assert started == [
        {"mesh_shape": "a:2", "layout": "batch:a"},
        {"micro_batches": 2},
        {"recompute": True},
    ]
    assert len(cli(*TOY, *first, "--retry").json["trials"]) == 3
    assert started[3:] == [{"micro_batches": 2}]


def test_it_runs_the_planners_best_after_the_commands_own_layout(cli, started):
    planned = cli("plan", "--model=toy", "--devices=2", "--top=2", "--json").json["best"]
    own = ["--mesh_shape=own:3", "--layout=batch:own", "--train_steps=5"]
    outcome = cli(*TOY, *own, "--devices=2", "--top=2")
    assert "ignores --train_steps" in outcome.err
    first, *others = outcome.json["trials"]
    assert first["layout"] == {"mesh_shape": "own:3", "layout": "batch:own"}
    assert [(x["layout"]["mesh_shape"], x["predicted_step_seconds"]) for x in others] == [
        (x["choice"]["mesh_shape"], x["step_seconds"]) for x in planned
    ]


def test_the_first_version_of_the_record_resumes(cli, refusal, started):
    Path("kept").mkdir()
    shutil.copy(FIXTURE, "kept/sweep.json")
    words = [*TOY, "--sweep_dir=kept", "--try=mesh_shape=a:2 layout=batch:a"]
    stored, trials = json.loads(FIXTURE.read_text())["trials"], cli(*words).json["trials"]
    assert not started
    for key in ("layout", "status", "message", "step_seconds", "memory"):
        assert [trial[key] for trial in trials] == [trial[key] for trial in stored]
    assert "--batch_size=64 where this one has --batch_size=8" in refusal(*words, "--batch_size=8")


def test_a_prediction_for_other_hardware_is_not_kept(cli, started):
    words = [*TOY, "--try=mesh_shape=a:4 layout=batch:a"]
    assert cli(*words).json["trials"][0]["predicted_step_seconds"] > 0
    Path("no_link.toml").write_text(PROFILE.read_text().partition("[between_hosts]")[0])
    outcome = cli(*words, "--hardware=no_link.toml")
    assert outcome.json["trials"][0]["predicted_step_seconds"] is None
    assert "no [between_hosts]" in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 2', "Upgrade meshipu"),
        ('"version": 1', '"version": "1"', "damaged"),
        ('"trials": [', '"trials": [[', "damaged"),
        ('"mesh_shape"', '"mesh"', "damaged"),
        ('"memory": null', '"memory": "much"', "damaged"),
        ('"memory": null', '"memory": NaN', "damaged"),
        ('"status": "ok"', '"status": "OK"', "damaged"),
        ('"mesh_shape": "a:2"', '"mesh_shape": 2', "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_left_alone(refusal, started, old, new, complaint):
    text = FIXTURE.read_text().replace(old, new)
    Path("sweep.json").write_text(text)
    assert complaint in refusal(*TOY, "--sweep_dir=.", "--try=recompute")
    assert Path("sweep.json").read_text() == text


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "Say which layouts"),
        (["--layout=auto"], "Say which layouts"),
        (["--try=mesh=a:2"], "Did you mean 'mesh_shape'"),
        (["--try=a:2"], "Write NAME=VALUE"),
        (["--try=mesh_shape"], "--try='mesh_shape'"),
        (["--try=micro_batches=0"], "--try='micro_batches=0'"),
        (["--try=mesh_shape=a:2 layout=batch:b"], "'b'"),
        (["--try=recompute", "--top=3"], "needs --devices"),
        (["--try=recompute", "--timeout=nan"], "--timeout=nan"),
        (["--try=recompute", "--params=hidden=0"], "hidden"),
        (["--try=recompute", f"--sweep_dir={FIXTURE}"], "sweep_v1.json"),
        (["--devices=2", "--model=sales"], "IPU model"),
    ],
)
def test_mistakes_are_told_before_anything_runs(refusal, started, words, complaint):
    assert complaint in refusal(*TOY, *words)
    assert not started


@pytest.mark.full
def test_it_survives_errors_crashes_and_a_lack_of_memory(cli):
    Path("troubled.py").write_text(TROUBLED)
    tries = [f"--try=mesh_shape={name}:1" for name in ("raises", "crashes", "killed", "greedy")]
    trials = cli(*TOY, "--model=troubled.py:model", *tries, status=1).json["trials"]
    assert [x["status"] for x in trials] == ["failed", "failed", "out of memory", "out of memory"]
    for trial, words in zip(trials, ["no such luck", "SIGABRT", "SIGKILL", "1048576"]):
        assert words in trial["message"]


@pytest.mark.full
def test_ctrl_c_keeps_the_results_and_leaves_no_process(cli):
    Path("troubled.py").write_text(TROUBLED)
    words = [*TOY, "--model=troubled.py:model", "--try=mesh_shape=", "--sweep_dir=out"]
    command = [*MESHIPU, *words, "--try=mesh_shape=hangs:1", "--timeout=200"]
    with subprocess.Popen(command) as sweep:
        while sweep.poll() is None and not os.path.exists("pids"):
            time.sleep(0.1)
        sweep.send_signal(signal.SIGINT)
    assert sweep.returncode == 128 + signal.SIGINT
    assert all(map(has_ended, Path("pids").read_text().split()))
    resumed = cli(*words)
    assert "already has 1 of the 1" in resumed.err
    assert [trial["status"] for trial in resumed.json["trials"]] == ["ok"]


@pytest.mark.full
def test_the_manuals_sweeps_find_their_layouts(cli, started):
    manual = Path(__file__).parents[2].joinpath("docs", "sweeps.md").read_text()
    for command in re.findall("^meshipu (sweep .*)", manual, re.MULTILINE):
        cli(*command.split())
    assert len(started) == 5 + 2 + 2


@pytest.mark.full
def test_it_measures_an_ipu_model(cli):
    (trial,) = cli(*TOY, "--flagfile=sales").json["trials"]
    assert trial["status"] == "ok" and trial["memory"] > 0
    assert trial["predicted_step_seconds"] is None


@pytest.mark.parametrize("name", ["sweep.csv", "sweep.svg", "trial-1.log", "trial.tmp"])
def test_a_new_sweep_replaces_no_file(refusal, name):
    Path(name).write_text("mine")
    assert f"would replace {name}" in refusal(*TOY, "--mesh_shape=a:1", "--sweep_dir=.")
    assert Path(name).read_text() == "mine"


def test_times_are_not_kept_for_an_edited_model_or_edited_data(cli, refusal, monkeypatch):
    done = {"step_seconds": 1.0, "fastest": 1.0, "slowest": 1.0}
    monkeypatch.setattr(sweeping, "_run", lambda _, layout, *__: Trial(layout, "ok", **done))
    words = "sweep", "--model=own.py:model", "--data=own.npz", "--mesh_shape=a:1", "--json"
    Path("own.py").write_text(TROUBLED)
    np.savez("own.npz", x=np.ones((9, 2)), y=np.ones(9))
    assert cli(*words).json == cli(*words).json
    Path("own.py").write_text(f"{TROUBLED}# Edited.")
    assert "has changed since the sweep" in refusal(*words)
    Path("own.py").write_text(TROUBLED)
    np.savez("own.npz", x=np.ones((9, 5)), y=np.ones(9))
    assert "has changed since the sweep" in refusal(*words)
