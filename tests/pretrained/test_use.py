"""An imported model computes what GPT-2 does, under every layout, and can be trained further."""

import gzip
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint, mtf
from meshipu.models import gpt
from meshipu.nn.sampling import chunk
from meshipu.nn.text import generate
from tests.buckets import new_bucket
from tests.cli.runs import SMALL_GPT, losses, weights
from tests.pretrained import llamas, tiny, tuning
from tests.test_manual import blocks

RULES = "vocab:all,heads:all,d_ff:all"  # Two divides none of them.
SPLIT = ["--mesh_shape=all:2", f"--layout={RULES}"]
PROMPT = "Licensed under the Apache"


def predictor(folder):
    params = checkpoint.read_record(folder).settings["params"]
    return meshipu.Estimator(
        gpt.model, "all:2", RULES, folder, params=params, batch_size=1
    ).predictor()


def test_the_logits_are_those_of_gpt2(imported):
    tokens = np.random.default_rng(0).integers(0, tiny.VOCAB, (2, 7))
    with predictor(imported) as predict:
        actual = predict(tokens)["logits"]
    np.testing.assert_allclose(actual, [tiny.logits(row) for row in tokens], atol=1e-4)


def test_an_import_can_be_exported(cli, imported):
    path = cli("export", f"--model_dir={imported}", "--export_dir=served").out.strip()
    tokens = np.random.default_rng(0).integers(0, tiny.VOCAB, tiny.POSITIONS, np.int32)
    with tf.Graph().as_default(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
        feeds = {signature.inputs["features"].name: [tokens]}
        (actual,) = session.run(signature.outputs["logits"].name, feeds)
    np.testing.assert_allclose(actual, tiny.logits(tokens), atol=1e-4)


@pytest.mark.conformance
def test_the_cache_stands_for_the_tokens_before_a_chunk(imported):
    tokens = np.random.default_rng(0).integers(0, tiny.VOCAB, tiny.POSITIONS, np.int32)
    expected = tiny.logits(tokens)
    with predictor(imported) as predict:
        for start, stop in [(0, 8), (8, 11), (11, 12), (12, 20), (20, 22), (0, 1), (1, 5)]:
            size = 1 if stop - start == 1 else 8  # Two copies of the model share the cache.
            (actual,) = predict(chunk(tokens[:stop], start, size, tiny.POSITIONS))["logits"]
            np.testing.assert_allclose(actual, expected[stop - 1], atol=1e-4)


def test_a_device_caches_only_its_own_heads():
    with tf.Graph().as_default():
        mesh, config = mtf.Mesh(mtf.Graph(), "mesh"), meshipu.session_config("all:2")
        features = tf.nest.map_structure(tf.constant, chunk([0], 0, 1, 9))
        gpt.model(mesh, features, None, "infer", {})
        meshipu.Lowering(
            mesh.graph, {mesh: meshipu.MeshImpl("all:2", RULES, session_config=config)}, seed=0
        )
        caches = [variable.storage for variable in tf.local_variables()]
    assert [cache.shape for cache in caches] == [[1, 9, 2, 32]] * 4
    assert all(len({handle.device for handle in cache.handles}) == 2 for cache in caches)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        SPLIT,
        ["--mesh_shape=a:2,b:2", "--layout=batch:a,embed:b", "--batch_size=2"],
        ["--mesh_shape=all:3", "--layout=length:all"],
        ["--mesh_shape=stage:2"],
    ],
    ids=" ".join,
)
def test_greedy_text_is_that_of_gpt2_even_beyond_the_window(cli, imported, flags):
    expected = tiny.greedy(PROMPT, 30)
    assert len(expected) >= len(PROMPT) + 20 and len(set(expected[len(PROMPT) :])) > 4
    command = ["predict", f"--model_dir={imported}", f"--prompt={PROMPT}", "--tokens=30"]
    assert cli(*command, "--temperature=0", *flags).out == expected + "\n"


def test_an_import_in_a_bucket_keeps_its_tokenizer_there(cli, tmp_path):
    folder = f"--model_dir={new_bucket()}/model"
    cli("import", tiny.write(tmp_path / "source"), folder)
    text = cli("predict", folder, f"--prompt={PROMPT}", "--tokens=5", "--temperature=0").out
    assert text == tiny.greedy(PROMPT, 5) + "\n"


def test_a_seed_fixes_a_top_k_sample_under_any_layout(cli, imported):
    command = ["predict", f"--model_dir={imported}", "--tokens=20", "--temperature=2", "--top_k=9"]
    text = cli(*command, "--seed=1").out
    assert cli(*command, "--seed=1", *SPLIT).out == text
    assert cli(*command, "--seed=2").out != text


def test_the_end_of_text_starts_and_ends_a_sample(imported):
    (path,) = imported.glob("tokenizer-*.json")
    end, word = (tiny.tokenizer().token_to_id(token) for token in (tiny.END, "Ġthe"))

    def predict(features):
        last = features["tokens"][0, -1]
        return {"logits": np.eye(tiny.VOCAB)[[{end: word, word: end}[last]]]}

    params = gpt.PARAMS | {"vocab": tiny.VOCAB, "tokenizer": str(path)}
    options = {"prompt": "", "tokens": 9, "temperature": 0, "top_k": None, "seed": 0}
    assert list(generate(predict, params, **options)) == [" the"]


def test_a_fine_tuned_directory_works_by_itself(cli, refusal, imported):
    shutil.copytree(imported, "base")
    data = f"--data={tiny.TEXT}"
    before = cli("eval", "--model_dir=base", data, "--split=held_out").json
    flags = ["--model=gpt", "--warm_start_from=base", data, "--seed=0", "--learning_rate=0.01"]
    flags += [*SPLIT, "--log_every=1"]
    cli("train", *flags, "--model_dir=whole", "--train_steps=30")
    half = cli("train", *flags, "--model_dir=half", "--train_steps=15").json
    assert half["examples"] == before["examples"]
    assert half["bits_per_token"] < before["bits_per_token"] - 0.5

    shutil.rmtree("base")
    Path("half").rename("moved")
    assert cli("eval", "--model_dir=moved").json == pytest.approx(half)
    assert cli("predict", "--model_dir=moved", f"--prompt={PROMPT}").out.startswith(PROMPT)
    cli("train", "--model_dir=moved", "--train_steps=30", "--log_every=1")
    assert losses("moved") == losses("whole")
    np.testing.assert_equal(weights("moved"), weights("whole"))

    as_bytes = "--params=tokenizer=,tokenizer_config="
    assert "parameter tokenizer was" in refusal("train", "--model_dir=moved", as_bytes)
    assert "1 to context (22)" in refusal("eval", "--model_dir=moved", "--params=length=23")
    next(Path("moved").glob("tokenizer-*.json")).unlink()
    assert "moved/tokenizer-" in refusal("predict", "--model_dir=moved")


def test_fine_tuning_starts_from_the_import_and_may_use_shorter_windows(cli, imported):
    flags = ["--model=gpt", f"--warm_start_from={imported}", f"--data={tiny.TEXT}", *SPLIT]
    cli("train", *flags, "--params=length=5", "--learning_rate=1e-9", "--train_steps=1")
    tuned = weights("runs/gpt")
    for name, value in weights(imported).items():
        np.testing.assert_allclose(tuned[name], value + (name == "global_step"), atol=1e-6)


def test_a_new_model_keeps_the_tokenizer_that_it_is_given(cli, refusal):
    Path("words.json.gz").write_bytes(gzip.compress(tiny.tokenizer().to_str().encode()))
    flags = ["train", *SMALL_GPT, "--train_steps=1", "--params=tokenizer=words.json.gz"]
    assert "A vocab of 301 holds any text" in refusal(*flags)
    assert not Path("runs").exists()
    result = cli(*flags, "--params=vocab=304").json
    (kept,) = Path("runs/gpt").glob("tokenizer-*.gz")
    assert kept.read_bytes() == Path("words.json.gz").read_bytes()
    Path("words.json.gz").unlink()
    assert cli("eval", "--model_dir=runs/gpt").json == pytest.approx(result)


@pytest.mark.full
def test_the_commands_of_the_manual_run(cli):
    (example,) = blocks("docs/pretrained.md", "sh")
    Path("HuggingFaceTB").mkdir()  # A folder comes before a name on the Hub.
    llamas.write("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2")
    tuning.write_chats("chats")
    for line in example.replace("\\\n", "").splitlines():
        _, *words = shlex.split(line)
        out = cli(*words, *["--train_steps=2"] * (words[0] == "train")).out
    assert Path(out.strip(), "model.safetensors").is_file()
