import json
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.numpy import load_file, save_file

from meshipu.data import Tokenizer
from meshipu.pretrained import hub
from tests.cli.runs import weights
from tests.pretrained import llamas, tiny


def tokenizer_of(folder):
    (path,) = Path(folder).glob("tokenizer-*.json")
    return Tokenizer(path)


def test_older_and_sharded_folders_give_the_same_model(cli, imported):
    source, tensors = tiny.write("old"), tiny.weights()
    (source / "model.safetensors").unlink()
    (source / "tokenizer.json").unlink()
    tiny.tokenizer().save_model("old")
    tensors["h.0.attn.bias"] = np.ones((1, 1, 4, 4), bool)
    files = {name: f"model-{n % 3}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert cli("import", "old").out == "runs/old\n"
    np.testing.assert_equal(weights("runs/old"), weights(imported))
    text = f"Licensed under{tiny.END} the Licensé"
    assert tokenizer_of("runs/old").encode(text).tolist() == tiny.tokenizer().encode(text).ids


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_widened(cli, dtype):
    tensors = {name: x.astype(dtype) for name, x in tiny.weights().items()}
    cli("import", tiny.write("half", tensors))
    stored = weights("runs/half")["embedding"]
    np.testing.assert_array_equal(stored, tensors["wte.weight"].astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_each_tensor_is_read_once_and_in_blocks(cli, monkeypatch, name):
    source = tiny.write("source") if name == "gpt2" else llamas.write("source", name)
    cli("import", source, "--model_dir=whole")
    read, sizes = hub.Tensors.read, {}

    def watched(self, name, index):
        block = read(self, name, index)
        sizes.setdefault(name, []).append(block.size)
        return block

    monkeypatch.setattr(hub.Tensors, "read", watched)
    monkeypatch.setattr("meshipu.pretrained.weights.BLOCK_ENTRIES", 100)
    monkeypatch.setattr("meshipu.checkpoint.blocks._BYTES_PER_FILE", 20_000)
    cli("import", source, "--model_dir=blocks")
    for name, tensor in load_file(source / "model.safetensors").items():
        assert sum(sizes[name]) == tensor.size
        assert max(sizes[name]) <= max(100, tensor.size / 3)  # A block has at least one head.
    assert len(list(Path("blocks").glob("*.data-*"))) > 1
    np.testing.assert_equal(weights("blocks"), weights("whole"))


def test_a_name_fetches_only_safe_files_and_all_from_one_commit(cli, refusal, monkeypatch):
    commit, asked = tiny.write("0123abc").absolute(), []

    class Absent(RemoteEntryNotFoundError):
        __init__ = Exception.__init__

    def download(repository, name, revision):
        if repository != "some/model":
            raise ConnectionError("No route to the hub")
        if name == "added_tokens.json":  # As a mirror says that there is none.
            bare = OSError("404 Not Found")
            bare.response = SimpleNamespace(status_code=404)
            raise ConnectionError("Please check your connection") from bare
        if not (commit / name).exists():
            raise Absent
        asked.append((name, revision))
        return str(commit / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert cli("import", "some/model", "--revision=v2").out == "runs/model\n"
    later = [("tokenizer.json", commit.name), ("model.safetensors", commit.name)]
    assert asked == [("config.json", "v2"), *later]
    assert "no folder other/name" in (message := refusal("import", "other/name"))
    assert "No route to the hub" in message


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"model_type": "bert"}, "Only 'gpt2'"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ({"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon is 1e-06"),
        ({"n_head": 5}, "no multiple of n_head (5)"),
        ({"n_layer": "2"}, "n_layer is '2'"),
        ({"n_layer": 3}, "missing: transformer.h.2.ln_1.weight [12]"),
        ({"n_layer": 1}, "extra: transformer.h.1."),
        ({"n_inner": None}, "c_fc.weight is [12, 21], not [12, 48]"),
        ({"num_attention_heads": 4}, "n_head, its other name, is 3"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map is"),
        ({"is_causal": False}, "is_causal is False"),
        ({"eos_token_id": "0"}, "eos_token_id is '0'"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"resid_pdrop": 1}, "resid_pdrop is 1"),
        ({"vocab_size": 300}, "has 301 tokens"),
    ],
)
def test_a_model_that_gpt_would_compute_otherwise_is_refused(refusal, config, advice):
    assert advice in refusal("import", tiny.write("source", **config))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "change", "advice"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda x: x[:-1], "is not JSON"),
        ("tokenizer.json", None, "neither tokenizer.json nor"),
        ("tokenizer.json", lambda x: x[:-9], "is not a Hugging Face tokenizer"),
        ("model.safetensors", None, "pytorch_model.bin, can run code"),
        ("model.safetensors", lambda x: x[:-9], "Cannot read source/model.safetensors"),
    ],
)
def test_a_missing_or_truncated_file_is_named(refusal, name, change, advice):
    path = tiny.write("source") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert advice in refusal("import", "source")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("bias", "advice"),
    [(np.float32([0] * 11 + [np.nan]), "holds a NaN"), (np.zeros(12, np.int8), "not quantized")],
)
def test_an_import_that_fails_midway_leaves_no_model(cli, refusal, bias, advice):
    source = tiny.write("bad", tiny.weights() | {"ln_f.bias": bias})
    assert advice in refusal("import", source, "--model_dir=model")
    assert not list(Path("model").glob("model.ckpt*"))
    cli("import", tiny.write("good"), "--model_dir=model")


def test_mistakes_in_the_command(refusal, imported):
    source = tiny.write("source")
    assert "already holds a model" in refusal("import", source, f"--model_dir={imported}")
    assert "has no revisions" in refusal("import", source, "--revision=main")
    assert "Name the folder" in refusal("import", source / "model.safetensors")
    assert "neither a folder nor" in refusal("import", "./no/such/folder")
    assert f"--warm_start_from={imported}" in refusal("train", f"--model_dir={imported}")


def test_the_missing_extra_is_named(refusal, imported, monkeypatch):
    source = tiny.write("source")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    for command in (["import", source], ["predict", f"--model_dir={imported}"]):
        assert "tokenizers. Run: pip install 'meshipu[huggingface]'" in refusal(*command)


def test_a_long_text_gets_the_tokens_that_it_would_in_one_piece(imported):
    text = tiny.TEXT.read_text() * 50
    assert tokenizer_of(imported).encode(text).tolist() == tiny.tokenizer().encode(text).ids


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_stream_yields_each_character_as_soon_as_it_is_whole(imported, as_bytes):
    tokenizer = Tokenizer() if as_bytes else tokenizer_of(imported)
    tokens = iter(tokenizer.encode("a€😀€").tolist()[:-1])
    pieces = [(text, tokens.__length_hint__()) for text in tokenizer.stream(tokens)]
    assert pieces == [("a", 9), ("€", 6), ("😀", 2), ("\ufffd", 0)]
