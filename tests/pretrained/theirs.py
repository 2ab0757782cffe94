"""Asks transformers, which `make test-full` installs apart from our packages."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def ask(tasks):
    """Maps each key's (function of oracle.py, its arguments) to the answer, in one process."""
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "oracle"))}
    environment["OMP_NUM_THREADS"] = "1"  # Its threads spin while another test has the cores.
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "tasks")
        file.write_bytes(pickle.dumps(tasks))
        output(sys.executable, Path(__file__).with_name("oracle.py"), file, env=environment)
        return pickle.loads(file.read_bytes())
