"""Runs the test files inside the installed Mesh TensorFlow, each as a program of its own.

`python -m tests.library.wheel_runner FOLDER [MODULE...]` leaves a report and a log for each in
FOLDER. The files switch TensorFlow's modes for good, so each gets a fork of this process.
"""

import importlib.metadata
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import meshipu


def wheel_modules():
    paths = (p for p in importlib.metadata.files("mesh-tensorflow") if p.name.endswith("_test.py"))
    return sorted(".".join(p.with_suffix("").parts) for p in paths if "experimental" not in p.parts)


def run(module, folder):
    from meshipu.compat.library import stand_ins_for
    from meshipu.named.lowering import Lowering

    log = os.open(folder / f"{module}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["TEST_TMPDIR"] = str(folder / module)
    sys.argv = [module, f"--xml_output_file={folder / module}.xml"]
    for kind, mark in ((Lowering, "ours"), (meshipu.mtf.Lowering, "stock")):
        kind.__init__ = _noted(kind.__init__, folder / f"{module}.{mark}")
    with meshipu.activate(), stand_ins_for(module):
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def _noted(function, path):
    def noting(*args, **kwargs):
        path.touch()
        return function(*args, **kwargs)

    return noting


if __name__ == "__main__":
    from meshipu.compat.process import prepare_process

    prepare_process()
    with meshipu.activate():  # Loads everything once, for all the forks.
        pass
    for name in sys.argv[2:] or wheel_modules():
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(name, Path(sys.argv[1])), daemon=True
        )
        child.start()
        child.join(120)
        child.kill()
