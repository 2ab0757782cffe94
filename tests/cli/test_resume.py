import json
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from meshipu.checkpoint import Record
from meshipu.checkpoint.store import Store
from meshipu.cli.main import main
from meshipu.cli.work import jobs
from meshipu.cli.work.settings import Settings
from tests.checkpoint.test_store import writer
from tests.cli.runs import MESHIPU, SMALL_GPT, losses, rows, weights

TOY = ["--model=toy", "--seed=1", "--log_every=1"]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    assert (
        main(["train", *TOY, "--params=hidden=8", "--train_steps=30", f"--model_dir={folder}"]) == 0
    )
    return folder


@pytest.fixture
def run(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


def test_other_settings_are_listed_and_refused_until_allowed(cli, refusal, run):
    changed = [
        "train",
        "--model_dir=run",
        "--train_steps=32",
        "--batch_size=8",
        "--learning_rate=0.001",
    ]
    message = refusal(*changed, "--seed=2")
    assert "--batch_size was 64, and is now 8" in message
    assert "--seed was 1, and is now 2" in message
    assert "learning_rate was 0.02, and is now 0.001" in message
    assert "a run of toy, not gpt" in refusal("train", "--model_dir=run", "--model=gpt")
    assert weights(run)["global_step"] == 30

    assert cli(*changed, "--allow_changes").json["step"] == 32
    stored = cli("checkpoint", "inspect", "run", "--json").json["record"]["settings"]
    assert (stored["batch_size"], stored["params"]["hidden"]) == (8, 8)


def test_a_resumed_run_keeps_as_many_checkpoints_as_it_was_told(cli, tmp_path):
    def train(steps, *flags):
        cli("train", "--model_dir=run", f"--train_steps={steps}", "--save_every=1", *flags)
        return sorted(int(file.stem.split("-")[1]) for file in tmp_path.glob("run/*.index"))

    train(6, *TOY, "--keep_checkpoints=100")
    assert train(13) == list(range(14))
    assert train(15, "--keep_checkpoints=5") == list(range(2, 16))


def test_metrics_that_the_run_did_not_write_are_kept(cli, tmp_path):
    theirs, file = (
        '{"step": 7, "loss": 1.5}\n{"step": 9, "bleu": 30}',
        tmp_path / "run/metrics.jsonl",
    )
    file.parent.mkdir()
    file.write_text(theirs)
    assert "metrics.1.jsonl" in cli("train", *TOY, "--model_dir=run", "--train_steps=2").err
    assert (tmp_path / "run/metrics.1.jsonl").read_text() == theirs

    file.write_text(file.read_text() + theirs)
    cli("train", "--model_dir=run", "--train_steps=3")
    assert [(x["step"], "bleu" in x) for x in rows("run")] == [(1, 0), (2, 0), (9, 1), (3, 0)]


@pytest.mark.parametrize("command", ["eval", "predict", "export"])
def test_a_command_outlives_the_training_that_would_drop_its_checkpoint(
    command, cli, run, monkeypatch
):
    create = jobs.create

    def overtaken(*arguments):
        monkeypatch.setattr(jobs, "create", create)
        with closing(Store(run, keep=1)) as store:
            for step in (31, 32, 33):
                store.save(Record(step), writer(step))
        return create(*arguments)

    monkeypatch.setattr(jobs, "create", overtaken)
    assert cli(command, "--model_dir=run").out
    assert not list(run.glob("model.ckpt-31.*"))


def test_settings_of_version_1_are_read():
    stored = json.loads(Path(__file__).with_name("settings_v1.json").read_text())
    settings = Settings.from_json(stored, Path("run"))
    assert (settings.model, settings.params["hidden"], settings.seed) == ("toy", 8, 1)
    assert Settings.from_json({"someone": "else's"}, Path("run")) is None
    with pytest.raises(ValueError, match="Upgrade"):
        Settings.from_json(stored | {"command_line": 2}, Path("run"))


def test_a_warm_start_takes_the_weights_and_not_the_step(cli, refusal, run):
    flags = ["train", *TOY, "--warm_start_from=run", "--train_steps=1", "--learning_rate=1e-9"]
    cli(*flags, "--params=hidden=8", "--model_dir=all")
    old, new = weights(run), weights("all")
    assert new["global_step"] == 1
    np.testing.assert_allclose(new["hidden/kernel"], old["hidden/kernel"], atol=1e-6)

    some = ["--warm_start_only=hidden/bias", "--warm_start_renames=hidden/bias=output/kernel"]
    cli(*flags, "--params=hidden=8", "--model_dir=some", *some)
    new = weights("some")
    np.testing.assert_allclose(new["hidden/bias"], old["output/kernel"], atol=1e-6)
    assert np.abs(new["hidden/kernel"] - old["hidden/kernel"]).max() > 0.01

    message = refusal(*flags, "--params=hidden=9", "--model_dir=wider")
    assert all(name in message for name in ("hidden/kernel", "hidden/bias", "output/kernel"))


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def start(flags):
    return subprocess.Popen(
        [*MESHIPU, "train", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def last_logged_step(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_an_interrupt_saves_and_a_second_trainer_is_refused(refusal, tmp_path):
    folder = tmp_path / "run"
    flags = [*TOY, f"--model_dir={folder}", "--train_steps=10000000", "--save_every=10000000"]
    with start(flags) as process:
        try:
            wait_for(lambda: last_logged_step(folder) > 5, process)
            assert str(folder) in refusal("train", *flags)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate()[1]
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGINT
    assert [step for step, _ in losses(folder)] == list(
        range(1, weights(folder)["global_step"] + 1)
    )


def freeze_inside_a_save(process, folder):
    """Stops the process while the saver's scratch folder exists."""
    while True:
        wait_for(lambda: any(folder.glob("*_temp*")), process)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if any(folder.glob("*_temp*")):
            return
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("kills", "backend"),
    [
        (3, "tensorflow"),
        pytest.param(20, "tensorflow", marks=[pytest.mark.full, pytest.mark.timeout(1800)]),
        pytest.param(10, "xla", marks=[pytest.mark.full, pytest.mark.timeout(1800)]),
    ],
)
def test_a_run_that_is_killed_ends_like_an_undisturbed_one(cli, tmp_path, kills, backend):
    rng = random.Random(kills)
    folder = tmp_path / "killed"
    flags = [*SMALL_GPT, "--mesh_shape=all:2", "--layout=heads:all", f"--backend={backend}"]
    flags += ["--eval_every=2", "--eval_batches=1"] if kills > 3 else []
    for kill in range(kills):
        # Passing the last run's step shows that this one has resumed.
        goal = last_logged_step(folder) + rng.randint(1, 8)
        endless = ["--train_steps=10000000", "--save_every=3"]
        with start([*flags, *endless, f"--model_dir={folder}"]) as process:
            try:
                wait_for(lambda goal=goal: last_logged_step(folder) >= goal, process)
                if kill % 2:
                    freeze_inside_a_save(process, folder)
                else:
                    time.sleep(rng.uniform(0, 0.2))
            finally:
                process.kill()

    last = f"--train_steps={last_logged_step(folder) + 5}"
    assert "Resuming" in cli("train", *flags, last, "--model_dir=killed").err
    cli("train", *flags, last, "--model_dir=undisturbed")
    np.testing.assert_equal(weights("killed"), weights("undisturbed"))
    assert rows("killed") == rows("undisturbed")
    assert not [*folder.glob("*_temp*"), *folder.glob(".evaluating")]
    cli("checkpoint", "verify", "killed")
