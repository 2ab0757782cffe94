"""The real distilgpt2, split over two processes, against Hugging Face's implementation."""

import json

import numpy as np
import pytest

from meshipu.models import gpt
from meshipu.nn.text import load
from tests.cli.runs import MESHIPU
from tests.pretrained.theirs import ask, output

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

NAME = "distilbert/distilgpt2"
SPLIT = ["--mesh_shape=all:2", "--layout=vocab:all,heads:all,d_ff:all"]
SENTENCES = "A mesh has axes, and a layout splits tensors along them.\n\nNaïve cafés charge €3.50!"
PROMPT, COUNT = "Once upon a time of war, the United States was a major power", 40


def on_two_processes(*words):
    done = output(*MESHIPU, "launch", "--processes=2", "--", *words, *SPLIT)
    assert "Running on worker 0's CPU:0, worker 1's CPU:0, with" in done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("distilgpt2")


@pytest.fixture(scope="module")
def model(folder):
    output(*MESHIPU, "import", NAME, f"--model_dir={folder / 'model'}")
    return folder / "model"


@pytest.fixture(scope="module")
def theirs():
    question = {"name": NAME, "texts": [SENTENCES], "prompt": PROMPT, "count": COUNT}
    return ask({NAME: ("describe", question)})[NAME]


def test_the_logits_match(model, theirs, tmp_path):
    (tmp_path / "text").write_text(SENTENCES, encoding="utf-8")
    expected = theirs["logits"][:-1]  # The last token is only a label.
    flags = [f"--data={tmp_path / 'text'}", f"--params=length={len(expected)}", "--batch_size=1"]
    actual = np.array(
        json.loads(on_two_processes("predict", f"--model_dir={model}", *flags))["logits"]
    )
    assert actual.shape == expected.shape == (len(expected), 50257)
    print(f"The largest difference over {len(expected)} tokens: {abs(actual - expected).max():.2g}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def test_the_greedy_text_matches(model, theirs):
    flags = [f"--prompt={PROMPT}", f"--tokens={COUNT}", "--temperature=0"]
    text = on_two_processes("predict", f"--model_dir={model}", *flags)
    print(text)
    assert text == f"{PROMPT}{theirs['greedy']}\n"
    assert len(text.split()) > len(PROMPT.split()) + COUNT / 2


def test_fine_tuning_lowers_the_held_out_loss(model, tmp_path):
    reference = load(None, gpt.PARAMS).tokens.tobytes().decode()
    (tmp_path / "text").write_text(reference[:40_000], encoding="utf-8")
    flags = [f"--data={tmp_path / 'text'}", "--params=length=32"]
    evaluation = output(*MESHIPU, "eval", f"--model_dir={model}", "--split=held_out", *flags)
    before = json.loads(evaluation.stdout)
    flags += ["--model=gpt", f"--warm_start_from={model}", f"--model_dir={tmp_path / 'tuned'}"]
    after = json.loads(on_two_processes("train", *flags, "--train_steps=20", "--seed=0"))
    print(before, after)
    assert after["examples"] == before["examples"]
    assert after["loss"] < before["loss"] - 0.1
