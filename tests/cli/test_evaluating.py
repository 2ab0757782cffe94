"""`train --eval_every`, the gradient norm, and schedules that fit the run."""

import json

import pytest

from meshipu.cli.work.metrics_log import MetricsLog
from meshipu.estimator.evaluator import Evaluator
from tests.cli.runs import SMALL_GPT, losses, rows

pytestmark = pytest.mark.timeout(300)
TOY = ["--model=toy", "--seed=1", "--log_every=3"]
OWN = """
import numpy as np
import meshipu
from meshipu import mtf

def load(path, params):
    return meshipu.data.Examples(np.ones((40, 1), np.float32), np.zeros(40, np.float32))

def at_one(predict, params):
    return {"value": predict(np.ones((1, 1), np.float32))["y"][0], "word": "no number"}

@meshipu.recipe(data=load, batch_size=2, evaluate=at_one, params={"decay_steps": 2})
def model(mesh, features, labels):
    x = mtf.import_tf_tensor(mesh, features[:, 0], [("batch", features.shape[0])])
    y = x * mtf.get_variable(mesh, "w", [], initializer=lambda *_, **__: 8.0)
    optimizer = mtf.optimize.SgdOptimizer(0.25)
    return meshipu.ModelOutput(mtf.square(y), {"y": y}, optimizer=optimizer)
"""


def test_a_recipes_own_evaluation_and_a_schedule_that_fits(cli, refusal, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    train = "train", "--model=own.py:model", "--model_dir=run"
    assert "drop --eval_batches" in refusal(*train, "--eval_batches=2")
    first = cli(*train, "--train_steps=3", "--eval_every=2", "--log_every=1")
    # Each step halves the weight.
    assert rows("run") == [
        {"step": 1, "loss": 64, "gradient_norm": 16},
        {"step": 2, "loss": 16, "gradient_norm": 8, "eval_value": 2},
        {"step": 3, "loss": 4, "gradient_norm": 4, "eval_value": 1},
    ]
    assert first.json == {"step": 3, "value": 1, "word": "no number"}
    assert "Evaluated at step 2: value 2." in first.err
    assert "step 3/3: loss 4, gradient norm 4, " in first.err
    assert "decay_steps is 3, not 2" in first.err

    second = cli("train", "--model_dir=run", "--train_steps=5")
    assert "from step 3 on it trains at the lowest learning rate" in second.err
    assert [row["eval_value"] for row in rows("run")[3:]] == [0.5, 0.25]


@pytest.mark.full
def test_a_schedule_is_stretched_unless_its_end_is_given(cli):
    def end(folder, *flags):
        cli("train", *TOY, f"--model_dir={folder}", *flags)
        record = cli("checkpoint", "inspect", folder, "--json").json["record"]
        return record["settings"]["params"]["decay_steps"]

    assert end("given", "--train_steps=4", "--params=decay_steps=2") == 2
    assert end("warm", "--train_steps=6", "--warm_start_from=given") == 6
    assert end("short", "--train_steps=3") == 500


@pytest.mark.full
@pytest.mark.parametrize(
    "job",
    [
        TOY,
        [*SMALL_GPT, "--mesh_shape=all:2", "--layout=heads:all", "--backend=xla"],
        ["--model=sales", "--seed=1", "--mesh_shape=replica:2,ipu:2", "--micro_batches=2"],
        ["--model=rigl", "--seed=1", "--params=update_every=3"],
    ],
    ids=["toy", "xla", "ipu pipeline", "ipu loop"],
)
def test_a_run_that_dies_while_evaluating_resumes_to_the_same_rows(cli, job, monkeypatch):
    train = "train", *job, "--log_every=3", "--save_every=4", "--train_steps=9"
    plain = cli(*train, "--model_dir=plain")
    whole = cli(*train, "--model_dir=whole", "--eval_every=2")
    assert whole.json == plain.json
    assert [row["step"] for row in rows("whole") if "eval_loss" in row] == [2, 4, 6, 8, 9]
    assert set(losses("plain")) < set(losses("whole"))
    assert len({row.get("eval_loss") for row in rows("whole")}) == 6
    assert ("tokens/s" in whole.err) == ("--model=gpt" in job)

    evaluate = Evaluator.__call__

    def die_at_8(evaluator, path):
        return 1 / 0 if path.endswith("-8") else evaluate(evaluator, path)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluator, "__call__", die_at_8)
        cli(*train, "--model_dir=killed", "--eval_every=2")
    assert "from step 4" in cli(*train, "--model_dir=killed").err
    assert rows("killed") == rows("whole")


@pytest.mark.full
@pytest.mark.parametrize("model", ["toy", "rigl"])
def test_eval_batches_bounds_every_evaluation(cli, model):
    flags = "--batch_size=8", "--train_steps=2", "--eval_every=1", "--eval_batches=3"
    results = cli("train", f"--model={model}", "--model_dir=run", *flags).json
    assert results["examples"] == 24
    assert results["loss"] == pytest.approx(rows("run")[-1]["eval_loss"], 1e-6)


def test_rows_with_metrics_are_rewound_and_other_lines_stay(tmp_path):
    theirs = '{"step": 9, "loss": 1.0, "rate": 2}\n'
    (tmp_path / "metrics.jsonl").write_text('{"step": 5, "loss": 1.5}\n' + theirs)
    log = MetricsLog(tmp_path)
    log.append(4, 1.0, {"gradient_norm": float("inf")})
    log.append(6, 1.0, {"gradient_norm": 2.0, "eval_loss": 3.0})
    log.rewind(4)
    assert rows(tmp_path) == [json.loads(theirs), {"step": 4, "loss": 1, "gradient_norm": None}]
