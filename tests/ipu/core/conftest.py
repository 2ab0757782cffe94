import pytest

from meshipu.engine import executor


@pytest.fixture(autouse=True, params=["copied", pytest.param("called", marks=pytest.mark.full)])
def stage_style(request, monkeypatch):
    """Short stages are copied into the graph. Long ones, which tests cannot afford, are called."""
    if request.param == "called":
        monkeypatch.setattr(executor, "_FEW_OPS", 0)
