"""One small classifier, trained once on a 2x2 mesh, through every command."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from meshipu.models import mnist
from tests.cli.runs import MESHIPU, losses, weights

DIGITS = dict(np.load(mnist.DIGITS))
FLAGS = "--params=filters=4,hidden=32,warmup_steps=5 --train_steps=45 --save_every=30 --seed=0"


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    command = [*MESHIPU, "train", "--flagfile=mnist", *FLAGS.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "runs" / "mnist", done


@pytest.fixture
def run(training, tmp_path):
    return shutil.copytree(training[0], tmp_path / "run")


def test_train_prints_the_result_and_little_else(training):
    _, done = training
    result = json.loads(done.stdout)
    assert (result["step"], result["examples"]) == (45, 1000)
    assert result["accuracy"] > 0.7
    assert f"accuracy {result['accuracy']:.2%}" in done.stderr
    assert "examples/s" in done.stderr
    assert "CPU" in done.stderr or "GPU" in done.stderr
    noise = [line for line in done.stderr.splitlines() if not line.startswith("step ")]
    assert len(noise) <= 8, done.stderr
    assert "warning" not in done.stderr.lower()


def test_metrics_and_tensorboard_have_the_same_losses(run):
    logged = losses(run)
    assert [step for step, _ in logged] == [20, 40, 45]
    summaries = {
        event.step: value.simple_value
        for path in run.glob("events.*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == "loss"
    }
    assert [summaries[20], summaries[40]] == pytest.approx([loss for _, loss in logged[:2]])


def test_eval_predict_and_export_agree_under_other_meshes(cli, training, run):
    trained = json.loads(training[1].stdout)
    mesh = ["--mesh_shape=all:3", "--layout=hidden:all", "--batch_size=96"]
    assert cli("eval", "--model_dir=run", *mesh).json == pytest.approx(trained, rel=1e-5)

    rows = [json.loads(line) for line in cli("predict", "--model_dir=run").out.splitlines()]
    probabilities = np.array([row["probabilities"] for row in rows])
    labels = DIGITS["y_test"]
    assert np.mean([row["class"] for row in rows] == labels) == pytest.approx(trained["accuracy"])
    loss = -np.log(probabilities[np.arange(1000), labels]).mean()
    assert loss == pytest.approx(trained["loss"], rel=1e-5)

    exported = tf.saved_model.load(cli("export", "--model_dir=run").out.strip())
    served = exported.signatures["serving_default"](features=tf.constant(DIGITS["x_test"][:7]))
    np.testing.assert_allclose(served["probabilities"], probabilities[:7], atol=1e-5)


def test_new_data_is_read_whole_and_must_fit_the_model(cli, refusal, run):
    np.savez("few.npz", x=DIGITS["x_test"][:13].reshape(13, 784), y=DIGITS["y_test"][:13])
    assert cli("eval", "--model_dir=run", "--data=few.npz").json["examples"] == 13

    np.savez("one.npz", x=DIGITS["x_test"][:1])
    mesh = ["--mesh_shape=all:4", "--layout=batch:all", "--batch_size=1"]
    assert cli("predict", "--model_dir=run", "--data=one.npz", *mesh).json["class"] == 0
    assert "no labels for one.npz" in refusal("eval", "--model_dir=run", "--data=one.npz")

    np.savez("small.npz", x=DIGITS["x_test"][:5, :20])
    message = refusal("predict", "--model_dir=run", "--data=small.npz")
    assert "small.npz is uint8[20, 28], but the model was trained on uint8[28, 28]" in message
    assert "does not sample text" in refusal("predict", "--model_dir=run", "--prompt=hi")


def test_a_finished_run_is_left_alone(cli, run):
    before = weights(run), losses(run)
    assert "already at step 45" in cli("train", "--model_dir=run").err
    np.testing.assert_equal((weights(run), losses(run)), before)


def test_inspect_lists_variables_by_dimension(cli, run):
    table = cli("checkpoint", "inspect", "run").out
    assert "[rows=7, columns=7, filters_2=8, hidden=32]" in table
    assert "replica:2,ipu:2" in table
    listed = cli("checkpoint", "inspect", "run", "--json").json
    stored = {name: list(value.shape) for name, value in weights(run).items()}
    assert {entry["name"]: entry["shape"] for entry in listed["variables"]} == stored


def test_a_damaged_checkpoint_is_reported_and_its_steps_are_redone(cli, run):
    before = weights(run), losses(run)
    assert "BAD" not in cli("checkpoint", "verify", "run").out
    shard = max(run.glob("model.ckpt-45.data-*"), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:100])

    report = cli("checkpoint", "verify", "run", status=1).out
    assert ["ckpt-45" in line for line in report.splitlines() if "BAD" in line] == [True]
    resumed = cli("train", "--model_dir=run").err
    assert "warning" in resumed
    assert "from step 30" in resumed
    np.testing.assert_equal((weights(run), losses(run)), before)


def test_a_rule_for_a_missing_dimension_stops_training(refusal):
    message = refusal("train", "--model=toy", "--mesh_shape=a:2", "--layout=hiden:a")
    assert "Did you mean 'hidden'" in message
    assert not list(Path().glob("runs/toy/model.ckpt*"))


def test_problems_of_the_rules_and_of_the_model_come_together(refusal):
    message = refusal("train", "--model=toy", "--mesh_shape=a:2", "--layout=batch:z,hiden:a")
    assert "unknown mesh axis 'z'" in message
    assert "Did you mean 'hidden'?" in message
