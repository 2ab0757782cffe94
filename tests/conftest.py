import signal

import pytest

from meshipu.compat.process import prepare_process
from meshipu.ir.verifier import verify
from meshipu.passes.running import observing

prepare_process()
# A shell's background jobs ignore SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def verified():
    """Whatever a test compiles is verified after every pass."""
    with observing(lambda _, program: verify(program)):
        yield
