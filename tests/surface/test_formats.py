"""`version_1` holds a flag file, the run that it made, and an export. Never rewrite them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from meshipu.cli.main import main
from tests.cli.runs import losses, weights

SAMPLES = Path(__file__).with_name("version_1")
POINTS = np.random.default_rng(0).normal(size=(11, 4)).astype(np.float32)
# What a run of that flag file logged after step 4, when it was not stopped there.
LATER_LOSSES = [(6, 0.317544), (8, 0.221102)]


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))


def served(folder):
    exported = tf.saved_model.load(str(folder))
    return exported.signatures["serving_default"](features=tf.constant(POINTS))["y"]


def predicted(w):
    hidden = np.maximum(POINTS @ w["hidden/kernel"] + w["hidden/bias"], 0)
    return hidden @ w["output/kernel"] + w["output/bias"]


def test_the_flag_file_resumes_the_run_as_it_would_have_gone_on():
    earlier = losses("run")
    assert main(["train", "--flagfile=train.flags", "--model_dir=run", "--train_steps=8"]) == 0
    assert_allclose(losses("run"), [*earlier, *LATER_LOSSES], rtol=1e-4)


def test_a_new_export_is_called_as_the_old_one_is(capsys):
    expected = predicted(weights("run"))
    assert main(["export", "--model_dir=run"]) == 0
    for folder in ("export", capsys.readouterr().out.strip()):
        assert_allclose(served(folder), expected, atol=1e-5)


def test_the_export_starts_a_new_run(capsys):
    flags = ["--model=toy", "--params=hidden=6", "--learning_rate=1e-9", "--seed=0"]
    assert main(["train", *flags, "--train_steps=1", "--warm_start_from=export"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 1
    assert_allclose(predicted(weights("runs/toy")), predicted(weights("run")), atol=1e-5)


def test_the_folder_above_them_points_to_the_run_and_the_export(capsys):
    assert main(["eval", "--model_dir=."]) == 2
    assert "Did you mean 'export' or 'run'?" in capsys.readouterr().err
