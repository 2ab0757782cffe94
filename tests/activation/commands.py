"""Runs `meshipu run` as a user would, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


def python(*words, cwd=None, status=0):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("TF")}
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def meshipu_run(*words, **options):
    return python("-m", "meshipu", "run", *words, **options)
