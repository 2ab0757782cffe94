"""Cells that training never saw the like of. The truth is level * 100 / price."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from meshipu.cli.main import main
from meshipu.models import _sales_data, sales

STORED = Path(__file__).with_name("sales_version_1")
LEVELS = {"1": 700, "2049": 1400, "7": 1000}  # The first two have one remainder by 2048.
USUAL = {"shop": "7", "price": "100", "year": "2024", "note": "", "staff": "500"}
STRANGE = [
    ({"price": ""}, 1000),
    ({"year": "2025"}, 1000),
    ({"year": ""}, 1000),
    ({"note": "1e6"}, 1000),
    ({"staff": "1e9"}, 1000),
    ({"price": "1e6"}, 1000 * 100 / 110),
    ({"shop": "Quito"}, 1000),
    ({"shop": ""}, 1000),
]
KNOWN = [({}, 1000), ({"shop": "1"}, 700), ({"shop": "2049"}, 1400), ({"staff": ""}, 1000)]


def write(path, rows):
    lines = [rows[0].keys(), *(map(str, row.values()) for row in rows)]
    Path(path).write_text("\n".join(map(",".join, lines)))


def past():
    rng = np.random.RandomState(0)
    for shop, price in zip(rng.choice(list(LEVELS), 600), rng.uniform(90, 110, 600).round(1)):
        staff = "" if rng.uniform() < 0.02 else rng.randint(495, 506)
        yield USUAL | {"shop": shop, "price": price, "staff": staff} | truth(shop, price)


def truth(shop, price):
    return {"sales": round(LEVELS[shop] * 100 / price)}


def predictions(cli, folder, cases):
    write("next.csv", [USUAL | cells | {"sales": expected} for cells, expected in cases])
    lines = cli("predict", f"--model_dir={folder}", "--data=next.csv").out.splitlines()
    return [json.loads(line)["sales"] for line in lines]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sales")
    write(folder / "past.csv", list(past()))
    flags = ["--model=sales", "--mesh_shape=replica:2", "--seed=0", "--train_steps=400"]
    flags += ["--params=categorical=shop,decay_steps=400", f"--data={folder}/past.csv"]
    assert main(["train", *flags, f"--model_dir={folder}"]) == 0
    return folder


def test_predict_eval_and_an_export_all_stay_near_the_truth(cli, trained):
    cases = KNOWN + STRANGE
    expected = np.array([value for _, value in cases])
    predicted = predictions(cli, trained, cases)
    np.testing.assert_allclose(predicted, expected, rtol=0.1)
    evaluated = cli("eval", f"--model_dir={trained}", "--data=next.csv").json
    assert evaluated["mae"] == pytest.approx(np.abs(predicted - expected).mean(), rel=1e-3)
    export = tf.saved_model.load(cli("export", f"--model_dir={trained}").out.strip())
    rows = _sales_data.read(Path("next.csv"), sales.PARAMS | {"categorical": "shop"}).features
    served = export.signatures["serving_default"](**{k: tf.constant(x) for k, x in rows.items()})
    np.testing.assert_allclose(served["sales"], predicted, rtol=1e-4)


def test_the_record_is_of_every_replica(trained):
    train, _ = sales.load(trained / "past.csv", sales.PARAMS | {"categorical": "shop"}).split()
    staff = np.concatenate([train.batch(0, step, 128)[0]["staff"] for step in range(400)])
    expected = {"blanks": np.isnan(staff).sum(), "mean": np.nanmean(staff, dtype=float)}
    for name, value in (expected | {"low": 495, "high": 505}).items():
        stored = tf.train.load_variable(str(trained), f"seen/numbers/{name}")
        assert stored[2] == pytest.approx(value, rel=1e-5)


def test_a_run_stored_without_a_record_resumes_alike_and_survives_strange_numbers(cli):
    shutil.copytree(STORED, "run")
    then = json.loads((STORED / "results.json").read_text())
    np.testing.assert_allclose(predictions(cli, "run", KNOWN), then["known"], rtol=1e-4)
    np.testing.assert_allclose(predictions(cli, "run", STRANGE[:4]), then["known"][0], rtol=0.1)
    write("past.csv", list(past()))
    resumed = cli("train", "--model_dir=run", "--data=past.csv", "--train_steps=210").json
    assert resumed == pytest.approx(then["resumed"], rel=1e-3)
