"""Small random models of the Llama family in Hugging Face's layout, and their logits in NumPy."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.pretrained.tiny import END, TEXT

LAYERS, WIDTH, HEADS, INNER, POSITIONS, VOCAB = 2, 24, 6, 35, 96, 401
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_ALL_BIASES = ("q", "k", "v", "o", "gate", "up", "down")
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 40,
}


@dataclass(frozen=True)
class Case:
    """A config as transformers 4 writes it, and what it means, stated apart."""

    config: dict
    words: str  # The kind of tokenizer.
    options: dict = field(default_factory=dict)  # Its config.
    kv_heads: int = HEADS
    d_head: int = WIDTH // HEADS
    theta: float = 10_000
    stretch: tuple = (1,)  # What each rotary frequency is divided by.
    epsilon: float = 1e-6
    window: int = POSITIONS
    biases: tuple = ()
    tied: bool = False


CASES = {
    "llama2": Case(
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}},
        "pieces",
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False},
        stretch=(3,),
    ),
    "llama3": Case(
        {"model_type": "llama", "num_key_value_heads": 3, "head_dim": 8, "rms_norm_eps": 0.1}
        | {"rope_theta": 100.0, "rope_scaling": _LLAMA3, "attention_bias": True, "mlp_bias": True},
        "wrapped",
        {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"},
        kv_heads=3,
        d_head=8,
        theta=100,
        # The waves are 6, 20, 63 and 199 long. The second fits 2.01 times in 40, so it is 20.5% of
        # the way from 1.5 to 4, and keeps that share of its own frequency.
        stretch=(1, 1 / (0.205267 + (1 - 0.205267) / 8), 8, 8),
        epsilon=0.1,
        biases=_ALL_BIASES,
    ),
    "mistral": Case(
        {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 5},
        "pieces",
        {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"},
        kv_heads=1,
        window=5,
    ),
    "qwen2": Case(
        {"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True}
        | {"sliding_window": 3, "use_sliding_window": False, "max_window_layers": 1},
        "digits",
        {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "eos_token": "</s>"},
        kv_heads=2,
        biases=_ALL_BIASES[:3],
        tied=True,
    ),
    "qwen2_sliding": Case(
        {"model_type": "qwen2", "num_key_value_heads": 3, "rope_theta": 50}
        | {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 0},
        "digits",
        kv_heads=3,
        theta=50,
        window=7,
        biases=_ALL_BIASES[:3],
    ),
    "smollm2": Case(
        {"model_type": "llama", "num_key_value_heads": 3, "tie_word_embeddings": True}
        | {"is_llama_config": True, "rope_interleaved": False, "rope_scaling": None},
        "digits",
        {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>"},
        kv_heads=3,
        tied=True,
    ),
}


@functools.cache
def tokenizer(kind):
    """The text of a tokenizer.json like Llama 2's ("pieces"), Llama 3's or SmolLM2's ("digits")."""
    special = ["<unk>" if kind == "pieces" else END, "<s>", "</s>"]
    opening = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if kind == "pieces":
        result = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        result.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        result.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        options = {"special_tokens": special + [f"<0x{n:02X}>" for n in range(256)]}
    else:
        result = Tokenizer(models.BPE(ignore_merges=kind == "wrapped"))
        digits = Regex(r"\d{1,3}" if kind == "wrapped" else r"\d")
        result.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(digits, "isolated"), pre_tokenizers.ByteLevel(False)]
        )
        result.decoder = decoders.ByteLevel()
        opening = processors.Sequence([processors.ByteLevel(), opening])
        options = {
            "special_tokens": special,
            "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
        }
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, show_progress=False, **options)
    result.train([str(TEXT)], trainer)
    if kind != "digits":
        result.post_processor = opening
    contents = json.loads(result.to_str())
    del contents["added_tokens"][len(special) :]
    return json.dumps(contents)


def weights(case):
    queries, keys = HEADS * case.d_head, case.kv_heads * case.d_head
    attention = {
        "q": (queries, WIDTH),
        "k": (keys, WIDTH),
        "v": (keys, WIDTH),
        "o": (WIDTH, queries),
    }
    mlp = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    shapes = {"model.embed_tokens.weight": (VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}
    shapes |= {} if case.tied else {"lm_head.weight": (VOCAB, WIDTH)}
    for at in (f"model.layers.{n}" for n in range(LAYERS)):
        shapes |= {f"{at}.{x}_layernorm.weight": (WIDTH,) for x in ("input", "post_attention")}
        for name, shape in (attention | mlp).items():
            layer = f"{at}.{'mlp' if name in mlp else 'self_attn'}.{name}_proj"
            shapes[f"{layer}.weight"] = shape
            shapes |= {f"{layer}.bias": shape[:1]} if name in case.biases else {}
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal("norm" in name, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    if case.words == "pieces":  # transformers hides a whole run of bytes if one of them is stray.
        tensors["lm_head.weight"][3:259] /= 10
    return tensors


def config(name, **changes):
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": HEADS}
    sizes |= {"intermediate_size": INNER, "max_position_embeddings": POSITIONS}
    sizes |= {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    return sizes | CASES[name].config | changes


def write(folder, name, tensors=None, **changes):
    folder, case = Path(folder), CASES[name]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config(name, **changes)))
    save_file(tensors or weights(case), folder / "model.safetensors", {"format": "pt"})
    (folder / "tokenizer.json").write_text(tokenizer(case.words))
    options = case.options | {"chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def logits(case, tokens, tensors=None):
    """From `[length]` to `[length, vocab]`, in float64."""
    w = {name: value.astype(np.float64) for name, value in (tensors or weights(case)).items()}
    places, half = np.arange(len(tokens)), case.d_head // 2
    frequencies = case.theta ** (-np.arange(half) / half) / case.stretch
    turns, ages = np.exp(1j * np.outer(places, frequencies)), places[:, None] - places

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + case.epsilon) * w[f"{name}.weight"]

    def dense(x, name):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    def turned(x):
        return (x[:, :half] + 1j * x[:, half:]) * turns

    x = w["model.embed_tokens.weight"][tokens]
    for at in (f"model.layers.{n}" for n in range(LAYERS)):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            dense(h, f"{at}.self_attn.{name}").reshape(len(h), -1, case.d_head) for name in "qkv"
        )
        mixed = []
        for head in range(HEADS):
            shared = head * case.kv_heads // HEADS
            scores = (turned(q[:, head]) @ turned(k[:, shared]).conj().T).real
            scores = np.exp(scores / np.sqrt(case.d_head)) * (ages >= 0) * (ages < case.window)
            mixed.append(scores / scores.sum(1, keepdims=True) @ v[:, shared])
        x = x + dense(np.hstack(mixed), f"{at}.self_attn.o")
        h = norm(x, f"{at}.post_attention_layernorm")
        gate = dense(h, f"{at}.mlp.gate")
        x = x + dense(gate / (1 + np.exp(-gate)) * dense(h, f"{at}.mlp.up"), f"{at}.mlp.down")
    return norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T
