"""`meshipu export --format=huggingface` writes the model that it was given."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from meshipu import checkpoint, durable
from meshipu.paths import as_path
from meshipu.pretrained import exporting
from tests.buckets import new_bucket
from tests.pretrained import llamas, ours, tiny

EXPORT = ["export", "--format=huggingface"]


def export(cli, folder, *flags):
    return Path(cli(*EXPORT, f"--model_dir={folder}", *flags).out.strip())


def tensors(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def document(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["gpt2", *llamas.CASES])
def test_an_import_comes_back_as_it_was(cli, name):
    source = tiny.write("source") if name == "gpt2" else llamas.write("source", name)
    generation = {"eos_token_id": [2, 7], "repetition_penalty": 1.1, "do_sample": True, "top_k": 9}
    (source / "generation_config.json").write_text(json.dumps(generation))
    cli("import", source, "--model_dir=first")
    folder = export(cli, "first")
    assert list(Path("first/export").iterdir()) == [folder]
    np.testing.assert_equal(tensors(folder), tensors(source))
    assert document(folder, "config")["model_type"] == document(source, "config")["model_type"]
    assert document(folder, "generation_config").items() >= generation.items()
    cli("import", folder, "--model_dir=second")
    assert checkpoint.read_record("second").settings == checkpoint.read_record("first").settings


def test_a_mistral_stays_one_without_a_window(cli):
    cli("import", llamas.write("source", "mistral", sliding_window=None))
    config = document(export(cli, "runs/source"), "config")
    assert (config["architectures"], config["sliding_window"]) == (["MistralForCausalLM"], None)


def test_a_large_model_is_written_a_file_at_a_time(cli, imported, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_ENTRIES", 1000)
    folder = export(cli, imported, "--export_dir=out")
    index = document(folder, "model.safetensors.index")
    shards = {name: load_file(folder / name) for name in index["weight_map"].values()}
    assert all(len(x) == 1 or sum(y.size for y in x.values()) <= 1000 for x in shards.values())
    found = {name: shards[file][name] for name, file in index["weight_map"].items()}
    np.testing.assert_equal(found, {f"transformer.{k}": x for k, x in tiny.weights().items()})
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in found.values())


def test_an_export_appears_whole_or_not_at_all(cli, refusal, imported, monkeypatch):
    replace = durable.replace

    def fill_the_disk(path, contents):
        assert not list(Path("out").glob("[0-9]*"))
        if path.name == "config.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(path, contents)

    monkeypatch.setattr(durable, "replace", fill_the_disk)
    assert "No space left" in refusal(*EXPORT, f"--model_dir={imported}", "--export_dir=out")
    assert not list(Path("out").iterdir())


def test_an_export_may_go_to_a_bucket(cli, imported):
    flags = [f"--model_dir={imported}", f"--export_dir={new_bucket()}/out"]
    there, here = as_path(cli(*EXPORT, *flags).out.strip()), export(cli, imported, "--export_dir=x")
    files = [{x.name: x.read_bytes() for x in folder.iterdir()} for folder in (there, here)]
    assert files[0] == files[1]


def test_a_new_llama_gets_a_tokenizer_of_bytes_and_zeros_for_a_bias_that_it_lacks(cli, refusal):
    sizes = f"layers={llamas.LAYERS},width={llamas.WIDTH},heads={llamas.HEADS},d_ff=5,length=9"
    flags = ["--model=llama", f"--params={sizes},qkv_bias=true", f"--data={tiny.TEXT}"]
    cli("train", *flags, "--train_steps=1", "--params=warmup_steps=0,learning_rate=0.1")
    folder = export(cli, "runs/llama")
    config, text = document(folder, "config"), "".join(map(chr, range(300))) + "€😀"
    assert config["architectures"] == ["LlamaForCausalLM"] and config["attention_bias"]
    assert (config["bos_token_id"], config["eos_token_id"]) == (None, None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer.encode(text).ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    tokens, case = list(b"A licence"), llamas.Case({}, "", epsilon=config["rms_norm_eps"])
    (actual,) = ours.logits("runs/llama", np.array([tokens]))
    np.testing.assert_allclose(actual, llamas.logits(case, tokens, tensors(folder)), atol=1e-4)

    command = [*EXPORT, "--model_dir=runs/llama"]
    message = refusal(*command, "--params=window=4")
    assert "LlamaForCausalLM cannot have window=4" in message
    assert "MistralForCausalLM cannot have qkv_bias=True" in message
    assert "Qwen2ForCausalLM cannot have a tokenizer other than its own" in message
    assert "layer_0/gate/kernel is [24, 5]" in refusal(*command, "--params=d_ff=6")
    assert "no class for model toy" in refusal(*command, "--model=toy")
