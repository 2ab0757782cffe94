import pytest

from meshipu.cli.main import main
from tests.cluster.running import TRAIN, require_namespaces


@pytest.fixture(scope="session")
def namespaces():
    require_namespaces()


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    """The model directory of `gpt` trained on one device."""
    folder = tmp_path_factory.mktemp("one_process")
    assert main([*TRAIN, f"--model_dir={folder}"]) == 0
    return folder
