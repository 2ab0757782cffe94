from tests.test_manual import blocks


def test_the_example_runs():
    (example,) = blocks("docs/ipu-layers.md", "python")
    assert "assert " in example
    exec(compile(example, "docs/ipu-layers.md", "exec"), {})
