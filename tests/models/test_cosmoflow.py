import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from meshipu.cli.main import main
from meshipu.ipu._core import system
from meshipu.models import cosmoflow
from tests.cli.runs import losses

SMALL = "--params=cubes=40,side=4,filters=2,hidden=5,dropout=0", "--batch_size=8", "--seed=1"


@pytest.fixture
def train(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, status=0):
        assert main(["train", *flags]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    yield run
    system.configure(None)


def test_both_forms_train_alike_on_any_mesh(train):
    def curve(name, *flags):
        train("--model=cosmoflow", *SMALL, "--train_steps=6", "--log_every=2", *flags, name)
        return losses(name.partition("=")[2])

    one = curve("--model_dir=one")
    spread = "--mesh_shape=replica:2,ipu:2", "--micro_batches=2"
    assert_allclose(curve("--model_dir=estimator", *spread), one, rtol=1e-4)
    assert_allclose(curve("--model_dir=loop", *spread, "--params=form=loop"), one, rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "y", "complaint"),
    [
        (np.ones((9, 4, 4)), np.ones((9, 3)), "Cubes are"),
        (-np.ones((9, 4, 4, 4)), np.ones((9, 3)), "counts or densities"),
        (np.ones((9, 4, 4, 4)), np.ones(9), "--params=targets=1"),
    ],
)
def test_unfit_data_is_refused(train, x, y, complaint):
    np.savez("cubes.npz", x=x, y=y)
    assert complaint in train("--model=cosmoflow", "--data=cubes.npz", status=2)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("form", ["estimator", "loop"])
def test_it_beats_predicting_the_mean(train, form):
    result = train("--flagfile=cosmoflow", "--seed=0", f"--params=form={form}")
    seen, held_out = cosmoflow.load(None, cosmoflow.PARAMS).split()
    assert result["loss"] < np.mean((held_out.labels - seen.labels.mean(0)) ** 2) / 5
