import pytest

from tests.test_manual import blocks


@pytest.mark.parametrize("page", ["docs/ipu.md", "docs/ipu-pipelines.md"])
def test_the_example_runs(page):
    example = blocks(page, "python")[0]
    assert "assert " in example
    exec(compile(example, page, "exec"), {})
