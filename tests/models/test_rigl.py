import json
import statistics
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from meshipu.cli.main import main
from meshipu.ipu._core import system
from tests.cli.runs import weights

SMALL = "--params=hidden_1=12,hidden_2=8,density=0.3,update_every=4,decay_steps=20"
PATTERNS = "hidden_1/metainfo", "hidden_2/metainfo"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    np.savez("images.npz", x=rng.random((100, 4, 6), np.float32), y=rng.integers(10, size=100))

    def run(*words, status=0):
        assert main(list(words)) == status
        out, err = capsys.readouterr()
        return err if status else out

    yield run
    system.configure(None)


@pytest.fixture
def trained(cli):
    def train(folder, steps, *flags):
        fixed = "--model=rigl", SMALL, "--data=images.npz", "--batch_size=40", "--seed=1"
        cli("train", *fixed, f"--model_dir={folder}", f"--train_steps={steps}", *flags)
        return weights(folder)

    return train


@pytest.mark.parametrize("growth", ["rigl", pytest.param("random", marks=pytest.mark.full)])
def test_a_run_resumed_between_updates_equals_an_undisturbed_one(trained, growth):
    flag = f"--params=growth={growth}"
    halfway, resumed = trained("twice", 6, flag), trained("twice", 10, flag)
    for name, value in trained("once", 10, flag).items():
        np.testing.assert_array_equal(resumed[name], value, name)
    for name in PATTERNS:
        assert (halfway[name] != resumed[name]).any()


def test_the_mesh_leaves_the_pattern_and_the_weights_as_they_are(trained):
    spread = trained("spread", 10, "--mesh_shape=replica:2", "--micro_batches=2")
    for name, value in trained("one", 10).items():
        np.testing.assert_allclose(spread[name], value, atol=1e-5, err_msg=name)


@pytest.mark.full
def test_it_runs_on_shards(trained):
    spread = trained("spread", 10, "--mesh_shape=ipu:2")
    for name, value in trained("one", 10).items():
        np.testing.assert_allclose(spread[name], value, atol=1e-5, err_msg=name)


@pytest.mark.full
def test_an_export_predicts_with_the_trained_pattern(cli, trained):
    stored = trained("run", 10, "--params=block_size=2")
    served = tf.saved_model.load(cli("export", "--model_dir=run").strip())
    images = np.load("images.npz")["x"][:7]
    x = images.reshape(7, -1) - 0.25
    for name in ("hidden_1", "hidden_2"):
        _, shape, *positions = stored[f"{name}/metainfo"]
        matrix = np.zeros(shape)
        for (r, c), block in zip(positions, stored[f"{name}/nz_values"].reshape(-1, 2, 2)):
            matrix[2 * r : 2 * r + 2, 2 * c : 2 * c + 2] = block
        x = np.maximum(x @ matrix + stored[f"{name}/bias"], 0)
    odds = np.exp(x @ stored["logits/weight"] + stored["logits/bias"])
    found = served.signatures["serving_default"](tf.constant(images))["probabilities"]
    np.testing.assert_allclose(found, odds / odds.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ("density=0", "above 0 and at most 1"),
        ("growth=set", "one of rigl, random, none"),
        ("block_size=5", "must be divisible by the block size"),
    ],
)
def test_mistakes(cli, params, complaint):
    assert complaint in cli("train", "--model=rigl", f"--params={params}", status=2)


@pytest.mark.full
def test_it_learns_the_digits(cli):
    assert json.loads(cli("train", "--flagfile=rigl", "--seed=0"))["accuracy"] >= 0.9


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="needs: apt-get install dataset-fashion-mnist",
)
def test_rigl_beats_a_fixed_pattern_on_fashion_mnist(cli):
    def accuracy(growth, seed):
        flags = f"--params=growth={growth}", f"--seed={seed}", f"--model_dir={growth}_{seed}"
        return json.loads(cli("train", "--flagfile=rigl_fashion_mnist", *flags))["accuracy"]

    rigl, fixed = (statistics.mean(accuracy(g, s) for s in (1, 2, 3)) for g in ("rigl", "none"))
    assert rigl > fixed
