"""Each field of a Hugging Face folder that changes the answer is honoured or refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import ByteLevelBPETokenizer

from meshipu import checkpoint
from meshipu.data import Tokenizer
from tests.cli.runs import weights
from tests.pretrained import ours, tiny

BASE = tiny.VOCAB - 2  # Two of the model's tokens are left to add.
SAMPLE = "the <a>Work <b> of"


def folder(whole=False, **files):
    """A model whose tokenizer has `BASE` tokens, with more JSON files."""
    source, tokenizer = tiny.write("source"), ByteLevelBPETokenizer()
    tokenizer.train([str(tiny.TEXT)], BASE, show_progress=False, special_tokens=[tiny.END])
    (source / "tokenizer.json").unlink()
    tokenizer.save(str(source / "tokenizer.json")) if whole else tokenizer.save_model(str(source))
    for name, contents in files.items():
        (source / f"{name}.json").write_text(json.dumps(contents))
    return lambda text: tokenizer.encode(text).ids


def imported_tokens(cli, text):
    cli("import", "source")
    return Tokenizer(*Path("runs/source").glob("tokenizer-*.json")).encode(text).tolist()


def decoder(*tokens):
    return {"added_tokens_decoder": {BASE + n: token for n, token in enumerate(tokens)}}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<b>": BASE + 1, "<a>": BASE}},
        {"tokenizer_config": decoder({"content": "<a>"}, {"content": "<b>", "special": True})},
        {"tokenizer_config": {"pad_token": "<b>", "sep_token": "<a>", "add_bos_token": False}},
        {"tokenizer_config": {"extra_special_tokens": ["<a>", "<b>"]}},
        {
            "special_tokens_map": {
                "additional_special_tokens": ["<b>"],
                "pad_token": {"content": "<a>"},
            }
        },
    ],
)
def test_added_tokens_are_one_token_wherever_they_are_listed(cli, files, whole):
    plain = folder(whole, **files)
    expected = [*plain("the "), BASE, *plain("Work "), BASE + 1, *plain(" of")]
    assert imported_tokens(cli, SAMPLE) == expected


def test_a_token_may_take_the_spaces_beside_it(cli):
    tokens = {"content": "<a>", "lstrip": True}, {"content": "<b>", "rstrip": True}
    plain = folder(tokenizer_config=decoder(*tokens))
    expected = [*plain("the"), BASE, *plain("Work "), BASE + 1, *plain("of")]
    assert imported_tokens(cli, SAMPLE) == expected


@pytest.mark.parametrize("whole", [False, True])
def test_a_prefix_space_comes_once_however_long_the_text(cli, whole):
    plain, text = folder(whole, tokenizer_config={"add_prefix_space": True}), "the Work\n" * 30_000
    assert imported_tokens(cli, text) == plain(f" {text}")


def test_a_token_without_an_embedding_is_refused_only_in_a_text(cli, refusal):
    folder(added_tokens={"<a>": BASE, "<b>": BASE + 1, "<pad>": tiny.VOCAB})
    cli("import", "source")
    assert f"token {tiny.VOCAB} in" in refusal(
        "predict", "--model_dir=runs/source", "--prompt=<pad>"
    )


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"added_tokens": {"<a>": BASE + 1}}, f"'<a>' is listed as {BASE + 1}"),
        ({"added_tokens": {"<a>": None}}, "Cannot read the tokens in"),
        ({"tokenizer_config": {"chat_template": [{"name": "rag"}]}}, "none named 'default'"),
        ({"tokenizer_config": {"split_special_tokens": True}}, "split_special_tokens is True"),
        ({"tokenizer_config": {"tokenizer_class": "CTRLTokenizer"}}, "is 'CTRLTokenizer'"),
        ({"generation_config": {"suppress_tokens": [3]}}, "suppress_tokens is [3]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(refusal, files, advice):
    folder(**files)
    assert advice in refusal("import", "source")


@pytest.mark.parametrize("whole", [False, True])
def test_add_bos_token_counts_only_without_a_tokenizer_json(cli, whole):
    plain = folder(whole, tokenizer_config={"add_bos_token": True})
    cli("import", "source")
    saved = tokenizers.Tokenizer.from_file(ours.settings("runs/source").params["tokenizer"])
    assert saved.encode("the Work").ids == [0] * (not whole) + plain("the Work")


@pytest.mark.parametrize("in_generation_config", [False, True])
def test_the_config_says_which_tokens_start_and_end_a_sample(cli, in_generation_config):
    tokens = [start := tiny.tokenizer().token_to_id("Ġthe")]
    for _ in range(6):
        tokens.append(int(tiny.logits(tokens)[-1].argmax()))
    end = next(token for token in tokens[2:] if token != tokens[1])
    fields = {"bos_token_id": start, "eos_token_id": end}
    source = tiny.write(
        "source", **({"eos_token_id": tokens[1]} if in_generation_config else fields)
    )
    if in_generation_config:
        fields["eos_token_id"] = [0, end]
        (source / "generation_config.json").write_text(json.dumps(fields))
    cli("import", source)
    sample = cli("predict", "--model_dir=runs/source", "--temperature=0", "--tokens=6").out
    assert sample == tiny.tokenizer().decode(tokens[1 : tokens.index(end, 1)]) + "\n"


def test_aliases_dropout_and_a_stale_end_are_read(cli):
    aliases = {"num_attention_heads": tiny.HEADS, "hidden_size": tiny.WIDTH}
    aliases |= {"num_hidden_layers": tiny.LAYERS, "max_position_embeddings": tiny.POSITIONS}
    others = {"model_type": "gpt2", "vocab_size": tiny.VOCAB, "n_inner": tiny.INNER}
    folder(config=aliases | others | {"resid_pdrop": 0.25, "eos_token_id": 50256})
    Path("source/special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    cli("import", "source")
    params = checkpoint.read_record("runs/source").settings["params"]
    names = ("heads", "width", "layers", "context", "dropout", "end_tokens")
    assert [params[name] for name in names] == [*aliases.values(), 0.25, str(BASE)]


def test_the_tied_table_may_have_either_name_but_only_one_value(cli, refusal, imported):
    tensors = {f"transformer.{name}": value for name, value in tiny.weights().items()}
    table = tensors["lm_head.weight"] = tensors["transformer.wte.weight"].copy()
    cli("import", tiny.write("both", tensors))
    del tensors["transformer.wte.weight"]
    cli("import", tiny.write("head", tensors))
    for name in ("both", "head"):
        np.testing.assert_equal(weights(f"runs/{name}"), weights(imported))
    tensors["transformer.wte.weight"] = table.copy()
    table[-1, -1] += 1
    assert "is not tied" in refusal("import", tiny.write("untied", tensors))
