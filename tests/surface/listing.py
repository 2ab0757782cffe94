"""Lists meshipu's public names, signatures and flags, one on each line.

After adding to them, run `python -m tests.surface.listing` to rewrite `promised.txt`.
"""

import abc
import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from pathlib import Path

import meshipu
from meshipu.cli import flag_files, main, recipes, run

PROMISED = Path(__file__).with_name("promised.txt")

# Calls return these. Their members are public, and their homes and constructors are not.
RESULTS = (
    "meshipu.estimator.predictor:Predictor",
    "meshipu.named.check_report:CheckReport",
    "meshipu.plan.traffic:Collective",
    "meshipu.report.explanation:Explanation",
    "meshipu.report.explanation:Ranking",
)
# What one package of ours reads of another's class. docs/api.md calls these internal.
INTERNAL = {
    "meshipu.MeshImpl": "is_spread like move_to of_stage plan problems stage_devices transport",
    "returned Dim": "local padded span whole",
}
_SPECIAL = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")
_PLAIN = (bool, int, float, str, type(None))


@functools.cache
def listing():
    lines = [*_module("meshipu", meshipu), *_models(), *_commands()]
    pending, seen = list(map(pkgutil.resolve_name, RESULTS)), set()
    for kind in pending:
        if kind not in seen and getattr(meshipu, kind.__name__, None) is not kind:
            seen.add(kind)
            lines += _members(f"returned {kind.__name__}", kind)
            pending += [x for hint in typing.get_type_hints(kind).values() for x in _ours(hint)]
    return sorted(set(lines))


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("meshipu")


def _ours(hint):
    inner = [x for argument in typing.get_args(hint) for x in _ours(argument)]
    return [hint] if inspect.isclass(hint) and _is_ours(hint) else inner


def _module(path, module):
    for name in module.__all__:
        thing, own = getattr(module, name), f"{path}.{name}"
        if inspect.ismodule(thing):
            yield own
            if thing.__name__ == own:  # An alias is listed where it lives.
                yield from _module(own, thing)
        elif inspect.isclass(thing) and _is_ours(thing):
            yield from _class(own, thing)
        else:
            yield own + (_signature(thing) if callable(thing) and _is_ours(thing) else "")


def _class(path, kind):
    if issubclass(kind, enum.Enum):
        yield path
        yield from (f"{path}.{name} = {x.value!r}" for name, x in kind.__members__.items())
        return
    is_bare_error = issubclass(kind, Exception) and not inspect.isfunction(kind.__init__)
    if is_bare_error or hasattr(kind, "_fields"):
        yield path + ("" if is_bare_error else _signature(kind))
    else:
        yield path + _signature(kind.__init__, method=True)
    for base in (x for x in kind.__mro__[1:] if x not in (abc.ABC, object)):
        if not _is_ours(base) or base.__name__ in meshipu.__all__:
            yield f"{path} extends {base.__name__}"
            break
    yield from _members(path, kind)


def _members(path, kind):
    """Leaves out what a class inherits from another library."""
    own = [base for base in kind.__mro__ if _is_ours(base)]
    names = {name for base in own for name in (*vars(base), *_assigned(base))}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for name in names.difference(INTERNAL.get(path, "").split()):
        if name.startswith("_") and name not in _SPECIAL:
            continue
        member = getattr(kind, name, None)
        if inspect.isclass(member) and _is_ours(member):
            yield from _class(f"{path}.{name}", member)
        elif inspect.isroutine(member) and not isinstance(member, functools.cached_property):
            is_method = inspect.isfunction(inspect.getattr_static(kind, name))
            yield f"{path}.{name}{_signature(member, is_method)}"
        else:
            yield f"{path}.{name}"


@functools.cache
def _assigned(kind):
    """The attributes that the methods of a class give its instances."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    except OSError:  # A call made the class.
        return []
    return [
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]


def _signature(function, method=False):
    parameters = list(inspect.signature(function).parameters.values())[method:]
    bare = [x.replace(annotation=x.empty, default=_default(x.default)) for x in parameters]
    return str(inspect.Signature(bare))


def _default(value):
    """A value that is no literal stands as its name, if it has one."""
    if value is inspect.Parameter.empty or type(value) in _PLAIN:
        return value
    if type(value) is tuple:
        return tuple(map(_default, value))
    return f"<{getattr(value, 'name', None) or getattr(value, '__name__', 'object')}>"


def _models():
    for name in recipes.built_in_names():
        function = importlib.import_module(f"meshipu.models.{name}").model
        yield f"meshipu.models.{name}.model{_signature(function)}"
        for parameter, default in recipes.recipe_of(function).params.items():
            yield f"$ meshipu train --model={name} --params={parameter}={default!r}"


def _commands():
    yield from (f"$ meshipu train --flagfile={name}" for name in flag_files.shipped())
    yield from (f"$ meshipu run {flag}" for flag in re.findall(r"(?<!\w)--?\w+", run.USAGE))
    for name in main.COMMANDS.keys() - {"run"}:
        command, values = main._load(name)
        yield " ".join(["$ meshipu", name, *getattr(command, "OPERANDS", ())])
        for flag in (values[each] for each in values):
            usage = f"$ meshipu {name} --{flag.name}"
            choices = getattr(flag.parser, "enum_values", ())
            yield f"{usage}: {flag.flag_type()}, by default {flag.default!r}"
            yield from (f"{usage}={choice}" for choice in choices)


if __name__ == "__main__":
    PROMISED.write_text("\n".join(listing()) + "\n")
