"""The tests that ship inside Mesh TensorFlow pass on our engine."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

FILES, CASES, FILES_THAT_LOWER = 20, 163, 9


@pytest.mark.full
def test_every_case_passes_and_none_lowers_with_stock(tmp_path):
    command = [sys.executable, "-m", "tests.library.wheel_runner", str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)

    logs = sorted(tmp_path.glob("*.log"))
    assert len(logs) == FILES
    passed = set()
    for log in logs:
        assert log.with_suffix(".xml").exists(), log.read_text()
        for case in ElementTree.parse(log.with_suffix(".xml")).iter("testcase"):
            assert case.find("failure") is None and case.find("error") is None, log.read_text()
            # `test_session`, a helper of `tf.test.TestCase`, is skipped.
            if case.get("status") == "run":
                name, *_subtest = case.get("name").split()
                passed.add((log.stem, case.get("classname"), name))
    assert len(passed) == CASES
    assert len(list(tmp_path.glob("*.ours"))) == FILES_THAT_LOWER
    assert not list(tmp_path.glob("*.stock"))
