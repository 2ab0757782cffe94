"""The manual's examples, and the library's own programs under `meshipu run`, on generated data."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.test_manual import blocks

PAGE = "docs/model-library.md"
WORDS = ["cat", "dog", "bird", "fish", "ant"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, **flags):
    arguments = [*shlex.split(command), *(f"--{name}={x}" for name, x in flags.items())]
    result = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stderr


def write(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def test_the_transformer_with_experts_learns_to_count():
    example, _ = blocks(PAGE, "python")
    assert "assert " in example
    exec(compile(example, PAGE, "exec"), {})


@pytest.mark.full
def test_the_transformers_main_learns_to_spell_backwards():
    (command,), (_, letters), (train, decode) = (blocks(PAGE, x) for x in ("sh", "python", "gin"))
    for name, text in (("letters.py", letters), ("train.gin", train), ("decode.gin", decode)):
        write(name, [text])
    write("pairs.tsv", [f"{word}\t{word[::-1]}" for word in WORDS * 8])
    write("inputs.txt", WORDS)
    run(command)
    run(command, gin_file="decode.gin", gin_param="run.mesh_shape='model:2'")
    assert Path("runs/outputs-200").read_text().split() == [word[::-1] for word in WORDS]


def write_bert_files():
    write("vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 9, "intermediate_size": 6, "max_position_embeddings": 12}
    write("bert.json", [json.dumps(sizes)])
    for name in ("train", "dev", "test"):
        write(f"{name}.tsv", [f"x\t{i % 2}\t\t{word}" for i, word in enumerate(WORDS)])
    question = {"id": "q", "question": "bird", "answers": [{"text": "dog", "answer_start": 4}]}
    paragraph = {"context": " ".join(WORDS), "qas": [question]}
    write("squad.json", [json.dumps({"data": [{"paragraphs": [paragraph]}]})])
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter("masked.tfrecord") as writer:
        for _ in range(8):
            example = tf.train.Example()
            for name, values in {
                "input_ids": rng.integers(4, 9, 12),
                "input_mask": [1] * 12,
                "segment_ids": [0] * 12,
                "masked_lm_positions": rng.integers(0, 12, 2),
                "masked_lm_ids": rng.integers(4, 9, 2),
                "next_sentence_labels": rng.integers(0, 2, 1),
            }.items():
                example.features.feature[name].int64_list.value.extend(values)
            example.features.feature["masked_lm_weights"].float_list.value.extend([1, 1])
            writer.write(example.SerializeToString())


def bert(program, folder=None, **flags):
    shared = {"bert_config_file": "bert.json", "max_seq_length": 12, "train_batch_size": 4}
    command = f"meshipu run --tf1 -m mesh_tensorflow.bert.run_{program}"
    return run(command, output_dir=folder or program, **shared | flags)


@pytest.mark.full
def test_bert_pretrains_on_2x2_and_goes_on_to_classify_and_to_answer():
    write_bert_files()
    pretraining = {
        "mesh_shape": "batch:2,model:2",
        "input_train_files": "masked.tfrecord",
        "input_eval_files": "masked.tfrecord",
        "max_predictions_per_seq": 2,
        "num_train_steps": 2,
        "max_eval_steps": 1,
    }
    bert("pretraining", **pretraining)
    bert("pretraining", "further", init_checkpoint="pretraining/model.ckpt-2", **pretraining)
    assert "masked_lm_accuracy" in Path("pretraining/eval_results_2.txt").read_text()

    tuning = {"vocab_file": "vocab.txt", "init_checkpoint": "pretraining/model.ckpt-2"}
    tuning |= {"mesh_shape": "model:2", "use_tpu": True, "do_predict": True}
    bert("classifier", task_name="cola", data_dir=".", do_train=True, do_eval=True, **tuning)
    name = "bert/embeddings/word_embeddings"
    for start in ("classifier/model.ckpt-0", "further/model.ckpt-0"):
        np.testing.assert_array_equal(
            tf.train.load_variable(start, name), tf.train.load_variable("pretraining", name)
        )
    np.testing.assert_allclose(np.loadtxt("classifier/test_results.tsv").sum(1), [1] * 4, rtol=1e-5)

    bert("squad", predict_file="squad.json", max_query_length=2, **tuning)
    answer = json.loads(Path("squad/predictions.json").read_text())["q"]
    assert answer and answer in " ".join(WORDS)
