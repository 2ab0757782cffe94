"""Prints tensors whole, and their gradients."""

from collections.abc import Sequence
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError, check_count


class _PrintWithGradient(mtf.PrintOperation):
    def gradient(self, grad_ys: Sequence[Any]) -> list[Any]:
        (x,), (dy,) = self.inputs, grad_ys
        dy = dy if dy.shape == x.shape else mtf.einsum([dy], x.shape)
        message = f"Gradient of {self._message or x.operation.name}"
        return list(mtf.PrintOperation(dy, [dy], message, **self._kwargs).outputs)


def print_values(
    x: Any,
    data: Any = None,
    message: str = "",
    *,
    gradient: bool = False,
    summarize: int | None = None,
    first_n: int | None = None,
    name: str | None = None,
) -> Any:
    """Returns `x`, and prints to stderr whenever that result is computed.

    Args:
        x: The tensor to pass on.
        data: The tensors to print, by default `x`. A string here is the message.
        message: By default the model's file and line.
        gradient: Whether to print the gradient of `x` too.
        summarize: The entries to show at each end of each dimension; -1 for all. By default a
            tensor of more than 1000 entries shows 3.
        first_n: The most times to print.
        name: The operation's.
    """
    if isinstance(data, str) and not message:
        data, message = None, data
    data = [x] if data is None else list(data) if isinstance(data, list | tuple) else [data]
    for shown in (x, *data):
        if not isinstance(shown, mtf.Tensor):
            raise UserError(f"mtf.Print prints mtf tensors, not {shown!r}. Put text in `message`.")
    counts = {"summarize": summarize, "first_n": first_n}
    options = {key: check_count(key, n, least=-1) for key, n in counts.items() if n is not None}
    kind = _PrintWithGradient if gradient else mtf.PrintOperation
    return kind(x, data, message, name, **options).outputs[0]
