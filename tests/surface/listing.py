"""Lists the names, arguments and flags that exist, and picks those that the manual shows.

For a release, run `python -m tests.surface.listing`, which adds the latter to `promised.txt`, and
drop any new word that the manual uses only in another sense. Each line is an owner and its words:
a module's or a class's names, a call's arguments, with `@N` for a position, or a command's flags.
"""

import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import meshipu
from meshipu.cli import flag_files, main, recipes
from meshipu.cli.commands import run
from meshipu.estimator import corrections

PROMISED = Path(__file__).with_name("promised.txt")
ROOT = Path(__file__).parents[2]

# Classes that the manual knows only as what a call returns.
RESULTS = {
    "predictor": "meshipu.estimator.predictor:Predictor",
    "check_layouts": "meshipu.named.checking.report:CheckReport",
    "collectives": "meshipu.cost.traffic:Collective",
    "explain": "meshipu.report.explanation:Explanation",
    "plan_layouts": "meshipu.report.explanation:Ranking",
}


def entries():
    """Yields each owner, its words, and the names that a page about it has."""
    yield from _module("meshipu", meshipu)
    for call, home in RESULTS.items():
        yield from _members(f"the result of {call}", pkgutil.resolve_name(home), {call})
    for name in recipes.built_in_names():
        function = importlib.import_module(f"meshipu.models.{name}").model
        yield f"--model={name} --params", [*recipes.recipe_of(function).params], {name}
    yield "--flagfile", [*flag_files.shipped()], set()
    yield "$ meshipu", [*main.COMMANDS], set()
    yield "$ meshipu run", re.findall(r"(?<!\w)--?\w+", run.USAGE), set()
    for name in main.COMMANDS.keys() - {"run"}:
        values = main._load(name)[1]
        choices = {x: getattr(values[x].parser, "enum_values", ()) for x in values}
        chosen = [f"--{flag}={choice}" for flag in choices for choice in choices[flag]]
        yield f"$ meshipu {name}", [*(f"--{flag}" for flag in values), *chosen], set()


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("meshipu")


def _module(path, module):
    yield path, module.__all__, set()
    for name in module.__all__:
        thing, own = getattr(module, name), f"{path}.{name}"
        if inspect.ismodule(thing) and thing.__name__ == own:  # An alias is listed where it lives.
            yield from _module(own, thing)
        elif callable(thing) and _is_ours(thing):
            yield from _call(own, thing, {name})
            if inspect.isclass(thing):
                yield from _members(own, thing, {name})


def _members(path, kind, topic):
    """Leaves out what a class inherits from another library, unless we correct it."""
    names = set(typing.get_type_hints(kind) if hasattr(kind, "__dataclass_fields__") else ())
    for base in filter(_is_ours, kind.__mro__):
        names |= set(vars(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            if method.__name__ == "__init__" and method.__code__.co_filename.endswith(".py"):
                names |= set(re.findall(r"\bself\.(\w+)", inspect.getsource(method)))
    if issubclass(kind, meshipu.SafeEstimator):
        names |= set(corrections.CORRECTIONS)
    names = sorted(name for name in names if not name.startswith("_"))
    yield path, names, topic
    for name in names:
        if inspect.isfunction(member := getattr(kind, name, None)) or inspect.ismethod(member):
            yield from _call(f"{path}.{name}", member, topic | {name})


def _call(path, function, topic):
    if inspect.isclass(function) and not hasattr(function, "_fields"):
        function = function.__init__
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    words = [
        x.name if x.kind is x.KEYWORD_ONLY else f"{x.name}@{position}"
        for position, x in enumerate(parameters)
        if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
    ]
    yield f"{path}()", words, topic


def code_words(page):
    """The names and flags in a page's code, not in its prose."""
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", page))
    return {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?\w+", code)}


def shown(entries, pages):
    """The words of each owner that some page about that owner has in its code."""
    pages, found = [*map(code_words, pages)], {}
    for owner, words, topic in entries:
        about = set().union(*(page for page in pages if topic <= page))
        if kept := [word for word in words if about >= set(word.partition("@")[0].split("="))]:
            found[owner] = kept
    return found


def read():
    pairs = (line.split(": ") for line in PROMISED.read_text().splitlines())
    return {owner: words.split() for owner, words in pairs}


if __name__ == "__main__":
    manual = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    pages = [page.read_text() for page in manual if page.name != "architecture.md"]
    old, new = read(), shown(entries(), pages)
    merged = {x: dict.fromkeys(old.get(x, []) + new.get(x, [])) for x in sorted(old | new)}
    PROMISED.write_text("".join(f"{x}: {' '.join(words)}\n" for x, words in merged.items()))
