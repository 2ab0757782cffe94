"""A real tokenizer and its chat template, beside transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from meshipu.data import Tokenizer, read_documents
from tests.data.vocabularies import TEXT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTENTS = ["Héllo 😀", "Yes.\n\n1234", "  And <b>?", "No, 東京 "]


@pytest.mark.full
def test_the_tokens_of_texts_and_chats_are_those_of_transformers(tmp_path):
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(CONTENTS)
    ]
    cases = {"text": TEXT * 50, "messages": messages}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("oracle.py"), NAME],
        input=json.dumps(cases),
        env=os.environ | {"PYTHONPATH": str(Path(sys.prefix, "oracle"))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    theirs = json.loads(done.stdout)
    ours = Tokenizer(*(hf_hub_download(NAME, f"tokenizer{x}.json") for x in ("", "_config")))
    assert ours.begin(cases["text"]).tolist() == theirs["text"]
    assert [ours.chat(messages[:at]).tolist() for at in (1, 3)] == theirs["prompts"]

    tokens = theirs["wholes"][-1][:-1]  # A line end follows each turn.
    expected = np.full(len(tokens), -1)
    for prompt, whole in zip(theirs["prompts"], theirs["wholes"]):
        expected[len(prompt) : len(whole) - 1] = whole[len(prompt) : -1]
    (tmp_path / "chat").write_text(json.dumps({"messages": messages}))
    data = read_documents(tmp_path / "chat", ours, len(tokens) - 1, ours.size)
    features, labels = data.batch(0, 0, 1)
    assert features["tokens"].tolist() == [tokens[:-1]]
    assert labels.tolist() == [expected[1:].tolist()]
    assert labels[0, -1] == ours.end
