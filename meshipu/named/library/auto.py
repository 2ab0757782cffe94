"""The search for a layout."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from google.protobuf import text_format

from meshipu.errors import UserError


def print_solution(stock: Callable[..., None]) -> Callable[..., None]:
    def mended(model: Any, solver: Any) -> None:
        from ortools.sat import cp_model_pb2

        message = text_format.Parse(str(model.Proto()), cp_model_pb2.CpModelProto())
        stock(SimpleNamespace(Proto=lambda: message), solver)

    return mended


def mesh_shapes(stock: Any) -> Callable[..., Iterator[list[int]]]:
    def mended(num_machines: int, max_mesh_shape_dimensions: int | None = None) -> Any:
        """Yields each way to arrange the machines in a mesh whose axes do not grow."""
        if num_machines < 1:
            raise UserError(f"num_machines must be at least 1, not {num_machines}.")
        for sizes in _factorings(num_machines, num_machines):
            if max_mesh_shape_dimensions is None or len(sizes) <= max_mesh_shape_dimensions:
                yield sizes or [1]

    return mended


def _factorings(number: int, largest: int) -> Iterator[list[int]]:
    if number == 1:
        yield []
    for factor in range(min(number, largest), 1, -1):
        if number % factor == 0:
            yield from ([factor, *rest] for rest in _factorings(number // factor, factor))
