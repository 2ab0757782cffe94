"""--micro_batches, --schedule and --recompute, for a named model."""

import pytest
from numpy.testing import assert_allclose

import meshipu
from tests.cli.runs import losses

TOY = "train", "--model=toy", "--seed=2", "--batch_size=12", "--log_every=1"


@pytest.fixture
def asked(monkeypatch):
    """What each Estimator was told about pipelining."""
    seen, construct = [], meshipu.Estimator.__init__

    def note(self, *args, **kwargs):
        seen.append([kwargs[name] for name in ("micro_batches", "schedule", "recompute")])
        construct(self, *args, **kwargs)

    monkeypatch.setattr(meshipu.Estimator, "__init__", note)
    return seen


def test_the_flags_change_no_loss_and_are_kept_for_resuming(cli, asked):
    cli(*TOY, "--model_dir=whole", "--train_steps=4")
    pipelining = "--micro_batches=3", "--schedule=Grouped", "--recompute"
    cli(*TOY, "--model_dir=run", "--train_steps=2", "--mesh_shape=stage:2", *pipelining)
    cli("train", "--model_dir=run", "--train_steps=3", "--log_every=1")
    cli("train", "--model_dir=run", "--train_steps=4", "--mesh_shape=")
    assert_allclose(losses("run"), losses("whole"), rtol=1e-4)
    assert asked == [[None] * 3, [3, "grouped", True], [3, "grouped", True], [3, None, None]]


@pytest.mark.parametrize("flag", ["--micro_batches=0", "--schedule=fastest"])
def test_a_wrong_value_is_refused(refusal, flag):
    assert flag.partition("=")[0] in refusal(*TOY, flag)
