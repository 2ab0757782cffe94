"""Translates a Mesh TensorFlow graph into a whole program, one table entry for each operation."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.history import line_at
from meshipu.ir import ops
from meshipu.ir.algebra import Algebra
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Origin, Phase
from meshipu.ir.program import Program
from meshipu.ir.symbols import SymbolTable
from meshipu.ir.types import Dim, Dims, DType, Symbol, Value
from meshipu.named.graph import all_operations, feeding_assignments
from meshipu.named.origins import origins_of
from meshipu.named.slicewise import Formulas
from meshipu.runtime.host_ops import needs_of

Translator = Callable[["Translation", Any], Value | Sequence[Value]]


def dim_of(dimension: Any) -> Dim:
    return Dim(dimension.name, int(dimension.size))


def dims_of(tensor: Any) -> Dims:
    return _dims(tuple(tensor.shape.dims))


@functools.lru_cache(maxsize=4096)
def _dims(dimensions: tuple[Any, ...]) -> Dims:
    return tuple(map(dim_of, dimensions))


def dtype_of(dtype: Any) -> DType:
    return DType.named(dtype.base_dtype.name)


class Translated(NamedTuple):
    """A whole program, and what its parts stand for in the Mesh TensorFlow graph.

    Attributes:
        positions: Where each tensor, and each assignment, is among the program's results.
        assignments: Those outside of loops.
        variables: The symbol of each variable.
        summaries: The tensor of each `mtf.scalar_summary`.
    """

    program: Program
    symbols: SymbolTable
    positions: Mapping[Any, int]
    assignments: Sequence[Any]
    variables: Mapping[Any, Symbol]
    summaries: Mapping[str, Any]


class Translation(Algebra):
    """Builds the whole program of some operations of a graph.

    Attributes:
        values: The value of each mtf tensor. It lacks dimensions along which it is constant.
        variables: The symbol of each variable.
        current: Its value, after the assignments in `followed`, which `mtf.depend` has ordered.
        writes: For each assignment outside of loops, the token of its `Write` instruction.
        counters: The iteration counts of the loops around the operation at hand.
        tallies: For each summary inside a loop, the sum of its values and their number.
    """

    def __init__(
        self, graph: Any, operations: Sequence[Any], impl: Any, table: Mapping[type, Translator]
    ) -> None:
        super().__init__()
        self.impl, self.formulas, self._table = impl, Formulas(), table
        self.values: dict[Any, Value] = {}
        self.symbols, self.variables = SymbolTable(), dict[Any, Symbol]()
        self.current: dict[Any, Value] = {}
        self.followed: set[Any] = set()
        self.writes: dict[Any, Value] = {}
        self.counters: list[Value] = []
        self.summaries: dict[str, Any] = {}
        self.tallies: dict[Any, tuple[Value, Value]] = {}
        self._training = feeding_assignments(graph.operations)
        draws = [
            op for op in all_operations(graph.operations) if isinstance(op, mtf.RandomOperation)
        ]
        self._ordinals = {op: ordinal for ordinal, op in enumerate(draws)}
        self._keys: dict[bool, Value] = {}
        self._imports: dict[Any, Value] = {}
        self._origins, self._boundaries = origins_of(graph, operations)
        self.add(operations)

    def finish(self, tensors: Iterable[Any]) -> Translated:
        """Closes the program. Its results are every assignment, and these tensors."""
        results = dict(self.writes)
        for x in tensors:
            self.origin = self.origin_of(x.operation)._replace(phase=Phase.OUTPUT)
            results[x] = self.full(x)
        program = Program(
            tuple(self.instructions), tuple(results.values()), boundaries=tuple(self._boundaries)
        )
        positions = {x: position for position, x in enumerate(results)}
        return Translated(
            program, self.symbols, positions, list(self.writes), self.variables, self.summaries
        )

    def origin_of(self, op: Any) -> Origin:
        return self._origins.get(op.name) or Origin(op.name, line=line_at(op))

    def add(self, operations: Iterable[Any]) -> None:
        for op in operations:
            self.origin = self.origin_of(op)
            # A subclass that lowers itself means something else than its base class.
            owner = next(c for c in type(op).__mro__ if c in self._table or "lower" in vars(c))
            try:
                results = self._table.get(owner, self._table[mtf.Operation])(self, op)
            except UserError as error:
                error.at(self.origin_of(op).line)
                raise
            results = [results] if isinstance(results, Value) else results
            self.values.update(zip(op.outputs, results, strict=True))

    def value(self, tensor: Any) -> Value:
        if tensor not in self.values:
            raise UserError(
                f"Operation {self.origin.name!r} uses {tensor.name!r}, which belongs to "
                "another mesh, another graph or the inside of a loop, or was made after the "
                "lowering."
            )
        return self.values[tensor]

    def operands(self, op: Any) -> list[Value]:
        return [self.value(x) for x in op.inputs]

    def full(self, tensor: Any) -> Value:
        """The value of `tensor`, with all its dimensions in its own order."""
        return self.arrange(self.value(tensor), dims_of(tensor))

    def outer(self, x: Any, dtype: Any, dims: Dims = ()) -> Value:
        """Brings in a number or a TensorFlow tensor."""
        if not tf.is_tensor(x) and not hasattr(x, "__tf_tensor__") and np.ndim(x) == 0:
            return self.literal(np.asarray(x).item(), dtype_of(dtype))
        x = tf.convert_to_tensor(x, dtype_hint=dtype)
        if (
            not dims
            and (not tf.is_symbolic_tensor(x) or x.op.type == "Const")
            and x.dtype.is_numeric
        ):
            return self.outer(tf.get_static_value(x).reshape(()), dtype)
        key = (x.ref(), dims)
        if key not in self._imports:
            op = ops.Input(self.symbols.add(self.origin.name, x), needs_of(x))
            self._imports[key] = self.source(op, dims, dtype_of(x.dtype))
        return self.cast(self._imports[key], dtype_of(dtype))

    def random_key(self, op: Any, seed: int | None) -> Value:
        """A key from the run, the operation's ordinal or own seed, and the loops around it."""
        trains = op in self._training
        if trains not in self._keys:
            step = tf.train.get_global_step()
            step = tf.cast(0 if step is None else tf.convert_to_tensor(step), tf.int64)
            source = ops.Key(trains, self.symbols.add("global_step", step))
            self._keys[trains] = self.source(source, (), DType.UINT64)
        # Ordinals and seeds take turns among the integers, so that they never collide.
        identity = 2 * self._ordinals[op] if seed is None else (2 * seed + 1) % 2**63
        key = self._keys[trains]
        for number in (self.literal(identity, DType.INT64), *self.counters):
            key = self.map(Fn.FOLD_KEY, key, number)
        return key
