import pytest

from meshipu.backends.tensorflow import emitter


@pytest.fixture(autouse=True, params=["copied", pytest.param("called", marks=pytest.mark.full)])
def function_style(request, monkeypatch):
    """Short functions are copied into the graph. Long ones, too slow for tests, are called."""
    if request.param == "called":
        monkeypatch.setattr(emitter, "_FEW_OPS", 0)
