"""`explain --program`."""

import re
from pathlib import Path

import pytest

TOY = ["explain", "--model=toy", "--params=hidden=7", "--batch_size=6", "--program"]


def test_it_prints_each_devices_slices_and_collectives(cli):
    alone = cli(*TOY).out
    assert alone.startswith("local") and "hidden=7]" in alone and "all_reduce" not in alone
    split = cli(*TOY, "--mesh_shape=cols:2", "--layout=hidden:cols").out
    assert split.startswith("local[mesh=(cols:2)]:\n")
    assert ":f32[inputs=4,hidden=7/cols] = read[variables=(@hidden/kernel)]" in split
    (partial,) = re.findall(r"(\w+):f32\[batch=6\]\{partial=cols\} = ", split)
    assert f":f32[batch=6] = all_reduce[axes=(cols) how=sum] {partial} " in split
    assert not list(Path().iterdir())


def test_it_follows_the_options_and_a_flag_file_for_training(cli):
    words = ["--mesh_shape=stage:2", "--layout=", "--micro_batches=2", "--schedule=grouped"]
    outcome = cli("explain", "--flagfile=mnist", *words, "--train_steps=9", "--program")
    assert "pipeline[schedule=grouped places=(0 1)]" in " ".join(outcome.out.split())
    assert "ignores" in outcome.err and "--train_steps" in outcome.err


def test_an_option_without_effect_is_reported_beside_the_program(cli):
    outcome = cli(*TOY, "--shard_state=weights")
    assert outcome.out.startswith("local") and "shard_state has no effect" in outcome.err


@pytest.mark.parametrize("flag", ["--json", "--all", "--html=page.html", "--hardware=here.toml"])
def test_flags_about_costs_are_refused(flag, refusal):
    assert f"no use for {flag.partition('=')[0]}." in refusal(*TOY, flag)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model=toy --mesh_shape=a:2 --layout=hiden:a", "Did you mean 'hidden'"),
        ("--model=toy --layout=auto", "meshipu plan"),
        ("--model=sales", "IPU model"),
    ],
)
def test_mistakes_are_named_as_without_it(words, message, refusal):
    assert message in refusal("explain", "--program", *words.split())
