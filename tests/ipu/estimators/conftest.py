import pytest

from meshipu.ipu._core import system


@pytest.fixture(autouse=True)
def graph():
    """Overrides the parent's fixture: an estimator needs neither a graph nor activation."""
    system.configure(None)
    yield
    system.configure(None)
