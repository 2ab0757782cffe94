import os
import signal

import pytest

from meshipu.backends import choice
from meshipu.compat.process import prepare_process
from meshipu.ir.verifier import verify
from meshipu.passes.running import observing

prepare_process()
# JAX fixes its number of CPU devices once. Larger meshes are folded onto these.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# A shell's background jobs ignore SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def verified():
    """Whatever a test compiles is verified after every pass."""
    with observing(lambda _, program: verify(program)):
        yield


def pytest_addoption(parser):
    text = "Run the meshes of tests that choose no back end on this one."
    parser.addoption("--backend", choices=list(choice.BACKENDS), help=text)


@pytest.fixture(autouse=True, scope="session")
def default_backend(request):
    with choice.choosing(request.config.getoption("backend")):
        yield
