import json

import numpy as np
import pytest

from meshipu.cli.main import main
from meshipu.models import policy, sales


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in the folder `run`. Returns its JSON lines, or else its error."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        actual = main([*words, "--model_dir=run"])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else [json.loads(line) for line in out.splitlines()]

    return run


def error_of_the_median():
    train, held_out = sales.load(None, sales.PARAMS).split()
    return np.abs(np.log1p(held_out.labels) - np.log1p(np.median(train.labels))).mean()


def test_sales_learns_from_a_csv_file_and_predicts_for_another(cli, tmp_path):
    rng = np.random.default_rng(0)
    levels = {"Oslo": 200, "Lima": 1000, "Pune": 5000}
    rows = ["City;Price (€);Units sold"]
    for city, price in zip(rng.choice(list(levels), 600), rng.uniform(1, 3, 600)):
        shown = f"{price:.2f}".replace(".", ",") if rng.random() > 0.05 else ""
        rows.append(f"{city};{shown};{levels[city] / price:.0f}")
    (tmp_path / "past.csv").write_text("\n".join(rows))
    (tmp_path / "next.csv").write_text("price (€);city\n2;Pune\n1,25;Oslo\n2,5;Lima\n")
    assert "'sales'" in cli(
        "train", "--model=sales", "--data=past.csv", "--params=decimal=comma", status=2
    )
    flags = ["--model=sales", "--data=past.csv", "--seed=0", "--train_steps=200"]
    params = (
        "target=Units sold,decimal=comma,decay_steps=200,buckets=64,hidden=16,precision=float16"
    )
    cli("train", *flags, f"--params={params}")
    predicted = [row["sales"] for row in cli("predict", "--data=next.csv")]
    np.testing.assert_allclose(predicted, [2500, 160, 400], rtol=0.2)


def test_the_environment_follows_its_rules(cli):
    cli("train", "--model=policy", "--seed=0", "--train_steps=30")
    rows = cli("predict")
    episodes = policy.load(None, policy.PARAMS)[1].features
    paddle = np.full(len(rows), 3)
    for gusts, moves in zip(episodes["gusts"].T, np.transpose([row["moves"] for row in rows])):
        paddle = np.clip(np.clip(paddle + gusts, 0, 6) + moves, 0, 6)
    caught = paddle == episodes["ball"]
    assert [row["reward"] for row in rows] == caught.tolist()
    assert caught.mean() > 0.2  # A player who ignores the ball catches one in 7.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=sales", "--params=buckets=-1,decimal=dot"], "buckets is -1"),
        (["--model=sales", "--batch_size=1"], "2 or more examples"),
        (["--model=policy", "--params=units=0"], "units is 0"),
        (["--model=policy", "--data=."], "makes its own episodes"),
    ],
)
def test_mistakes(cli, flags, message):
    assert message in cli("train", *flags, status=2)


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--mesh_shape=ipu:2", "--micro_batches=2"]])
def test_sales_beats_the_median(cli, flags):
    (result,) = cli("train", "--flagfile=sales", "--seed=1", *flags)
    assert result["loss"] < error_of_the_median() / 5


@pytest.mark.full
def test_policy_beats_chance(cli):
    (result,) = cli("train", "--flagfile=policy", "--seed=1")
    assert result["reward"] > 0.8
