"""What the commands make of a run that fine-tunes an import on chats."""

import json
from pathlib import Path

import numpy as np
import pytest

from meshipu.cli.main import main
from tests.estimator.test_serving import serve
from tests.pretrained import llamas, ours

LENGTH = 24


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with `base`, whose text ends with another token than its turns do, and `chat`."""
    folder = tmp_path_factory.mktemp("runs")
    source = llamas.write(folder / "source", "smollm2", eos_token_id=0)
    turns = [(f"Is {n} so?", "yes" * (n % 3 + 1)) for n in range(40)]
    rows = [[{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in turns]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": x}) + "\n" for x in rows))
    assert main(["import", str(source), f"--model_dir={folder}/base"]) == 0
    assert main(["train", *tuning(folder), f"--model_dir={folder}/chat", "--train_steps=1"]) == 0
    return folder


def tuning(runs):
    source = f"--warm_start_from={runs}/base"
    return "--model=llama", source, f"--data={runs}/chats.jsonl", f"--params=length={LENGTH}"


def export(cli, folder, kind):
    return Path(cli("export", f"--model_dir={folder}", f"--format={kind}").out.strip())


def test_a_served_model_takes_tokens_alone(cli, runs):
    tokens = np.random.default_rng(0).integers(0, llamas.VOCAB, (3, LENGTH), np.int32)
    served = serve(export(cli, runs / "chat", "saved_model"), features=tokens)
    np.testing.assert_allclose(served["logits"], ours.logits(runs / "chat", tokens), atol=1e-4)
