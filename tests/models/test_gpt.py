import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf, nn
from meshipu.models import gpt
from meshipu.nn.text import generate, load
from tests.models.forward import run_with_random_weights

PARAMS = gpt.PARAMS | {"width": 12, "heads": 3, "d_ff": 7, "vocab": 11, "length": 5}


def gpt2(w, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        prefix = f"{name}/layer_norm/layer_norm"
        return x * w[f"{prefix}_scale"] + w[f"{prefix}_bias"]

    def linear(pattern, x, name):
        return np.einsum(pattern, x, w[f"{name}/kernel"]) + w[f"{name}/bias"]

    x = w["embedding"][tokens] + w["positions"][: tokens.shape[1]]
    for at in ("layer_0", "layer_1"):
        h = norm(x, f"{at}/attention_norm")
        q, k, v = (linear("ble,ehd->blhd", h, f"{at}/{n}") for n in ("query", "key", "value"))
        scores = np.tril(np.exp(np.einsum("blhd,bmhd->bhlm", q, k) / np.sqrt(q.shape[-1])))
        mixed = np.einsum("bhlm,bmhd->blhd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear("blhd,hde->ble", mixed, f"{at}/attention_output")
        h = linear("ble,ef->blf", norm(x, f"{at}/mlp_norm"), f"{at}/expand")
        h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x = x + linear("blf,fe->ble", h, f"{at}/contract")
    return norm(x, "final_norm") @ w["embedding"].T


def test_the_decoder_is_gpt2():
    tokens = np.random.default_rng(0).integers(0, 11, (2, 5))

    def build(mesh):
        ids = mtf.import_tf_tensor(mesh, tf.constant(tokens, tf.int32), "batch:2,length:5")
        return gpt.decoder(nn.Tokens(ids), PARAMS)

    logits, weights = run_with_random_weights(build, "heads:all,d_ff:all,vocab:all")
    np.testing.assert_allclose(logits, gpt2(weights, tokens), atol=1e-4)


def sample(predict, penalty=1.0, **options):
    options = {"prompt": "", "tokens": 8, "temperature": 0.0, "top_k": None, "seed": 0} | options
    params = gpt.PARAMS | {"length": 20, "repetition_penalty": penalty}
    return "".join(generate(predict, params, **options))


def test_sampling_reads_each_token_once_until_the_window_is_full():
    read = []

    def successor(features):
        (tokens,), (positions,), (slots,) = map(features.get, ("tokens", "positions", "slots"))
        new = tokens[slots[slots >= 0]]
        read.append((positions[0], len(tokens), bytes(new.tolist()).decode()))
        return {"logits": np.eye(256)[[tokens[-1] + 1]]}

    assert sample(successor, prompt="ABCDEFGHIJKLMNOPQR", tokens=5) == "STUVW"
    again = [(place, 1, letter) for place, letter in enumerate("LMNOPQRSTUV")]
    assert read == [(0, 32, "ABCDEFGHIJKLMNOPQR"), (18, 1, "S"), (19, 1, "T"), *again]
    assert sample(successor, prompt="a good deal longer than a window: A") == "BCDEFGHI"


@pytest.mark.parametrize(
    ("temperature", "top_k", "shares"),
    [(1.0, None, [3, 2, 1]), (0.5, None, [9, 4, 1]), (1.0, 2, [3, 2, 0]), (1.0, 999, [3, 2, 1])],
)
def test_samples_follow_the_softmax(temperature, top_k, shares):
    logits = np.full((1, 256), -np.inf)
    logits[0, list(b"abc")] = np.log([3, 2, 1])
    text = sample(lambda _: {"logits": logits}, tokens=4000, temperature=temperature, top_k=top_k)
    counts = np.array([text.count(letter) for letter in "abc"])
    np.testing.assert_allclose(counts / 4000, np.divide(shares, sum(shares)), atol=0.02)


def test_a_penalty_lowers_the_tokens_that_have_been_seen():
    logits = np.full((1, 256), -9.0)
    logits[0, list(b"abc")] = 3, 2, 1.2
    assert sample(lambda _: {"logits": logits}, 3.0, prompt="a", tokens=3) == "bca"
    assert sample(lambda _: {"logits": logits - 4}, 2.5, prompt="a", tokens=3) == "baa"


def test_the_held_out_text_is_not_in_the_training_text():
    train, held_out = load(None, gpt.PARAMS).split()
    seen = train.tokens.tobytes()
    assert np.mean([window.tobytes() in seen for window in held_out.features]) < 0.03


def test_text_beyond_the_vocabulary_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("é" * 100, encoding="utf-8")
    with pytest.raises(UserError, match=r"byte 195 in .*a\.txt"):
        load(tmp_path / "a.txt", gpt.PARAMS | {"vocab": 128})
