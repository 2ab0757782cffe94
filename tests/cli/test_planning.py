"""`explain`, `plan` and `train --layout=auto`."""

from pathlib import Path

import pytest

from meshipu import checkpoint
from meshipu.cost.hardware import assumed_hardware
from tests.planning.support import PROFILE

TOY = ["--model=toy", "--params=hidden=3000", "--batch_size=4", f"--hardware={PROFILE}"]


def test_explain_takes_a_flag_file_for_training(cli):
    out = cli("explain", "--flagfile=mnist", "--html=page.html").out
    assert "hidden 128 of 256" in out and "Predicted step time" in out
    assert "filters_2" in Path("page.html").read_text()
    assert "adam_m" in cli("explain", "--model=toy", "--all").out
    assert [path.name for path in Path().iterdir()] == ["page.html"]


def test_the_planned_flag_file_is_what_explain_and_train_take(cli):
    words = ["--devices=2", "--effort=6", "--train_steps=2", "--json", "--output=best.flags"]
    best = cli("plan", *TOY, *words).json["best"][0]
    assert best["choice"]["layout"] == "hidden:model"
    assert cli("explain", "--flagfile=best.flags", TOY[-1], "--json").json == best
    assert cli("train", "--flagfile=best.flags").json["step"] == 2


def test_a_resumed_run_follows_the_planned_flag_file(cli):
    saving = ["--micro_batches=2", "--schedule=grouped", "--recompute", "--shard_state=weights"]
    cli("train", *TOY[:-1], "--train_steps=1", *saving)
    words = ["--devices=1", "--effort=1", "--train_steps=2", "--json", "--output=best.flags"]
    (best,) = cli("plan", *TOY, *words, "--micro_batches=1", "--norecompute").json["best"]
    cli("train", "--flagfile=best.flags")
    settings = checkpoint.read_record(checkpoint.latest("runs/toy")).settings
    assert not any(map(settings.get, ("recompute", "shard_state")))
    assert (settings.get("micro_batches", 1), best["choice"]["micro_batches"]) == (1, 1)


def test_a_run_keeps_the_axis_that_its_state_is_sharded_over(cli):
    layout = ["--mesh_shape=a:2,b:2", "--layout=batch:a+b"]
    cli("train", *TOY[:-1], "--train_steps=1", *layout, "--shard_state=weights: b")
    cli("train", *TOY[:-1], "--train_steps=2")
    record = checkpoint.read_record(checkpoint.latest("runs/toy"))
    assert (record.layout, record.settings["shard_state"]) == ("batch:a+b", "weights:b")


def test_train_searches_for_its_layout_and_resumes_with_it(cli):
    words = ["--layout=auto", "--devices=2", "--effort=6", "--train_steps=1"]
    assert "Chose --mesh_shape=model:2 --layout=hidden:model" in cli("train", *TOY, *words).err
    cli("train", "--model=toy", "--train_steps=2")
    record = checkpoint.read_record(checkpoint.latest("runs/toy"))
    assert (record.step, record.mesh_shape, record.layout) == (2, "model:2", "hidden:model")


def test_when_nothing_fits_nothing_is_written(cli, refusal):
    words = [*TOY, "--devices=2", "--effort=3", "--memory=2KiB"]
    out = cli("plan", *words, "--output=best.flags", status=1).out
    assert "fits in 2.05 kB a device. The nearest needs" in out
    assert "The nearest needs" in refusal("train", *words, "--layout=auto")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan --model=toy", "--devices=N"),
        ("plan --model=toy --devices=2 --memory=16", "16GB"),
        ("plan --model=toy --devices=2 --memory=1.2.3GB", "16GB"),
        ("plan --model=toy --devices=2 --output=no/best.flags", "no folder"),
        ("plan --model=sales --devices=2", "IPU model"),
        ("explain --model=toy --layout=auto", "meshipu plan"),
        ("explain --model=toy --mesh_shape=a:2 --layout=hiden:a", "Did you mean 'hidden'"),
        ("explain --model=toy --hardware=absent.toml", "absent.toml"),
        ("explain --model=toy --processes=2", "no flag --processes"),
        ("train --model=toy --layout=auto", "--devices=N"),
        ("train --model=toy --devices=2", "--layout=auto"),
        ("hardware --output=.", "is a folder"),
    ],
)
def test_mistakes_are_named(words, message, refusal):
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    "words",
    [
        "plan --model=toy --devices=1 --effort=1 --output=kept",
        "explain --model=toy --html=kept",
        "hardware --output=kept",
    ],
)
def test_an_output_replaces_only_an_unedited_output(cli, refusal, monkeypatch, words):
    monkeypatch.setattr("meshipu.report.measuring.measure_hardware", assumed_hardware)
    cli(*words.split())
    cli(*words.split())
    written = Path("kept").read_text()
    for own in ("--seed=1\n", f"# A note.\n{written}", f"{written}[between_hosts]\n"):
        Path("kept").write_text(own)
        assert "kept exists, and is not as meshipu wrote it" in refusal(*words.split())
        assert Path("kept").read_text() == own
