import os
import signal
import zlib

import pytest

from meshipu.backends import choice
from meshipu.compat.process import prepare_process
from meshipu.ir.verifier import verify
from meshipu.passes.running import observing

prepare_process()
# JAX fixes its number of CPU devices once. Larger meshes are folded onto these.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ["JAX_COMPILATION_CACHE_DIR"] = ""  # Tests leave the user's cache alone.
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


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("conformance"):
        only = mark.kwargs.get("only") or metafunc.config.getoption("backend")
        metafunc.parametrize("on_backend", [only] if only else choice.BACKENDS, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """XLA compiles slowly, so `make test` gives it a fixed eighth of the conformance suite."""
    for item in items:
        is_on_xla = hasattr(item, "callspec") and item.callspec.params.get("on_backend") == "xla"
        if is_on_xla and zlib.crc32(item.nodeid.encode()) % 8:
            item.add_marker(pytest.mark.full)


@pytest.fixture(autouse=True)
def on_backend(request):
    with choice.choosing(getattr(request, "param", request.config.getoption("backend"))):
        yield
