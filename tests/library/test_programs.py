"""The manual's examples, and the library's own programs under `meshipu run`, on generated data."""

import inspect
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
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


def test_text_is_scored_off_a_tpu_with_a_vocabulary_that_decodes_in_the_graph():
    import gin

    utils = mtf.transformer.utils

    class Digits(mtf.transformer.vocabulary.Vocabulary):
        vocab_size = 10

        def encode(self, text):
            return list(map(int, text))

        def decode(self, ids):
            return "".join(str(x) for x in ids if x > 1)

        def decode_tf(self, ids):
            return tf.strings.reduce_join(tf.strings.as_string(ids), -1)

    def estimator():
        given = {"model_type": "bitransformer", "vocabulary": Digits(), "model_dir": "run"}
        given |= {"mesh_shape": mtf.Shape([]), "layout_rules": "", "batch_size": 3}
        given |= {"sequence_length": lengths, "learning_rate_schedule": 0.0}
        given |= {"optimizer": mtf.optimize.SgdOptimizer, "score_in_predict_mode": True}
        given |= dict.fromkeys(("iterations_per_loop", "save_checkpoints_steps"), 1)
        required = inspect.signature(utils.get_estimator).parameters.values()
        return utils.get_estimator(**{x.name: None for x in required} | given)

    def data(params):
        rows = np.int32([[2, 3, 1, 0], [4, 5, 6, 1], [7, 1, 0, 0]])
        return tf.data.Dataset.from_tensors({"inputs": rows[::-1], "targets": rows})

    lengths = {"inputs": 4, "targets": 4}
    with meshipu.activate(tf1=True):
        try:
            gin.parse_config_file(str(Path(utils.__file__).with_name("gin") / "defaults.gin"))
            gin.parse_config([f"{x} = 2" for x in ("d_model", "d_ff", "d_kv", "num_heads")])
            gin.parse_config(["num_layers = 1", "get_variable_dtype.activation_dtype = 'float32'"])
            per_token = estimator().train(data, steps=1).evaluate(data)["neg_log_perplexity"]
            scores, targets = utils.score_with_estimator(estimator(), data, 1, "run", Digits())
        finally:
            gin.clear_config()
    assert targets == ["23", "456", "7"]
    assert sum(scores) == pytest.approx(9 * per_token, rel=1e-4)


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
