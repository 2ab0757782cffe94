import pytest

import meshipu
from meshipu import ipu
from meshipu.compat.internals.graphs import eagerly
from meshipu.ipu._core import system


@pytest.fixture(autouse=True)
def graph():
    """These tests have no graph."""
    system.configure(None)
    with meshipu.activate(), eagerly():
        yield
    system.configure(None)


@pytest.fixture
def strategy():
    own = ipu.ipu_strategy.IPUStrategy()
    with own.scope():
        yield own
