"""The Llama family computes what its config says, or is refused."""

import json
from pathlib import Path

import numpy as np
import pytest

from meshipu import UserError
from meshipu.data import Tokenizer
from meshipu.pretrained import configs
from tests.cli.runs import weights
from tests.pretrained import llamas, ours

SLIDING, FULL = "sliding_attention", "full_attention"


def params(name, **changes):
    return configs.read(llamas.config(name, **changes), name)


@pytest.mark.parametrize(
    ("name", "devices"), [("llama2", 1), ("llama3", 2), ("mistral", 1), ("qwen2", 1)]
)
def test_the_logits_are_those_of_the_config(cli, name, devices):
    assert "mean nothing" not in cli("import", llamas.write("source", name)).err
    tokens = np.random.default_rng(0).integers(0, llamas.VOCAB, (2, 13))
    expected = [llamas.logits(llamas.CASES[name], row) for row in tokens]
    np.testing.assert_allclose(ours.logits("runs/source", tokens, devices), expected, atol=1e-4)


@pytest.mark.parametrize("name", llamas.CASES)
def test_transformers_5_says_the_same_in_other_words(name):
    old, window = llamas.config(name), llamas.CASES[name].window < llamas.POSITIONS
    rope = dict(old.pop("rope_scaling", None) or {"rope_type": "default"})
    new = {"rope_parameters": rope | {"rope_theta": old.pop("rope_theta", 10_000)}}
    new |= {"layer_types": [SLIDING if window else FULL] * llamas.LAYERS, "max_window_layers": 28}
    assert configs.read(old | new, name) == params(name)


@pytest.mark.parametrize(
    ("name", "changes", "window"),
    [
        ("mistral", {"sliding_window": None}, 0),
        ("mistral", {"layer_types": [FULL] * 2}, 0),
        ("qwen2", {}, 0),
        ("qwen2_sliding", {}, 7),
        ("qwen2_sliding", {"max_window_layers": 2}, 0),
    ],
)
def test_a_window_counts_only_where_it_is_switched_on(name, changes, window):
    assert params(name, **changes)["window"] == window


@pytest.mark.parametrize(
    ("name", "changes", "advice"),
    [
        ("llama2", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (
            "llama2",
            {"rope_scaling": {"type": "yarn", "factor": 4}},
            "rope_scaling is {'type': 'yarn'",
        ),
        ("llama2", {"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ("llama2", {"rope_scaling": {"type": "linear"}}, "factor is None"),
        ("llama2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama2", {"sliding_window": 8}, "sliding_window is 8"),
        ("llama2", {"num_key_value_heads": 4}, "no multiple of num_key_value_heads (4)"),
        ("llama2", {"head_dim": 5}, "head_dim is 5"),
        ("llama2", {"attention_bias": "no"}, "attention_bias is 'no'"),
        ("llama2", {"rms_norm_eps": 0}, "rms_norm_eps is 0"),
        ("llama2", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("smollm2", {"rope_interleaved": True}, "rope_interleaved is True"),
        (
            "smollm2",
            {"rope_parameters": {"partial_rotary_factor": 0.5}},
            "partial_rotary_factor: 0.5",
        ),
        ("smollm2", {"rope_parameters": {FULL: {"rope_theta": 5}}}, f"has {FULL}:"),
        ("mistral", {"layer_types": [SLIDING, FULL]}, "layer_types is ['sliding"),
        ("qwen2", {"layer_types": [SLIDING] * 2}, "layer_types is ['sliding"),
        ("qwen2", {"use_sliding_window": True}, "max_window_layers is 1"),
        ("qwen2", {"model_type": "qwen3"}, "is 'qwen3'. Only 'gpt2', 'llama', 'mistral', 'qwen2'"),
    ],
)
def test_what_llama_would_compute_otherwise_is_refused_by_name(name, changes, advice):
    with pytest.raises(UserError) as caught:
        params(name, **changes)
    assert advice in str(caught.value)


def test_a_bias_that_the_config_denies_is_not_dropped(refusal):
    source = llamas.write("source", "llama3", mlp_bias=False)
    assert "extra: model.layers.0.mlp.down_proj.bias [24]" in refusal("import", source)


def test_a_chat_model_keeps_what_it_needs_to_talk(cli):
    case = llamas.CASES["llama2"]
    tensors = llamas.weights(case)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(2, np.float32)
    source = llamas.write("source", "llama2", tensors, trainer_version="1.2")
    generation = {"eos_token_id": [2, 7], "repetition_penalty": 1.1, "temperature": 0.7}
    (source / "generation_config.json").write_text(json.dumps(generation))
    (source / "chat_template.jinja").write_text("{{ bos_token }}<{{ messages[0].content }}>")
    special = {"unk_token": {"content": "<unk>", "lstrip": False}, "pad_token": {"content": "</s>"}}
    (source / "special_tokens_map.json").write_text(json.dumps(special))
    assert "nor to this import: trainer_version." in cli("import", source).err
    found = ours.settings("runs/source").params
    assert (found["end_tokens"], found["repetition_penalty"]) == ("2+7", 1.1)
    options = json.loads(Path(found["tokenizer_config"]).read_text())
    roles = [options[f"{role}_token"] for role in ("bos", "eos", "unk", "pad")]
    assert roles == ["<s>", "</s>", "<unk>", "</s>"]
    assert options["chat_template"] == (source / "chat_template.jinja").read_text()
    np.testing.assert_array_equal(weights("runs/source")["output"], tensors["lm_head.weight"])


def test_a_sample_goes_on_after_a_stray_byte(tmp_path):
    (path := tmp_path / "tokenizer.json").write_text(llamas.tokenizer("pieces"))
    tokenizer, first_byte = Tokenizer(path), 3
    the, of = (tokenizer.encode(word).tolist() for word in ("the", "of"))
    tokens = [*the, first_byte + ord("A"), first_byte + 0xFF, *of, *the]
    assert "".join(tokenizer.stream(tokens)) == "theA\N{REPLACEMENT CHARACTER} of the"
