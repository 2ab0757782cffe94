"""Moves the entries of a variable out of one of Hugging Face's tensors, and back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshipu.errors import UserError
from meshipu.pretrained.hub import CONFIG, Tensors, refuse

Dims = Mapping[str, int]

# TensorFlow reads a stored block whole, so a device's slice is cut from no more than one of these.
BLOCK_ENTRIES = 2**22
_HEAD = "lm_head.weight"
# Older files hold the causal mask, or the rotary frequencies. Both follow from the config.
_SPARE = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


@dataclass(frozen=True)
class Weight:
    """One of our variables, and the entries of one of their tensors that fill it.

    Attributes:
        dims: The names and sizes of the variable's dimensions.
        source: The tensor's name.
        source_shape: The tensor's shape: a vector's or a matrix's.
        first_column: Where the variable starts on the tensor's last axis.
        axis: The dimension that comes first in the tensor. Those before it come last there.
    """

    dims: Dims
    source: str
    source_shape: tuple[int, ...]
    first_column: int = 0
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dims.values())

    def blocks(self, tensors: Tensors) -> Iterator[tuple[list[int], np.ndarray]]:
        """Reads the variable in the order of its file. Yields where each box starts, and it."""
        size, *rest = (self.shape[at] for at in self._order)
        *matrix, _ = self.source_shape
        columns = size * math.prod(rest) // math.prod(matrix)
        across = slice(self.first_column, self.first_column + columns)
        step = max(1, BLOCK_ENTRIES // math.prod(rest)) if matrix else size
        for start in range(0, size, step):
            stop = min(start + step, size)
            down = [slice(start * rows // size, stop * rows // size) for rows in matrix]
            block = tensors.read(self.source, (*down, across)).reshape(stop - start, *rest)
            starts = [start * (at == self.axis) for at in range(block.ndim)]
            yield starts, block.transpose(np.argsort(self._order))

    def fill(self, tensor: np.ndarray, value: np.ndarray) -> None:
        """Puts the whole variable in its place in the tensor."""
        columns = value.transpose(self._order).reshape(*self.source_shape[:-1], -1)
        tensor[..., self.first_column : self.first_column + columns.shape[-1]] = columns

    @property
    def _order(self) -> list[int]:
        return [*range(self.axis, len(self.dims)), *range(self.axis)]


def table(source: str, dims: Dims) -> Weight:
    """A variable that has the shape of its tensor."""
    return Weight(dims, source, tuple(dims.values()))


def linear(
    ours: Sequence[str],
    theirs: str,
    inputs: Dims,
    outputs: Dims,
    bias: bool = True,
    transposed: bool = False,
) -> Iterator[tuple[str, Weight]]:
    """Their layer may be several of ours side by side, or one with its outputs first."""
    rows, columns = math.prod(inputs.values()), math.prod(outputs.values())
    total = columns * len(ours)
    shape, axis = ((total, rows), len(inputs)) if transposed else ((rows, total), 0)
    for name, first in zip(ours, range(0, total, columns)):
        yield (
            f"{name}/kernel",
            Weight({**inputs, **outputs}, f"{theirs}.weight", shape, first, axis),
        )
        if bias:
            yield f"{name}/bias", Weight(outputs, f"{theirs}.bias", (total,), first)


def match(variables: Mapping[str, Weight], tensors: Tensors, name: str) -> dict[str, Weight]:
    """Returns where `tensors` have each variable, or lists how they differ from the config."""
    found = dict(variables)
    # A tied table may be stored under either of its names, or both.
    embedding = found["embedding"]
    head = replace(embedding, source=_HEAD)
    if _HEAD in tensors.shapes and "output" not in found:
        found["head" if embedding.source in tensors.shapes else "embedding"] = head
    expected = {weight.source: weight.source_shape for weight in found.values()}
    problems = [
        f"missing: {source} {list(shape)}."
        if source not in tensors.shapes
        else f"misshapen: {source} is {list(tensors.shapes[source])}, not {list(shape)}."
        for source, shape in expected.items()
        if tensors.shapes.get(source) != shape
    ]
    problems += [
        f"extra: {source} {list(shape)}."
        for source, shape in tensors.shapes.items()
        if source not in expected and not source.endswith(_SPARE)
    ]
    refuse(f"The weights of {name} are not those of the model in its {CONFIG}", problems)
    if found.pop("head", None):
        pairs = zip(embedding.blocks(tensors), head.blocks(tensors))
        if not all(np.array_equal(first, second) for (_, first), (_, second) in pairs):
            raise UserError(
                f"{_HEAD} of {name} differs from {embedding.source}, so its output layer is not "
                f"tied to its embedding, as its {CONFIG} has it (tie_word_embeddings)."
            )
    return found
