"""How a model function brings its data and defaults to the command line, and how it is found."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from meshipu.compat.process import load_tensorflow
from meshipu.data import Data, Documents
from meshipu.errors import UserError, check_count, suggest

Param = bool | int | float | str
Loader = Callable[[Path | None, Mapping[str, Any]], Data | Documents]
Function = TypeVar("Function", bound=Callable[..., Any])

_BUILT_IN = "meshipu.models"
_ATTRIBUTE = "meshipu_recipe"
_MODULE_PREFIX = "_meshipu_model_"


@dataclass(frozen=True)
class Recipe:
    """The arguments of `recipe`."""

    data: Loader | None = None
    params: Mapping[str, Param] = field(default_factory=dict)
    batch_size: int = 64
    train_steps: int = 1000
    generate: Callable[..., Iterator[str]] | None = None
    evaluate: Callable[..., Mapping[str, Any]] | None = None
    loop: Callable[..., "TrainingLoop | None"] | None = None
    files: Sequence[str] = ()


@dataclass(frozen=True)
class TrainingLoop:
    """An IPU model's own training program, as its recipe's `loop` returns it.

    Attributes:
        program: What `ipu_compiler.compile` returned.
        losses: An `IPUOutfeedQueue` of mode ALL, to which each iteration adds its loss.
        hooks: `tf.train.SessionRunHook`s, for host work. What `after_run` changes is saved.
        period: A host call ends on each multiple of this step, and may end on any other.
    """

    program: Any
    losses: Any
    hooks: Sequence[Any] = ()
    period: int | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.losses, "dequeue"):
            raise UserError(f"A loop's losses are an IPUOutfeedQueue, not {self.losses!r}.")
        if self.period is not None and not (isinstance(self.period, int) and self.period > 0):
            raise UserError(f"A loop's period is {self.period!r}; it must be at least 1 step.")


def recipe(
    *,
    data: Loader | None = None,
    params: Mapping[str, Param] | None = None,
    batch_size: int = Recipe.batch_size,
    train_steps: int = Recipe.train_steps,
    generate: Callable[..., Iterator[str]] | None = None,
    evaluate: Callable[..., Mapping[str, Any]] | None = None,
    loop: Callable[..., TrainingLoop | None] | None = None,
    files: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Decorates a model function with what the `meshipu` command needs to run it.

    The function stays as it was, so an Estimator takes it too. One that takes `mesh` is a named
    model. Any other is an IPU model: the `model_fn` of an IPUEstimator or IPUPipelineEstimator.

    Args:
        data: Called as `data(path, params)`, where `path` is `--data` or None. Returns
            `meshipu.data.Examples`, a pair of them for training and evaluation, or `Documents`. By
            default `--data` is required, and `meshipu.data.read_arrays` reads it.
        params: The model's settings and their defaults. `--params` changes them.
        batch_size: The default of `--batch_size`.
        train_steps: The default of `--train_steps`.
        generate: Makes `meshipu predict` write text. Called as
            `generate(predict, params, prompt=, tokens=, temperature=, top_k=, seed=)`, where
            `predict` maps a batch of features to the model's predictions. Yields pieces of text.
            If it takes `chat`, that is True, False, or None for "if there is a chat template".
        evaluate: Replaces the pass over held-out examples. Called as `evaluate(predict, params)`.
            Returns a dict of results.
        loop: Trains an IPU model in place of the function. Called as
            `loop(infeed, iterations, params)`, where `iterations` is the count for its outermost
            loop. Returns a `TrainingLoop`, or None to train with the function after all.
        files: The `params` whose values are the paths of files, or "" for none. The model
            directory keeps a copy of each, and later commands are given the path of that.
    """
    check_count("The recipe's batch_size", batch_size)
    check_count("The recipe's train_steps", train_steps)
    functions = {"data": data, "generate": generate, "evaluate": evaluate, "loop": loop}
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise UserError(f"The recipe's `{name}` is {function!r}. Give a function.")
    for name in files:
        if not isinstance((params or {}).get(name), str):
            raise UserError(f"`files` lists {name!r}, so `params` needs a str of that name.")
    for name, default in (params or {}).items():
        if not isinstance(default, Param):
            raise UserError(
                f"The default of parameter {name!r} is {default!r}. Parameters are set by flags "
                "and stored as JSON, so each must be a bool, an int, a float or a str."
            )

    def decorate(function: Function) -> Function:
        details = Recipe(
            data, dict(params or {}), batch_size, train_steps, generate, evaluate, loop, files
        )
        setattr(function, _ATTRIBUTE, details)
        return function

    return decorate


def recipe_of(function: Callable[..., Any]) -> Recipe:
    return getattr(function, _ATTRIBUTE, Recipe())


def is_named(function: Callable[..., Any]) -> bool:
    """Whether a model function can be given a `mesh`. If not, it is an IPU model's."""
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "mesh" or each.kind is each.VAR_KEYWORD for each in parameters)


def built_in_names() -> list[str]:
    """The names of the example models. Listing them loads no TensorFlow."""
    modules = pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def locate(model: str) -> str:
    """Checks a `--model` value without loading it, and makes it valid from any folder."""
    names = built_in_names()
    if model in names:
        return model
    file, colon, function = model.rpartition(":")
    if not colon:
        file, function = model, ""
    if not file.endswith(".py"):
        raise UserError(
            f"There is no model {model!r}.{suggest(model, names)} "
            f"--model takes {', '.join(names)} or FILE.py:FUNCTION."
        )
    if not function:
        raise UserError(f"--model={model} names no function. Write --model={file}:FUNCTION.")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        beside = [other.name for other in path.parent.glob("*.py")]
        raise UserError(
            f"The model file {path} does not exist.{suggest(path.name, beside)} "
            f"Say where it is with --model=FILE.py:{function}."
        )
    return f"{path}:{function}"


def load(model: str) -> Callable[..., Any]:
    """Returns the function that a `--model` value names."""
    file, colon, name = locate(model).rpartition(":")
    load_tensorflow()
    if not colon:
        return importlib.import_module(f"{_BUILT_IN}.{name}").model
    members = _run_file(Path(file))
    if not callable(members.get(name)):
        functions = [
            key
            for key, value in members.items()
            if inspect.isfunction(value) and value.__module__ == members["__name__"]
        ]
        raise UserError(
            f"{file} has no function {name!r}.{suggest(name, functions)} "
            f"Its functions are: {', '.join(functions) or 'none'}."
        )
    return members[name]


def _run_file(path: Path) -> dict[str, Any]:
    # As under `python FILE.py`, the file may import its neighbours, and `mesh_tensorflow` works.
    importlib.import_module("meshipu.named")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(_MODULE_PREFIX + path.stem, path)
    assert spec and spec.loader, "Every .py file has a loader."
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise UserError(f"{error.filename or path}, line {error.lineno}: {error.msg}") from error
    return vars(module)


def blame(error: BaseException) -> str | None:
    """Describes an error by the last line of the user's model file that it came through, if any."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX)
    ]
    description = "".join(traceback.format_exception_only(error)).strip()
    return f"{places[-1]}: {description}" if places else None
