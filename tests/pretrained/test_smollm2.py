"""The real SmolLM2-135M-Instruct, against transformers and PyTorch."""

import shlex

import numpy as np
import pytest

from tests.cli.runs import MESHIPU, losses
from tests.pretrained import ours, theirs, tuning
from tests.test_manual import blocks

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPLIT = ["--mesh_shape=all:2", f"--layout={ours.RULES}"]  # The model has three key heads.
TEXTS = [
    "A mesh has axes, and a layout splits tensors along them.\n\n1. Naïve cafés charge €3.50!",
    "<|im_start|>user\n  12345 😀<|im_end|>",
]
PROMPT, COUNT = "What is a tensor?", 30
QUESTION = {"texts": TEXTS, "prompt": PROMPT, "count": COUNT}
QUESTION["messages"] = [{"role": "user", "content": PROMPT}]


def meshipu(*words, **options):
    return theirs.output(*MESHIPU, *words, **options).stdout


def assert_close(what, actual, expected):
    print(f"{what} differ by {abs(np.subtract(actual, expected)).max():.2g}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    meshipu("import", NAME, f"--model_dir={folder}")
    return folder


@pytest.fixture(scope="module")
def answer():
    return theirs.ask({NAME: ("describe", QUESTION | {"name": NAME})})[NAME]


def test_the_tokens_match(model, answer):
    tokenizer = ours.tokenizer(model)
    assert [tokenizer.begin(text).tolist() for text in TEXTS] == answer["tokens"]
    assert tokenizer.chat(QUESTION["messages"]).tolist() == answer["start"]


@pytest.mark.parametrize("devices", [1, 2])
def test_the_logits_match(model, answer, devices):
    (actual,) = ours.logits(model, np.array(answer["tokens"][:1]), devices)
    assert_close(f"The logits of {len(actual)} tokens", actual, answer["logits"])


def test_the_greedy_answer_matches(model, answer):
    flags = [f"--prompt={PROMPT}", f"--tokens={COUNT}", "--temperature=0", *SPLIT]
    print(text := meshipu("predict", f"--model_dir={model}", *flags))
    assert text == answer["greedy"] + "\n"
    assert len(text.split()) > COUNT / 2


def test_fine_tuning_follows_pytorch_and_its_export_gives_our_logits(model, answer, tmp_path):
    tuned, tokens = tmp_path / "tuned", answer["tokens"][0]
    tuning.write_chats(tmp_path / "chats", [("system", "Add.")])
    flags = ["--model=llama", f"--warm_start_from={model}", f"--data={tmp_path / 'chats'}"]
    flags += ["--params=length=64", "--batch_size=1", "--seed=0", "--log_every=1", *SPLIT]
    meshipu("train", *flags, f"--model_dir={tuned}", f"--train_steps={tuning.STEPS}")
    folder = meshipu("export", f"--model_dir={tuned}", "--format=huggingface").strip()
    question = QUESTION | {"name": folder, "count": 1}
    steps, export = theirs.ask(
        {"steps": tuning.task(NAME, tuned, tokens), "export": ("describe", question)}
    ).values()
    actual = [loss for _, loss in losses(tuned)]
    assert_close(f"The losses, from {actual[0]:.3f} to {actual[-1]:.3f},", actual, steps["losses"])
    assert actual[-1] < actual[0] - 0.5
    (logits,) = ours.logits(tuned, np.array([tokens]))
    assert (export["tokens"], export["start"]) == (answer["tokens"], answer["start"])
    assert_close("The export's logits", logits, export["logits"])
    assert_close("The logits after each one's own steps", logits, steps["logits"])


def test_the_four_commands_of_the_readme_run(tmp_path):
    (example,) = (x for x in blocks("README.md", "sh") if x.startswith("meshipu import"))
    commands = [shlex.split(line)[1:] for line in example.replace("\\\n", "").splitlines()]
    assert [words[0] for words in commands] == ["import", "train", "predict", "export"]
    tuning.write_chats(tmp_path / "chats")
    brief = {"train": ["--train_steps=2", "--params=length=64"], "predict": ["--tokens=10"]}
    *_, sample, folder = (meshipu(*x, *brief.get(x[0], []), cwd=tmp_path) for x in commands)
    assert len(sample.split()) > 2
    assert (tmp_path / folder.strip() / "config.json").is_file()
