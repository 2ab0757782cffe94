import shutil

import pytest

from meshipu.cli.main import main
from tests.cli.conftest import cli, refusal  # noqa: F401
from tests.pretrained import tiny


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """The tiny GPT-2 as a model directory. The folder that it came from is gone."""
    base = tmp_path_factory.mktemp("tiny")
    assert main(["import", str(tiny.write(base / "source")), f"--model_dir={base / 'model'}"]) == 0
    shutil.rmtree(base / "source")
    return base / "model"
