"""The commands on the xla back end, held to what they do on TensorFlow's."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf

from meshipu.cluster.supervisor import Launch
from tests.cli.runs import SMALL_GPT, losses

XLA, TENSORFLOW = "--backend=xla", "--backend=tensorflow"
UNEVEN = ["--mesh_shape=a:3,b:2", "--layout=batch:b,heads:a,d_ff:a,vocab:a"]
STAGES = ["--mesh_shape=stage:2,replica:2", "--layout=batch:replica", "--micro_batches=2"]


@pytest.mark.parametrize(
    "mesh", [UNEVEN, pytest.param(STAGES, marks=pytest.mark.full)], ids=["uneven", "stages"]
)
def test_a_run_goes_back_and_forth_between_the_back_ends(cli, mesh):
    expected = cli("train", *SMALL_GPT, "--train_steps=12", "--model_dir=one")
    assert expected.err.startswith("Running on CPU:0, with the tensorflow back end.")
    for backend, steps in ((XLA, 4), (TENSORFLOW, 8), (XLA, 12)):
        found = cli(
            "train", *SMALL_GPT, *mesh, backend, f"--train_steps={steps}", "--model_dir=mesh"
        )
        first = found.err.splitlines()[0]
        assert first.endswith(f"with the {backend.partition('=')[2]} back end.")
        assert "CPU:0" in first
    np.testing.assert_allclose(losses("mesh"), losses("one"), rtol=0, atol=1e-4)
    assert found.json == pytest.approx(expected.json, abs=1e-4)


@pytest.mark.full
def test_the_other_commands(cli):
    cli("train", *SMALL_GPT, XLA, "--train_steps=6", "--model_dir=run", "--profile")
    (trace,) = Path("run").glob("trace-*.json")
    assert any("dot" in x.get("name", "") for x in json.loads(trace.read_text())["traceEvents"])
    sample = "predict", "--model_dir=run", "--tokens=12", "--prompt=The"
    assert cli(*sample, XLA, *UNEVEN).out == cli(*sample).out
    assert cli("check", *SMALL_GPT, XLA, *UNEVEN, "--json").json["ok"]
    folder = Path(cli("export", "--model_dir=run", "--format=stablehlo").out.strip())
    exported = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
    tokens = (
        np.random.default_rng(0).integers(256, size=(6, 10)).astype(exported.in_avals[-1].dtype)
    )
    logits = exported.call(dict(np.load(folder / "weights.npz")), {"features": tokens})["logits"]
    served = tf.saved_model.load(cli("export", "--model_dir=run", XLA).out.strip())
    expected = served.signatures["serving_default"](features=tf.constant(tokens))["logits"]
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert "stablehlo.all_reduce" in cli("explain", *SMALL_GPT, *UNEVEN, "--stablehlo=tpu").out


def test_mistakes(refusal, monkeypatch):
    assert "<tensorflow|xla>" in refusal("train", "--model=toy", "--backend=jax")
    assert "Did you mean 'xla'?" in refusal("run", "--backend", "xlaa", __file__)
    assert "IPU model" in refusal("train", "--model=sales", XLA)
    assert "no use for --json" in refusal("explain", "--model=toy", "--stablehlo=tpu", "--json")
    monkeypatch.setitem(sys.modules, "jax", None)
    assert "pip install 'meshipu[xla]'" in refusal("train", "--model=toy", XLA)
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", [["train", "--model=toy"], ["run", __file__]])
def test_a_launch_hands_its_back_end_to_the_command(cli, monkeypatch, command):
    launched = []
    monkeypatch.setattr(Launch, "take_over", lambda self: launched.append(self.command) or 0)
    cli("launch", "--processes=2", XLA, "--", *command)
    assert launched[0].index(XLA) < launched[0].index(command[1])
