"""`gpt`, with dropout on, follows one loss curve whatever the layout and wherever it stops."""

import numpy as np
import pytest

from meshipu.cli.main import main
from tests.cli.runs import SMALL_GPT, losses, weights

GRID = ["--mesh_shape=replica:2,ipu:2", "--layout=batch:replica,heads:ipu,d_ff:ipu,vocab:ipu"]


def train(folder, *flags):
    assert main(["train", *SMALL_GPT, "--train_steps=20", f"--model_dir={folder}", *flags]) == 0
    return folder


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one_device"))


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return train(tmp_path_factory.mktemp("grid"), *GRID)


def assert_same_curve(folder, reference, tolerance=1e-4):
    assert len(losses(reference)) == 20
    np.testing.assert_allclose(losses(folder), losses(reference), rtol=tolerance)


def test_the_curve_falls_and_depends_on_dropout(one_device, tmp_path):
    curve = losses(one_device)
    assert curve[-1][1] < curve[0][1] - 0.2
    without = losses(train(tmp_path, "--params=dropout=0"))
    assert not np.allclose(without, curve, rtol=5e-4)


def test_a_grid_follows_one_device(grid, one_device):
    assert_same_curve(grid, one_device)


@pytest.mark.parametrize(
    ("mesh_shape", "layout"),
    [
        ("all:2", "batch:all"),
        ("all:3", "heads:all,d_ff:all"),
        ("all:3", "vocab:all"),  # 256 over 3.
        ("all:4", "batch:all"),  # 6 over 4, which leaves one device with nothing.
        ("all:2", "embed:all"),
    ],
)
def test_every_layout_follows_one_device(one_device, tmp_path, mesh_shape, layout):
    train(tmp_path, f"--mesh_shape={mesh_shape}", f"--layout={layout}")
    assert_same_curve(tmp_path, one_device)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_default_size_follows_one_device_too(cli):
    flags = ["train", "--model=gpt", "--seed=0", "--train_steps=20", "--log_every=1"]
    cli(*flags, "--model_dir=one")
    layouts = [
        ("a:2", "batch:a"),
        ("a:2", "length:a"),
        ("a:2", "embed:a"),
        ("a:3", "batch:a"),
        ("a:3", "heads:a,d_ff:a,vocab:a"),
        ("a:2,b:2", "batch:a,heads:b,d_ff:b,vocab:b"),
    ]
    for folder, (mesh_shape, layout) in enumerate(layouts):
        cli(*flags, f"--model_dir={folder}", f"--mesh_shape={mesh_shape}", f"--layout={layout}")
        assert_same_curve(str(folder), "one")
    cli(*flags, "--model_dir=again", f"--mesh_shape={mesh_shape}", f"--layout={layout}")
    assert losses("again") == losses(str(folder))


def test_ten_steps_and_ten_more_repeat_twenty_bit_for_bit(cli, grid, tmp_path):
    train(tmp_path / "run", *GRID, "--train_steps=10")
    cli("train", "--model_dir=run", "--train_steps=20", "--log_every=1")
    assert losses("run") == losses(grid)
    np.testing.assert_equal(weights("run"), weights(grid))


def test_a_run_resumes_on_another_mesh(grid, tmp_path):
    train(tmp_path, "--train_steps=10")
    train(tmp_path, "--mesh_shape=all:3", "--layout=heads:all,vocab:all")
    assert_same_curve(tmp_path, grid)
    resumed = weights(tmp_path)
    for name, expected in weights(grid).items():
        np.testing.assert_allclose(resumed[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_stays_near_float32_and_stores_float32(one_device, tmp_path, precision):
    train(tmp_path, f"--precision={precision}", "--mesh_shape=all:2", "--layout=heads:all")
    assert losses(tmp_path) != losses(one_device)
    assert_same_curve(tmp_path, one_device, tolerance=2e-3)
    stored = weights(tmp_path)
    assert stored["embedding"].dtype == np.float32
    assert any("loss_scale" in name for name in stored) == (precision == "float16")


def test_a_seed_fixes_a_sample_under_any_layout(cli, one_device):
    sample = ["predict", f"--model_dir={one_device}", "--prompt=The ", "--tokens=30"]
    text = cli(*sample, "--seed=1").out
    assert text.startswith("The ")
    assert len(text) > 20
    assert cli(*sample, "--seed=1", *GRID).out == text
    assert cli(*sample, "--seed=2").out != text
