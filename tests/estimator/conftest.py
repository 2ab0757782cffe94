import shutil

import pytest

from tests.estimator import toy


@pytest.fixture(scope="session")
def _trained_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    toy.estimator(folder, config={"save_checkpoints_steps": 4}).train(toy.train_input, steps=8)
    return folder


@pytest.fixture
def trained(_trained_once, tmp_path):
    """A folder with checkpoints of steps 0, 4 and 8, trained on a 2x2 mesh."""
    return shutil.copytree(_trained_once, tmp_path / "trained")
