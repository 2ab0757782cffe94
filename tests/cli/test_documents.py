import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from meshipu import checkpoint
from meshipu.data import Tokenizer, documents, formats
from meshipu.nn import text
from tests.cli.runs import SMALL_GPT, losses, weights
from tests.data import vocabularies

RUN = ["--model=llama", "--batch_size=4", "--seed=3", "--log_every=5"]
SIZES = "--params=layers=1,width=8,heads=2,d_ff=6,length=40,vocab=400"


@pytest.fixture
def chats(cli, monkeypatch):
    """The flags of a run on chats, which take several windows of a few bundles."""
    monkeypatch.setattr(formats, "BLOCK", 200)
    sizes = {"WINDOW": 3000, "LEAST_BLOCKS": 2, "BUNDLE": 1000, "BUNDLE_PER_TOKEN": 0}
    for name, value in (sizes | {"FIRST_CHECKED": 1}).items():
        monkeypatch.setattr(documents, f"_{name}", value)
    Path("chats [1]").mkdir()
    for part in range(2):
        turns = [(f"Is {part}{n} so?", "yes" * (n % 4 + 1)) for n in range(60)]
        rows = [
            [{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in turns
        ]
        lines = [json.dumps({"messages": messages}) + "\n" for messages in rows]
        Path(f"chats [1]/{part}.jsonl").write_text("".join(lines))
    files = "--params=tokenizer={},tokenizer_config={}".format(*vocabularies.write("."))
    return [*RUN, SIZES, files, "--data=chats [1]/*.jsonl"]


def test_a_run_resumes_exactly_without_reading_earlier_batches(cli, chats, monkeypatch):
    whole = cli("train", *chats, "--model_dir=whole", "--train_steps=35", "--save_every=30").json
    shutil.copytree("whole", "resumed")
    for path in Path("resumed").glob("model.ckpt-35.*"):  # As if it had been killed before that.
        path.unlink()
    windows, real = [], documents.Documents._window
    monkeypatch.setattr(
        documents.Documents, "_window", lambda *args: windows.append(args[2]) or real(*args)
    )
    place = checkpoint.read_record("resumed/model.ckpt-30").data_place
    assert cli("train", "--model_dir=resumed").json == whole
    np.testing.assert_equal(weights("resumed"), weights("whole"))
    assert place[0] == 30 and place[1] > 3
    assert not set(windows) & set(range(1, place[1]))


@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("xla", marks=pytest.mark.full)])
def test_a_bad_record_that_is_met_late_costs_no_step(cli, refusal, chats, backend):
    path = Path("chats [1]/1.jsonl")
    good = path.read_text()
    path.write_text(good.replace('"Is 143 so?"', "[1]".ljust(12)))
    flags = "--model_dir=run", "--train_steps=30", f"--backend={backend}"
    message = refusal("train", *chats, *flags)
    assert message == f"{path}, line 44: Its content in message 1 is [1], which is not text.\n"
    step = checkpoint.inspect("run").step
    assert step > 0 and checkpoint.read_record("run").data_place[0] == step
    path.write_text(good)
    assert "have changed" in refusal("train", *flags)
    assert f"from step {step}" in cli("train", *flags, "--allow_changes").err


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [["--mesh_shape=a:3,b:2", "--layout=batch:a,length:b"], ["--backend=xla", "--micro_batches=2"]],
)
def test_the_order_is_the_same_however_the_run_is_carried_out(cli, chats, flags):
    cli("train", *chats, "--model_dir=one", "--train_steps=20")
    cli("train", *chats, "--model_dir=other", "--train_steps=10", *flags)
    cli("train", "--model_dir=other", "--train_steps=20", "--log_every=5")
    np.testing.assert_allclose(losses("other"), losses("one"), rtol=1e-4)


@pytest.mark.full
def test_every_command_takes_documents(cli, chats):
    trained = cli("train", *chats, "--model_dir=run", "--train_steps=2").json
    assert cli("eval", "--model_dir=run").json == trained
    rows = {
        x: cli("eval", "--model_dir=run", f"--split={x}").json["examples"] for x in ("train", "all")
    }
    assert trained["examples"] < rows["train"] < rows["all"]
    Path("notes.txt").write_text(vocabularies.TEXT[:300])
    count = cli("eval", "--model_dir=run", "--data=notes.txt").json["examples"]
    assert len(cli("predict", "--model_dir=run", "--data=notes.txt").out.splitlines()) == count
    cli("export", "--model_dir=run")
    split = "--mesh_shape=a:2", "--layout=batch:a"
    cli("check", *chats, *split)
    cli("explain", *chats, *split)
    cli("plan", *chats, "--devices=2")


@pytest.mark.full
def test_predict_chats_unless_the_run_trained_on_plain_text(cli, refusal, chats, monkeypatch):
    Path("pairs").write_text("".join(f'{{"prompt": "{n}", "completion": "b"}}\n' for n in range(9)))
    cli("train", *chats, "--model_dir=chat", "--train_steps=1")
    cli("train", *chats, "--model_dir=plain", "--train_steps=1", "--data=pairs")
    tokenizer, prompts = Tokenizer(*vocabularies.write(".")), []
    answer = tokenizer.encode(f"yes{vocabularies.OVER}no").tolist()
    monkeypatch.setattr(text, "sample", lambda _, start, *rest: prompts.append(start) or answer)
    as_chat = "yes\n", tokenizer.encode("<s><|turn|>user\nHi<|over|>\n<|turn|>assistant\n").tolist()
    as_text = "Hiyes<|over|>no\n", tokenizer.encode("<s>Hi").tolist()
    for folder, flags, expected in [
        ("chat", [], as_chat),
        ("chat", ["--nochat"], as_text),
        ("plain", [], as_text),
        ("plain", ["--chat"], as_chat),
    ]:
        out = cli("predict", f"--model_dir={folder}", "--prompt=Hi", *flags).out
        assert (out, prompts.pop()) == expected
    assert "needs a --prompt" in refusal("predict", "--model_dir=chat", "--chat")
    no_config = "--params=tokenizer_config=", "--prompt=Hi", "--chat"
    assert "chat template" in refusal("predict", "--model_dir=chat", *no_config)


@pytest.mark.full
def test_a_run_on_windows_keeps_them_however_large_its_text(cli, monkeypatch):
    cli("train", *SMALL_GPT, "--model_dir=whole", "--train_steps=4")
    cli("train", *SMALL_GPT, "--model_dir=resumed", "--train_steps=2")
    monkeypatch.setattr(text, "_SMALL_TEXT", 1000)
    cli("train", "--model_dir=resumed", "--train_steps=4", "--log_every=1")
    assert losses("resumed") == losses("whole")
    assert "bytes of" in cli("train", *SMALL_GPT, "--model_dir=new", "--train_steps=1").err
