"""A small random GPT-2 in Hugging Face's layout, and what it computes, in NumPy."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

TEXT = Path(__file__).parents[2] / "LICENSE"
LAYERS, WIDTH, HEADS, INNER, POSITIONS, VOCAB = 2, 12, 3, 21, 22, 301
END = "<|endoftext|>"


def tokenizer():
    result = ByteLevelBPETokenizer()
    result.train([str(TEXT)], VOCAB, show_progress=False, special_tokens=[END])
    return result


def weights():
    shapes = {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, INNER),
        "mlp.c_proj": (INNER, WIDTH),
    }
    layers = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        # Small biases leave the choice of a token to those before it.
        name: rng.normal(0, 0.05 if "bias" in name else 0.7, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write(folder, tensors=None, **config):
    folder = Path(folder)
    folder.mkdir()
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_inner": INNER}
    sizes |= {"model_type": "gpt2", "n_positions": POSITIONS, "vocab_size": VOCAB}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    tensors = tensors or {f"transformer.{name}": value for name, value in weights().items()}
    save_file(tensors, folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def logits(tokens):
    """From `[length]` to `[length, vocab]`, in float64."""
    w = {name: value.astype(np.float64) for name, value in weights().items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for at in (f"h.{n}" for n in range(LAYERS)):
        thirds = np.split(dense(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn"), 3, axis=1)
        mixed = []
        for q, k, v in zip(*(np.split(third, HEADS, axis=1) for third in thirds)):
            scores = np.tril(np.exp(q @ k.T / np.sqrt(WIDTH / HEADS)))
            mixed.append(scores / scores.sum(1, keepdims=True) @ v)
        x = x + dense(np.hstack(mixed), f"{at}.attn.c_proj")
        h = dense(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
        h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x = x + dense(h, f"{at}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def greedy(prompt, count):
    """The text that taking the likeliest token gives, with no cache."""
    vocabulary = tokenizer()
    tokens = vocabulary.encode(prompt).ids
    window = list(tokens)
    for _ in range(count):
        if len(window) > POSITIONS:
            window = window[-POSITIONS // 2 :]
        window.append(int(logits(window)[-1].argmax()))
        tokens.append(window[-1])
    return vocabulary.decode(tokens, skip_special_tokens=False).partition(END)[0]
