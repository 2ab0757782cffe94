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


def test_explain_prices_the_model_that_a_warm_start_would_train(cli, runs):
    report = cli("explain", *tuning(runs), "--json")
    assert "ignores" not in report.err
    priced = sum(x["bytes"] for x in report.json["variables"] if x["role"] == "weight")
    assert priced == sum(x.nbytes for x in llamas.weights(llamas.CASES["smollm2"]).values())


@pytest.mark.full
def test_check_plan_and_sweep_take_that_model_too(cli, runs):
    split = "--mesh_shape=all:2", "--layout=group:all"  # A new llama has no such dimension.
    assert cli("check", *tuning(runs), *split, "--steps=1", "--json").json["ok"]
    (trial,) = cli("sweep", *tuning(runs), *split, "--seconds=0", "--json").json["trials"]
    assert trial["status"] == "ok"
    cli("plan", *tuning(runs), "--devices=1", "--output=best.flags")
    assert "--batch_size=2" in Path("best.flags").read_text().split()
    cli("train", "--flagfile=best.flags", "--train_steps=1")


def test_transformers_is_told_to_stop_at_the_token_that_ends_an_answer(cli, runs):
    for name, expected in ("base", 0), ("chat", [0, 2]):
        config = export(cli, runs / name, "huggingface") / "generation_config.json"
        assert json.loads(config.read_text())["eos_token_id"] == expected
