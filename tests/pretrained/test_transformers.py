"""Small random models of each family and option, against transformers."""

import json

import numpy as np
import pytest

from meshipu.cli.main import main
from tests.cli.runs import SMALL_GPT, losses
from tests.pretrained import llamas, ours, theirs, tiny, tuning

pytestmark = pytest.mark.full

TEXTS = [
    "Licensed under the Apache",
    " a space first,\n\n1. then  2004 e\N{COMBINING ACUTE ACCENT} €😀 you'RE",
    "<s>the Work</s> of</s>the<|endoftext|>",
    "",
]
PROMPT, COUNT = "the Work", 12
QUESTION = {"texts": TEXTS, "prompt": PROMPT, "count": COUNT}
QUESTION["messages"] = [{"role": "user", "content": PROMPT}]
SPLIT = ["--mesh_shape=all:2", f"--layout={ours.RULES}"]
SOURCES = ["gpt2", *llamas.CASES]
NEW_LLAMA = ["--model=llama", f"--data={tiny.TEXT}", "--params=width=24,heads=6,d_ff=35,length=10"]
NEW = {
    "new_gpt": SMALL_GPT,
    "new_llama": [*NEW_LLAMA, "--params=kv_heads=2,qkv_bias=true,tie_embedding=false", *SPLIT],
    "new_mistral": [*NEW_LLAMA, "--params=window=4,width=20,d_head=6"],
}
IMPORTS = [*SOURCES, *(f"{name}_saved" for name in SOURCES)]


def run(*words):
    assert main(list(map(str, words))) == 0


def exported(folder):
    run("export", f"--model_dir={folder}", "--format=huggingface")
    (path,) = (folder / "export").iterdir()
    return str(path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Each model as transformers 4 and as 5 write it, and in `runs` our directories."""
    base = tmp_path_factory.mktemp("families")
    tiny.write(base / "gpt2")
    for name in llamas.CASES:
        llamas.write(base / name, name)
    penalty = {"repetition_penalty": 1.5, "eos_token_id": [2, 0], "bos_token_id": 1}
    (base / "qwen2" / "generation_config.json").write_text(json.dumps(penalty))
    folders = {x: {"name": str(base / x), "folder": str(base / f"{x}_saved")} for x in SOURCES}
    theirs.ask({name: ("save", arguments) for name, arguments in folders.items()})
    for name in IMPORTS:
        run("import", base / name, f"--model_dir={base / 'runs' / name}")
    for name, flags in NEW.items():
        brisk = ["--params=context=96,warmup_steps=1,learning_rate=0.05", "--train_steps=3"]
        run("train", *flags, *brisk, "--seed=0", f"--model_dir={base / 'runs' / name}")
    return base


@pytest.fixture(scope="module")
def answers(base):
    """What transformers makes of each source, and of each export."""
    names = {name: str(base / name) for name in IMPORTS}
    names |= {(name, "export"): exported(base / "runs" / name) for name in [*SOURCES, *NEW]}
    return theirs.ask({key: ("describe", QUESTION | {"name": x}) for key, x in names.items()})


def difference(folder, answer, devices=1):
    (actual,) = ours.logits(folder, np.array(answer["tokens"][:1]), devices)
    assert np.ptp(answer["logits"]) > 1
    print(
        f"{folder.name}: the logits differ by {(most := abs(actual - answer['logits']).max()):.2g}"
    )
    return most


@pytest.mark.conformance
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", SOURCES)
def test_the_logits_match(base, answers, name, devices):
    assert difference(base / "runs" / name, answers[name], devices) < 1e-4


@pytest.mark.parametrize("name", SOURCES)
def test_so_do_those_of_the_files_that_transformers_writes(base, answers, name):
    assert len(list((base / f"{name}_saved").glob("*.safetensors"))) > (name != "gpt2")
    assert difference(base / "runs" / f"{name}_saved", answers[f"{name}_saved"]) < 1e-4


@pytest.mark.parametrize("name", [*IMPORTS, *NEW])
def test_the_tokens_match(base, answers, name):
    answer = answers[(name, "export") if name in NEW else name]
    tokenizer = ours.tokenizer(base / "runs" / name)
    assert [tokenizer.begin(text).tolist() for text in TEXTS] == answer["tokens"]
    assert answer["is_chat"] == tokenizer.has_template == ("gpt" not in name and name not in NEW)
    if answer["is_chat"]:
        assert tokenizer.chat(QUESTION["messages"]).tolist() == answer["start"]


@pytest.mark.parametrize("name", SOURCES)
def test_the_greedy_text_matches(cli, base, answers, name):
    flags = [f"--prompt={PROMPT}", f"--tokens={COUNT}", "--temperature=0", *SPLIT]
    text = cli("predict", f"--model_dir={base / 'runs' / name}", *flags).out
    assert len(answers[name]["greedy"]) > COUNT / 2
    assert text.removeprefix(PROMPT) == answers[name]["greedy"] + "\n"


@pytest.mark.parametrize("name", SOURCES)
def test_transformers_cannot_tell_an_export_from_its_source(answers, name):
    np.testing.assert_equal(answers[name, "export"], answers[name])


@pytest.mark.parametrize("name", NEW)
def test_the_export_of_a_new_model_gives_our_logits(base, answers, name):
    assert answers[name, "export"]["architecture"].lower().startswith(name.removeprefix("new_"))
    assert difference(base / "runs" / name, answers[name, "export"]) < 1e-4


@pytest.mark.conformance
def test_fine_tuning_on_an_uneven_mesh_follows_pytorch(cli, tmp_path):
    source, tokens = llamas.write(tmp_path / "source", "llama3"), list(range(3, 20))
    tuning.write_chats("chats")
    cli("import", source)
    flags = ["--model=llama", "--warm_start_from=runs/source", "--data=chats", "--log_every=1"]
    flags += ["--params=learning_rate=0.01,weight_decay=0.1,warmup_steps=3,decay_steps=25"]
    cli("train", *flags, *SPLIT, f"--train_steps={tuning.STEPS}", "--seed=0")
    answer = theirs.ask({0: tuning.task(source, "runs/llama", tokens)})[0]
    actual = [loss for _, loss in losses("runs/llama")]
    print(f"The losses differ by {abs(np.subtract(actual, answer['losses'])).max():.2g}")
    np.testing.assert_allclose(actual, answer["losses"], rtol=0, atol=1e-3)
    assert actual[-1] < actual[0] - 1
    (logits,) = ours.logits("runs/llama", np.array([tokens]))
    np.testing.assert_allclose(logits, answer["logits"], rtol=0, atol=1e-3)
