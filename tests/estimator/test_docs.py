import re
from pathlib import Path

from meshipu import checkpoint

DOCS = Path(__file__).parents[2] / "docs"


def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    script = tmp_path / "tutorial.py"
    script.write_text("\n".join(examples))
    exec(compile(script.read_text(), script, "exec"), {})
    assert re.findall(r"step (\d+)", capsys.readouterr().out) == ["400", "500", "600"]
    assert checkpoint.inspect("runs/signs").step == 600
