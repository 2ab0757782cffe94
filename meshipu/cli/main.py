"""Picks the command, parses its flags, and turns a user's mistake into a message and status 2."""

import importlib
import keyword
import os
import shutil
import signal
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from absl import flags

import meshipu
from meshipu.backends import choice
from meshipu.cli import console, flag_files, options, recipes
from meshipu.cli.commands import launch, run
from meshipu.compat.process import prepare_process
from meshipu.errors import UserError, suggest

# Each is a module of this package that fits `Command`, except those that run another program.
COMMANDS = {
    "train": "Train a model, or resume its training.",
    "eval": "Print a trained model's loss and metrics as JSON.",
    "predict": "Print a trained model's predictions, or sample text from it.",
    "export": "Write a SavedModel, StableHLO, or a folder that transformers loads.",
    "import": "Turn a language model from Hugging Face into a model directory.",
    "run": "Run an existing Mesh TensorFlow, Estimator or IPU program unchanged.",
    "check": "Check that a model trains the same under other layouts as on one device.",
    "sweep": "Run several layouts, and compare their measured and predicted costs.",
    "explain": "Show what a layout would hold, compute and send, without running it.",
    "plan": "Search for the fastest layout that fits some devices.",
    "hardware": "Measure this machine's hardware profile, for explain and plan.",
    "launch": "Run one of these commands on worker processes, here or on other hosts.",
    "worker": "Serve this host's devices to a run that another host controls.",
    "checkpoint": "List or verify what a model directory stores.",
}
# Other commands start these.
_INTERNAL = ("trial",)

_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_MISTAKE = 2


class Command(Protocol):
    """A module whose docstring is its help. Only `run` may load TensorFlow.

    A command that takes words besides flags names them in `OPERANDS`, and `run` is given them.
    """

    def define_flags(self, values: flags.FlagValues) -> None: ...

    def run(self, values: flags.FlagValues, *operands: str) -> int: ...


def main(argv: Sequence[str] | None = None, connect: Callable[[], None] | None = None) -> int:
    """Runs `meshipu` with these arguments, or else the process's, and returns the exit status.

    A command that asks for workers replaces this process with their supervisor. That runs the
    command again in a controller, which passes `connect` to join them.
    """
    try:
        outcome = _dispatch(list(sys.argv[1:] if argv is None else argv), connect)
        sys.stdout.flush()
    except UserError as error:
        print(f"meshipu: error: {error}", file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        print("meshipu: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    # A program meets signals and errors as it would under `python`, so it runs out here.
    return outcome.run() if isinstance(outcome, run.Program) else outcome


def _dispatch(words: list[str], connect: Callable[[], None] | None) -> int | run.Program:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words:
        print(_overview(), file=sys.stderr)
        return _MISTAKE
    name, *rest = words
    if name in _HELP_FLAGS or name == "--version":
        print(f"meshipu {meshipu.__version__}" if name == "--version" else _overview())
        return 0
    if name not in (*COMMANDS, *_INTERNAL):
        advice = " The command comes first." if name.startswith("-") else suggest(name, COMMANDS)
        raise UserError(
            f"There is no command {name!r}.{advice} The commands are: {', '.join(COMMANDS)}."
        )
    if name == "run":
        if program := run.parse(rest):
            if not connect:
                return program.prepared()
            prepare_process()
            connect()
            # The controller's own -P is not meant for the program.
            return program.prepared(safe_path=bool(os.environ.get("PYTHONSAFEPATH")))
        print(f"usage: {run.USAGE}\n\n{run.__doc__}", end="")
        return 0
    if name == "launch":
        return _launch(rest)
    command, values = _load(name)
    expected = getattr(command, "OPERANDS", ())
    if _HELP_FLAGS & set(rest):
        print(_help(" ".join([name, *expected]), command.__doc__ or "", values))
        return 0
    operands = _parse(name, values, flag_files.expand(rest))
    if len(operands) > len(expected):
        extra = operands[len(expected)]
        advice = "Write flags as --name=value, and quote a value that has spaces."
        if "model_dir" in values and os.path.isdir(extra):
            advice = f"Did you mean --model_dir={extra}?"
        raise UserError(f"`meshipu {name}` does not expect {extra!r}. {advice}")
    if len(operands) < len(expected):
        raise UserError(f"Write: meshipu {name} {' '.join(expected)}")
    verbose = values.verbose
    if verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
    takes_workers = "workers" in values and not (connect or hasattr(command, "PASSES_ON_WORKERS"))
    if takes_workers and (planned := launch.plan(values, words, required=False)):
        planned.take_over()
    prepare_process()
    # Left unparsed, the global flags would parse our arguments when a library first reads one.
    flags.FLAGS.mark_as_parsed()
    with console.messages(verbose), choice.choosing(values.flag_values_dict().get("backend")):
        try:
            if connect:
                connect()
            return command.run(values, *operands)
        except Exception as error:
            mistake = _as_mistake(error)
            if mistake is None:
                raise
            if verbose:
                traceback.print_exc()
            raise mistake from None


def _load(name: str) -> tuple[Command, flags.FlagValues]:
    """A command and its flags. One that takes a mesh also takes the flags of `launch`."""
    module = f"{name}_" if keyword.iskeyword(name) else name
    command = cast(Command, importlib.import_module(f"meshipu.cli.commands.{module}"))
    values = flags.FlagValues()
    command.define_flags(values)
    if "mesh_shape" in values or name == "launch":
        options.define_backend(values)
    if "mesh_shape" in values and getattr(command, "USES_DEVICES", True):
        launch.define_flags(values)
    text = "Show TensorFlow's log, and the traceback of an error."
    flags.DEFINE_bool("verbose", False, text, flag_values=values)
    return command, values


def _launch(words: list[str]) -> int | run.Program:
    """`launch FLAGS -- COMMAND` is `COMMAND FLAGS`, but a program's flags are all its own."""
    end = words.index("--") if "--" in words else len(words)
    own, command = words[:end], words[end + 1 :]
    _, values = _load("launch")
    if _HELP_FLAGS & set(own):
        print(_help(launch.USAGE, launch.__doc__ or "", values))
        return 0
    if not command or _parse("launch", values, flag_files.expand(own)):
        raise UserError("Write: meshipu launch --processes=N -- train [--flag=value ...]")
    name, *rest = command
    if name not in COMMANDS or (name != "run" and _HELP_FLAGS & set(rest)):
        return _dispatch(command, None)
    if name == "run":
        if not run.parse(rest):
            return _dispatch(command, None)
        command[1:1] = [f"--backend={values.backend}"] if values.backend else []
    else:
        module, values = _load(name)
        if "workers" not in values or name == "launch":
            raise UserError(f"`meshipu {name}` uses no mesh, so run it without `launch`.")
        command = [name, *own, *rest]
        if hasattr(module, "PASSES_ON_WORKERS"):
            return _dispatch(command, None)
        _parse(name, values, flag_files.expand(command[1:]))
    if values.verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
    planned = launch.plan(values, command, required=True)
    assert planned, "It was required."
    return planned.take_over()


def _as_mistake(error: Exception) -> UserError | None:
    """The message for an error that the user can mend. A fault of ours keeps its traceback."""
    if isinstance(error, UserError):
        error.details = [*error.details, *getattr(error, "__notes__", ())]
        return error
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        from meshipu.cost.room import of_process  # It loads NumPy.

        reason = "".join(f" {line.rstrip('.')}." for line in str(error).splitlines()[:1])
        known = f"{reason} There is {of_process()}." if isinstance(error, MemoryError) else ""
        return UserError(f"Out of memory.{known} Lower --batch_size, or the sizes in --params.")
    if place := recipes.blame(error):
        return UserError(f"{place}\n--verbose shows the traceback.")
    return None


def _parse(
    command: str, values: flags.FlagValues, arguments: list[flag_files.Argument]
) -> list[str]:
    """Parses flag by flag, to say which line of a file is wrong. Returns the other words."""
    operands = []
    remaining = iter(arguments)
    for text, origin in remaining:
        if not text.startswith("-"):
            operands.append(text)
            continue
        spelling, equals, value = text.lstrip("-").partition("=")
        name = spelling.replace("-", "_")
        where = f"{origin}: " if origin else ""
        if name in values and not equals and not values[name].boolean:
            value = "--" if origin else next(remaining, flag_files.Argument("--")).text
            if value.startswith("--"):
                raise UserError(f"{where}--{name} needs a value.")
            equals = "="
        try:
            if not name:
                raise flags.UnrecognizedFlagError(name)
            values([command, f"--{name}{equals}{value}"])
        except flags.UnrecognizedFlagError:
            raise UserError(
                f"{where}`meshipu {command}` has no flag --{spelling}."
                f"{suggest(f'--{name}', [f'--{known}' for known in [*values, 'flagfile']])} "
                f"See `meshipu {command} --help`."
            ) from None
        except flags.Error as error:
            problem = str(error).removeprefix("flag ")
            if "invalid literal" in problem or "could not convert" in problem:
                kind = "a whole number" if "int()" in problem else "a number"
                problem = f"--{name} takes {kind}, not {value!r}"
            raise UserError(f"{where}{problem}.") from None
    values.mark_as_parsed()
    return operands


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: meshipu COMMAND [--flag=value ...]\n\n{commands}\n\n"
        "Start with `meshipu train --model=mnist`. `meshipu COMMAND --help` lists the flags."
    )


def _help(usage: str, description: str, values: flags.FlagValues) -> str:
    entries = {
        name: values[name].help
        + (f" Default: {values[name].default}." if values[name].default else "")
        for name in values
    }
    entries["flagfile"] = (
        f"A file of flags, one on each line, or one of: {', '.join(flag_files.shipped())}."
    )
    column = max(map(len, entries)) + 6
    width = max(min(shutil.get_terminal_size().columns, 100), column + 30)
    lines = [
        textwrap.fill(
            text.replace(";\n    repeat this option to specify a list of values", " May repeat."),
            width,
            initial_indent=f"  --{name}".ljust(column),
            subsequent_indent=" " * column,
            break_on_hyphens=False,
        )
        for name, text in entries.items()
    ]
    usage += "" if "--flag" in usage else " [--flag=value ...]"
    heading = f"usage: meshipu {usage}\n\n{description.strip()}\n"
    return "\n".join([heading, *lines])
