import os
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags

import meshipu
from meshipu.cli import options
from meshipu.cli.main import COMMANDS
from meshipu.compat.process import prepare_process


def python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=inherited | environment, capture_output=True, text=True, check=True
    ).stdout


def test_help_and_mistakes_in_flags_are_answered_without_tensorflow():
    text = python(
        "import sys; from meshipu.cli.main import COMMANDS, main\n"
        "assert main(['--help']) == 0\n"
        "assert all(main([name, '--help']) == 0 for name in COMMANDS)\n"
        "assert main(['train', '--model=toy', '--mesh_shape=2x2']) == 2\n"
        "assert main(['train', '--model_dir=ram://a', '--warm_start_only=w']) == 2\n"
        "assert 'tensorflow' not in sys.modules"
    )
    for expected in (
        *(f"usage: meshipu {name}" for name in COMMANDS),
        "--mesh_shape",
        "--flagfile",
    ):
        assert expected in text


def test_preparing_the_process_keeps_the_users_choice():
    text = python(
        "import os; from meshipu.compat.process import prepare_process; prepare_process()\n"
        "print(os.environ['TF_ENABLE_ONEDNN_OPTS'], os.environ['TF_USE_LEGACY_KERAS'])",
        TF_ENABLE_ONEDNN_OPTS="0",
    )
    assert text == "0 1\n"


def test_preparing_the_process_too_late_warns_and_changes_nothing(monkeypatch):
    import tensorflow  # noqa: F401

    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    with pytest.warns(RuntimeWarning, match="too late to set TF_ENABLE_ONEDNN_OPTS"):
        prepare_process()
    assert "TF_ENABLE_ONEDNN_OPTS" not in os.environ


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        ("--learning_rate=1 --params=learning_rate=2", 2),
        ("--params=learning_rate=2 --learning_rate=3", 3),
    ],
)
def test_the_later_spelling_of_a_parameter_wins(words, rate):
    values = flags.FlagValues()
    options.define_job(values)
    values(["train", "--params=note=a, b; hidden = 3", *words.split()])
    params = options.job(values).params
    assert float(params.pop("learning_rate")) == rate
    assert params == {"note": "a, b", "hidden": "3"}


def test_version(cli):
    assert cli("--version").out == f"meshipu {meshipu.__version__}\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("trian", "Did you mean 'train'"),
        ("--model=toy train", "The command comes first"),
        ("train", "--model is required"),
        ("train toy", "does not expect 'toy'"),
        ("train --model", "--model needs a value"),
        ("train --model=mnsit", "Did you mean 'mnist'"),
        ("train --model=net.py", "--model=net.py:FUNCTION"),
        ("train --model=net.py:f", "net.py does not exist"),
        ("train --model=toy --steps=3", "Did you mean '--train_steps'"),
        ("train --model=toy --train-steps ten", "--train_steps takes a whole number, not 'ten'"),
        ("train --model=toy --batch_size=0", "--batch_size=0"),
        ("train --model=toy --precision=int8", "bfloat16"),
        ("train --model=toy --loss_scale=-2", "positive number"),
        ("train --model=toy --model_dir=", "--model_dir is empty"),
        ("train --model=toy --mesh_shape=a:2 --layout=batch:b", "unknown mesh axis 'b'"),
        ("train --model=toy --params=hidden", "NAME=VALUE"),
        ("train --model=toy --params=hiden=3", "Did you mean 'hidden'"),
        ("train --model=toy --params=hidden=2.5", "hidden takes a whole number"),
        ("train --model=toy --learning_rate=nan", "finite number"),
        ("train --model=toy --params=hidden=0", "at least 1"),
        ("train --model=gpt --params=heads=3", "multiple of heads (3), such as 129"),
        ("train --model=mnist --data=digits.npz", "digits.npz does not exist"),
        ("train --model=toy --warm_start_only=x", "needs --warm_start_from"),
        ("train --model_dir=nowhere", "nowhere has no run"),
        (f"train --model=toy --model_dir={sys.executable}/run", "is a file"),
        ("eval", "--model_dir is required"),
        ("eval .", "Did you mean --model_dir=.?"),
        ("eval --model_dir=nowhere", "nowhere"),
        ("export --model_dir=.", "checkpoint"),
        ("predict --model_dir=. --prompt=a --data=b", "Drop one"),
        ("checkpoint verify", "inspect|verify DIR"),
        ("checkpoint inpsect .", "Did you mean 'inspect'"),
    ],
)
def test_a_mistake_gets_advice_and_leaves_nothing_behind(refusal, words, advice):
    assert advice in refusal(*words.split())
    assert not list(Path().iterdir())


def test_a_mistake_in_a_flag_file_names_the_line(refusal):
    Path("a.flags").write_text("--model=toy\n--sed=1\n")
    message = refusal("train", "--flagfile=a.flags")
    assert "a.flags, line 2" in message
    assert "Did you mean '--seed'" in message
