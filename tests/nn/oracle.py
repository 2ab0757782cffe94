"""Llama in NumPy, for one document at a time."""

import numpy as np


def frequencies(size, params):
    plain = np.array([params["rope_theta"] ** (-2 * i / size) for i in range(size // 2)])
    if params["rope_scaling"] != "llama3":
        return plain / params["rope_factor"]
    low, high, context = (params[f"rope_{x}"] for x in ("low_factor", "high_factor", "context"))
    share = np.clip((context / (2 * np.pi / plain) - low) / (high - low), 0, 1)
    return share * plain + (1 - share) * plain / params["rope_factor"]


def llama(w, tokens, params):
    count, heads = len(tokens), params["heads"]
    size = params["d_head"] or params["width"] // heads
    turns = np.exp(1j * np.outer(np.arange(count), frequencies(size, params)))[:, None]
    ago = np.subtract.outer(np.arange(count), np.arange(count))
    visible = (ago >= 0) & (ago < (params["window"] or count))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + params["norm_epsilon"]) * w[name]

    def linear(x, name):
        y = x @ w[f"{name}/kernel"].reshape(x.shape[-1], -1)
        return y + np.ravel(w.get(f"{name}/bias", 0))

    def rotate(x):
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([z.real, z.imag], -1)

    x = w["embedding"][tokens]
    for at in (f"layer_{n}" for n in range(params["layers"])):
        h = norm(x, f"{at}/attention_norm/scale")
        q, k, v = (
            linear(h, f"{at}/{n}").reshape(count, -1, size) for n in ("query", "key", "value")
        )
        k, v = (np.repeat(t, heads // t.shape[1], 1) for t in (k, v))
        scores = np.exp(np.einsum("lhd,mhd->hlm", rotate(q), rotate(k)) / np.sqrt(size)) * visible
        mixed = np.einsum("hlm,mhd->lhd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(count, -1), f"{at}/attention_output")
        h = norm(x, f"{at}/mlp_norm/scale")
        gate = linear(h, f"{at}/gate")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{at}/expand"), f"{at}/contract")
    return norm(x, "final_norm/scale") @ w.get("output", w["embedding"]).T
