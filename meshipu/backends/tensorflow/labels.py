"""Lets a trace say which of the user's operations each kernel belongs to.

Ordinary op names cannot: TensorFlow numbers repeated names in the same way as Mesh TensorFlow
does, and layers that are alike share one function, which has the names of the first.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction

_SCOPE = re.compile(r"label\.(\d+)\.")


class Label(NamedTuple):
    """An instruction's kind and origin. A fused one lists the origins of all its members."""

    kind: type[ops.AnyOp]
    operation: str
    members: tuple[str, ...]


class Labels:
    """Gives each instruction a numbered name scope, and finds it again in an op's name."""

    def __init__(self) -> None:
        self._numbers: dict[Label, int] = {}
        self._labels: list[Label] = []

    def scope(self, instruction: Instruction) -> str:
        body = instruction.op.body if isinstance(instruction.op, ops.Fused) else ()
        members = tuple(dict.fromkeys(member.origin.name for member in body))
        label = Label(type(instruction.op), instruction.origin.name, members)
        if label not in self._numbers:
            self._numbers[label] = len(self._labels)
            self._labels.append(label)
        return f"label.{self._numbers[label]}."

    def find(self, op_name: str) -> Label | None:
        """The innermost instruction that the op was made for."""
        numbers = _SCOPE.findall(op_name)
        return self._labels[int(numbers[-1])] if numbers else None


_current: ContextVar[Labels | None] = ContextVar("labels", default=None)


@contextlib.contextmanager
def labelling() -> Iterator[Labels]:
    """Labels the programs that are emitted meanwhile. They take longer to build, and run alike."""
    labels = Labels()
    token = _current.set(labels)
    try:
        yield labels
    finally:
        _current.reset(token)


def label_scope(instruction: Instruction) -> str | None:
    """The instruction's name scope, if programs are being labelled."""
    labels = _current.get()
    return labels.scope(instruction) if labels else None


def label_key(group: ops.Group) -> tuple[str | None, ...]:
    """Differs for groups that may not share a function. A compiled block has no ops to name."""
    is_wanted = _current.get() and isinstance(group, ops.Function)
    return tuple(map(label_scope, group.body)) if is_wanted else ()
