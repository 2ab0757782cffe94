import meshipu
from tests.test_manual import blocks


def test_the_example_runs(monkeypatch):
    monkeypatch.setattr(meshipu, "activate", lambda: None)  # The fixture has, and will undo it.
    (example,) = blocks("docs/sparse.md", "python")
    assert "assert " in example
    exec(compile(example, "docs/sparse.md", "exec"), {})
