"""Mesh shapes and layout rules: how they are written, and what makes them wrong."""

import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshipu.errors import LayoutError, suggest
from meshipu.ir.types import Dims

# A string such as "replica:2,ipu:2", a dict, a sequence of pairs, or None for nothing.
Pairs = str | Mapping[str, Any] | Iterable[Sequence[Any]] | None

# Which part of each dimension a slice holds.
Part = tuple[int, ...]

MAX_MESH_SIZE = 4096
# The axis that cuts a model into the stages of a pipeline. It splits no dimension.
STAGE_AXIS = "stage"

_QUOTES = str.maketrans("", "", "\"'`\u2018\u2019\u201c\u201d\ufeff")
_MESH_FORM = "Write axis:size pairs, such as 'replica:2,ipu:2'."
_RULES_FORM = "Write dimension:axis pairs, such as 'batch:replica,hidden:ipu'."


def axes_text(axes: Iterable[str]) -> str:
    """Several axes, as a rule names them."""
    return "+".join(axes)


def read_axes(text: str) -> tuple[str, ...]:
    return tuple(axis.strip() for axis in text.split("+"))


@dataclass(frozen=True)
class Mesh:
    """Named axes with sizes. Devices are numbered with the last axis varying fastest."""

    axes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def parse(cls, shape: "Pairs | Mesh") -> "Mesh":
        """Reads a mesh shape, or raises a LayoutError that lists all that is wrong with it."""
        return Layout.parse(shape, None).mesh

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        return dict(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    @cached_property
    def coordinates(self) -> tuple[Mapping[str, int], ...]:
        """Each device's position along each axis."""
        positions = itertools.product(*(range(size) for _, size in self.axes))
        return tuple(dict(zip(self.sizes, position)) for position in positions)

    def count(self, axes: Iterable[str]) -> int:
        """How many devices differ only along `axes`."""
        return math.prod(self.sizes[axis] for axis in axes)

    def positions(self, axes: Iterable[str]) -> list[int]:
        """Each device's position along `axes` taken as one, of which the first is the major."""
        found = [0] * self.size
        for axis in axes:
            found = [n * self.sizes[axis] + at[axis] for n, at in zip(found, self.coordinates)]
        return found

    def groups(self, axes: Iterable[str]) -> list[list[int]]:
        """Groups the devices that differ only along `axes`, in the order of their `positions`."""
        axes = tuple(axes)
        order = self.positions((*(axis for axis in self.sizes if axis not in axes), *axes))
        devices, count = sorted(range(self.size), key=order.__getitem__), self.count(axes)
        return [devices[start : start + count] for start in range(0, self.size, count)]

    @property
    def stages(self) -> int:
        return self.sizes.get(STAGE_AXIS, 1)

    @cached_property
    def of_one_stage(self) -> "Mesh":
        """The mesh that each stage has to itself."""
        return Mesh(tuple(axis for axis in self.axes if axis[0] != STAGE_AXIS))

    def __str__(self) -> str:
        return ",".join(f"{name}:{size}" for name, size in self.axes)


def parts_of(dims: Dims, mesh: Mesh) -> list[Part]:
    """The part that each device of the mesh holds."""
    columns = [mesh.positions(dim.axes) for dim in dims]
    return [tuple(column[device] for column in columns) for device in range(mesh.size)]


@dataclass(frozen=True)
class Layout:
    """A mesh, and the rules that split tensor dimensions over its axes.

    Attributes:
        rules: Each dimension's name, with its axis or its axes as they are written: "a+b".
    """

    mesh: Mesh = Mesh()
    rules: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, mesh_shape: Pairs | Mesh, rules: Pairs) -> "Layout":
        """Reads both, or raises a LayoutError that lists all that is wrong with them."""
        layout, problems = cls.read(mesh_shape, rules)
        if problems:
            raise LayoutError(*problems)
        return layout

    @classmethod
    def read(cls, mesh_shape: Pairs | Mesh, rules: Pairs) -> tuple["Layout", list[str]]:
        """Returns the rules that make sense, and a description of each that does not.

        Raises:
            LayoutError: If the mesh shape is wrong. It lists the problems of the rules too.
        """
        problems: list[str] = []
        if isinstance(mesh_shape, Mesh):
            mesh_shape = mesh_shape.axes
        axes = list(_pairs(mesh_shape, "mesh shape", _MESH_FORM, problems))
        mesh = _read_mesh(axes, problems)
        shape_is_wrong = bool(problems)
        pairs = _pairs(rules, "layout", _RULES_FORM, problems)
        readable = _read_rules(pairs, [name for name, _ in axes], problems)
        if shape_is_wrong:
            raise LayoutError(*problems)
        return cls(mesh, tuple(readable)), problems

    @cached_property
    def splits(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of each dimension that is split, in the order of the rules."""
        sizes = self.mesh.sizes
        found = ((name, [x for x in read_axes(text) if sizes[x] > 1]) for name, text in self.rules)
        return {name: tuple(axes) for name, axes in found if axes}

    def axes_of(self, dimension: str) -> tuple[str, ...]:
        """The axes that split a dimension, the major one first. One of size 1 splits nothing."""
        return self.splits.get(dimension, ())

    def with_splits(self, splits: Mapping[str, Iterable[str]]) -> "Layout":
        """The same mesh with other rules."""
        rules = ((name, axes_text(axes)) for name, axes in splits.items())
        return Layout(self.mesh, tuple(rule for rule in rules if rule[1]))

    def idle_axes(self, dimensions: Iterable[str]) -> list[str]:
        """Describes each axis that splits none of `dimensions`."""
        used = {axis for name in dimensions for axis in self.axes_of(name)}
        return [
            f"Mesh axis {axis!r} splits no dimension, so its {size} devices repeat the same work. "
            f"Add a rule such as 'batch:{axis}', or drop the axis."
            + (f" A pipeline's axis is {STAGE_AXIS!r}." if suggest(axis, [STAGE_AXIS]) else "")
            for axis, size in self.mesh.of_one_stage.axes
            if size > 1 and axis not in used
        ]

    def absent_dimensions(self, dimensions: Iterable[str]) -> list[str]:
        """Describes each rule that names none of `dimensions`."""
        known = set(dimensions)
        listed = ", ".join(sorted(name for name in known if not name.startswith("_")))
        return [
            f"Rule '{name}:{axis}' names a dimension that the model does not have."
            f"{suggest(name, known)} Its dimensions are: {listed or 'none'}."
            for name, axis in self.rules
            if name not in known
        ]

    def clashes(
        self,
        tensors: Iterable[tuple[str, Sequence[str]]],
        objection: Callable[[str, str], str | None],
        lines: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Describes each pair of dimensions that meet in a tensor, and must not share an axis.

        Args:
            tensors: For each tensor, the operation that makes it and its dimension names.
            objection: Why two dimensions cannot take turns on an axis, or None if they can.
            lines: Where the model made each operation.
        """
        culprits: dict[tuple[str, str], list[tuple[str, Sequence[str]]]] = {}
        for operation, names in tensors:
            split = sorted(name for name in names if name in self.splits)
            for pair in itertools.combinations(split, 2):
                culprits.setdefault(pair, []).append((operation, names))
        problems, written = [], dict(self.rules)
        for (first, second), [(operation, names), *others] in culprits.items():
            shared = [axis for axis in self.axes_of(first) if axis in self.axes_of(second)]
            rules = [f"'{name}:{written[name]}'" for name in (first, second)]
            if first == second:
                cause, advice = f"rule {rules[0]} splits twice", "Rename one of the two dimensions."
            elif shared and (reason := objection(first, second)):
                cause = f"rules {rules[0]} and {rules[1]} both split"
                advice = f"{reason} Drop one rule, or move it to another axis."
            else:
                continue
            more = f" (and {len(others)} more)" if others else ""
            line = f"{lines[operation]}: " if lines and lines[operation] else ""
            problems.append(
                f"{line}Operation {operation!r}{more} makes a tensor [{', '.join(names)}] that the "
                f"{cause} over mesh axis {shared[0]!r}. {advice}"
            )
        return problems

    @property
    def rules_text(self) -> str:
        return ",".join(f"{name}:{axis}" for name, axis in self.rules)


def _pairs(source: Pairs, what: str, form: str, problems: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields the well-formed (name, value) pairs of `source`, and reports the others."""
    items: Iterable[Any]
    if source is None:
        return
    if isinstance(source, str):
        text = source.translate(_QUOTES).strip().strip("{}")
        text = re.sub(r"\s*\+\s*", "+", re.sub(r"\s*[:=]\s*", ":", text))
        # Mesh TensorFlow also accepts a dot between pairs.
        text = re.sub(r"(:[\w+]+)\.(?=\w+:)", r"\1,", text)
        items = re.sub("[,;]", " ", text).split()
    elif isinstance(source, Mapping):
        items = source.items()
    elif isinstance(source, Iterable):
        items = source
    else:
        items = [source]
    for item in items:
        pair = item.split(":") if isinstance(item, str) else item
        if not isinstance(pair, Sequence) or len(pair) != 2 or not isinstance(pair[0], str):
            problems.append(f"Cannot read {item!r} in the {what}. {form}")
        elif not pair[0].strip() or not str(pair[1]).strip():
            problems.append(f"One side of '{pair[0]}:{pair[1]}' in the {what} is empty. {form}")
        else:
            yield pair[0].strip(), pair[1]


def _read_mesh(pairs: Iterable[tuple[str, Any]], problems: list[str]) -> Mesh:
    sizes: dict[str, int] = {}
    for name, size in pairs:
        if isinstance(size, str) and re.fullmatch(r"\s*[-+]?\d+\s*", size):
            size = int(size)
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            problems.append(
                f"The size of mesh axis {name!r} is {size!r}, not a whole number. {_MESH_FORM}"
            )
        elif size < 1:
            problems.append(f"The size of mesh axis {name!r} is {size}; it must be at least 1.")
        elif "+" in name:
            problems.append(
                f"Mesh axis {name!r} has a '+' in its name, which joins axes in a rule. Rename it."
            )
        elif name in sizes:
            problems.append(f"The mesh shape names axis {name!r} twice. Rename or drop one.")
        else:
            sizes[name] = int(size)
    mesh = Mesh(tuple(sizes.items()))
    if mesh.size > MAX_MESH_SIZE:
        problems.append(
            f"Mesh '{mesh}' has {mesh.size:,} devices; the most is {MAX_MESH_SIZE:,}. "
            "An axis's size counts devices, not the length of a dimension."
        )
    return mesh


def _read_rules(
    pairs: Iterable[tuple[str, Any]], axes: Sequence[str], problems: list[str]
) -> Iterable[tuple[str, str]]:
    rules: dict[str, str] = {}
    for name, target in pairs:
        is_list = isinstance(target, list | tuple)
        text = axes_text(read_axes(axes_text(map(str, target)) if is_list else str(target)))
        if problem := _fault_of_rule(name, text, axes):
            problems.append(f"Rule '{name}:{text}' {problem}")
        elif rules.setdefault(name, text) != text:
            both = axes_text(dict.fromkeys(read_axes(f"{rules[name]}+{text}")))
            problems.append(
                f"Rules '{name}:{rules[name]}' and '{name}:{text}' split one dimension in two "
                f"ways. Keep one, or write '{name}:{both}' to split it over all those axes."
            )
    return rules.items()


def _fault_of_rule(name: str, text: str, axes: Sequence[str]) -> str | None:
    named = read_axes(text)
    for axis in named:
        if not axis:
            return f"lacks an axis. Put '+' only between axes, as in '{name}:rows+cols'."
        if axis not in axes:
            if not axes:
                advice = f" The mesh shape has no axes; give one, such as '{axis}:2'."
            elif name in axes:
                advice = f" The dimension comes first: did you mean '{axis}:{name}'?"
            else:
                advice = f"{suggest(axis, axes)} The mesh's axes are: {', '.join(axes)}."
            return f"names an unknown mesh axis {axis!r}.{advice}"
        if axis == STAGE_AXIS:
            return (
                "names the pipeline axis, which cuts the model into stages and splits no "
                "dimension. Drop the rule, or give the axis another name."
            )
        if named.count(axis) > 1:
            return f"names mesh axis {axis!r} twice. Drop one."
    return None
