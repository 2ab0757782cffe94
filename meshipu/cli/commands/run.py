"""Runs an existing Mesh TensorFlow, Estimator or IPU program on meshipu's engine, unchanged.

  SCRIPT     A Python file, or a folder or zip file with a __main__.py.
  -m MODULE  A module, as for `python -m`.
  --tf1      Graph mode, and TensorFlow 1's names on plain `import tensorflow`.
  --backend  tensorflow or xla. Default: xla where JAX finds an accelerator.

Everything after the script or module goes to the program. Its exit status is the command's.
"""

import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from meshipu.activation import activate
from meshipu.backends import choice
from meshipu.cli import console
from meshipu.errors import UserError, suggest

USAGE = "meshipu run [--tf1] [--backend=NAME] (SCRIPT | -m MODULE) [ARGUMENT ...]"

_TF1_HINT = "meshipu: this looks like a TensorFlow 1 program. Try: meshipu run --tf1 ..."
_OUR_FRAMES = (__name__, "runpy", "importlib._bootstrap", "importlib._bootstrap_external")


class Program(NamedTuple):
    """A script or module, with its arguments."""

    name: str
    arguments: Sequence[str]
    is_module: bool
    tf1: bool
    backend: str | None

    def prepared(self, safe_path: bool = bool(sys.flags.safe_path)) -> Self:
        """Activates meshipu, and sets `sys.path` and `sys.argv` as `python` would."""
        activate(tf1=self.tf1, backend=self.backend)
        first = [] if safe_path else [os.path.dirname(os.path.realpath(self.name))]
        if self.is_module:
            first = [os.getcwd()] * len(first)
        elif _importer(self.name):
            first = [os.path.abspath(self.name)]
        sys.path[: 0 if sys.flags.safe_path else 1] = first
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        if self.is_module:
            _require_module(self.name)
        return self

    def run(self) -> int:
        """Runs it as `__main__`. An error gets Python's own report, without our frames."""
        show_warning = warnings.showwarning
        with console.messages(verbose=True):
            warnings.showwarning = show_warning  # Most are the program's, not ours to reword.
            try:
                self._execute()
            except Exception as error:
                self._report(error)
                return 1
        return 0

    def _execute(self) -> None:
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            return
        # Unlike `runpy.run_path`, `python` keeps the module for exit handlers, and makes
        # `__file__` absolute while `sys.argv[0]` stays as it was typed.
        if importer := _importer(self.name):
            spec = importer.find_spec("__main__")
            main, code = importlib.util.module_from_spec(spec), spec.loader.get_code("__main__")
        else:
            main, path = types.ModuleType("__main__"), os.path.abspath(self.name)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            main.__file__, main.__loader__ = path, loader
            code = loader.source_to_code(loader.get_data(path), path)
        sys.modules["__main__"] = main
        exec(code, vars(main))

    def _report(self, error: Exception) -> None:
        from meshipu.compat.tf1 import would_mend

        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        if not self.tf1 and would_mend(error):
            print(_TF1_HINT, file=sys.stderr)


def _importer(path: str) -> Any:
    """What finds the modules in a folder or zip file. A plain script has none."""
    return pkgutil.get_importer(os.path.abspath(path))


def _require_module(name: str) -> None:
    """Looks only for the top package, since finding what is in it would run the program's code."""
    if name.endswith(".py") and os.path.isfile(name):
        raise UserError(f"'{name}' is a file. Leave out -m, or the '.py'.")
    package = name.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        raise UserError(f"There is no module {package!r} in this folder or among those installed.")


def parse(words: Sequence[str]) -> Program | None:
    """Reads the words after `run`, without loading TensorFlow. Returns None for a call for help."""
    rest, tf1, is_module, backend = list(words), False, False, None
    while rest and rest[0].startswith("-") and not is_module:
        option = rest.pop(0)
        if option.lstrip("-") in ("h", "help", "helpshort", "helpfull"):
            return None
        if option == "--":
            break
        if option.partition("=")[0] == "--backend":
            backend = choice.check(option.partition("=")[2] or (rest.pop(0) if rest else ""))
            continue
        if option not in ("--tf1", "-m"):
            nearest = suggest(option.partition("=")[0], ["--tf1", "--backend"])
            raise UserError(
                f"`meshipu run` has no flag {option}.{nearest} The program's own flags come after "
                f"its name: {USAGE}"
            )
        tf1, is_module = tf1 or option == "--tf1", option == "-m"
    if not rest or not rest[0] or (is_module and rest[0].startswith(("-", "."))):
        raise UserError(f"Write: {USAGE}")
    name, *arguments = rest
    if not is_module:
        _require_script(name)
    return Program(name, arguments, is_module, tf1, backend)


def _require_script(path: str) -> None:
    if importer := _importer(path):
        if importer.find_spec("__main__") is None:
            raise UserError(f"'{path}' holds no __main__.py. Name a script, or use -m.")
    elif path in ("python", "python3") and not os.path.exists(path):
        raise UserError(f"Leave out '{path}'. Write: {USAGE}")
    elif not os.access(path, os.R_OK):
        folder, name = os.path.split(path)
        others = os.listdir(folder or ".") if os.path.isdir(folder or ".") else ()
        nearest = suggest(name, (x for x in others if x.endswith(".py") and x != name))
        raise UserError(f"Cannot read the script '{path}'.{nearest}")
