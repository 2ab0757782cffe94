import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

import meshipu
from meshipu.data import Text
from tests.test_manual import blocks

PAGE = "docs/transformers.md"


def test_the_decoder_learns_a_text_and_generates_it_on_another_mesh(tmp_path):
    source, scope = blocks(PAGE, "python")[0], {}
    assert len(source.splitlines()) < 40
    exec(compile(source, PAGE, "exec"), scope)
    model, params = scope["model"], {"layers": 1, "width": 16, "length": 12, "warmup_steps": 5}
    params["learning_rate"] = 0.02
    # What follows a letter depends on the one before it, so attention has to work.
    text = Text("aabb" * 50, params["length"])
    estimator = meshipu.Estimator(model, model_dir=tmp_path, params=params, seed=0)
    estimator.train(lambda: text.training_dataset(0, 8), max_steps=150)
    split = meshipu.Estimator(model, "all:2", "heads:all", tmp_path, params=params, batch_size=1)
    with split.predictor() as predict:
        pieces = model.generate(predict, params, prompt="abb", tokens=8, temperature=0)
        assert "".join(pieces) == "aabbaabb"


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_commands_run_and_change_no_loss(tmp_path):
    def run(*words):
        subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, check=True)

    def losses(name):
        rows = map(
            json.loads, (tmp_path / "runs" / name / "metrics.jsonl").read_text().splitlines()
        )
        return [row["loss"] for row in rows if row["step"] in (102, 104, 106, 108)]

    (tmp_path / "mine.py").write_text(blocks(PAGE, "python")[0])
    first, *rest = "".join(blocks(PAGE, "sh")).replace("\\\n", " ").splitlines()
    run(*shlex.split(first))
    subprocess.run(["cp", "-r", "runs/mine", "runs/plain"], cwd=tmp_path, check=True)
    run("meshipu", "train", "--model_dir=runs/plain", "--train_steps=108", "--log_every=2")
    for line in rest:
        run(*shlex.split(line, comments=True))
    assert len(losses("mine")) == 4
    np.testing.assert_allclose(losses("mine"), losses("plain"), atol=1e-4)
