import pytest

from tests.test_manual import blocks


@pytest.mark.parametrize(
    ("page", "number"), [("docs/ipu.md", 0), ("docs/ipu.md", 1), ("docs/ipu-layers.md", 0)]
)
def test_the_example_runs(page, number):
    first, example = blocks("docs/ipu.md", "python")[0], blocks(page, "python")[number]
    assert "assert " in example
    # The others use the first one's `run`.
    before = "" if example == first else first.partition("def replicated")[0]
    exec(compile(before + example, page, "exec"), {})
