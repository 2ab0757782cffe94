"""Users' own TensorFlow functions: opened up where they are element-wise, else called on slices."""

import contextlib
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import trace
from meshipu.errors import UserError
from meshipu.ir.algebra import Algebra
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType, Value
from meshipu.lines import line_of
from meshipu.runtime.elementwise import FUNCTIONS
from meshipu.runtime.functions import Tensor
from meshipu.runtime.host_ops import ancestors

# On the scalars with which gradients are traced, these change nothing.
_SHAPE_OPS = frozenset({"BroadcastTo", "Reshape", "Sum"})


class _Term(NamedTuple):
    """One function of a formula, or with None a constant, which is its parameter.

    Operands count the arguments first, then the terms before.
    """

    fn: Fn | None
    operands: tuple[int, ...]
    dtype: DType
    parameters: tuple[Any, ...] = ()


class Formula(NamedTuple):
    """An element-wise function, as ops that the compiler can fuse and apply to padding."""

    terms: tuple[_Term, ...]
    results: tuple[int, ...]

    def apply(self, algebra: Algebra, arguments: Sequence[Value]) -> list[Value]:
        values = list(arguments)
        for fn, operands, dtype, parameters in self.terms:
            inputs = (values[i] for i in operands)
            if fn is None:
                values.append(algebra.literal(parameters[0], dtype))
            else:
                values.append(algebra.map(fn, *inputs, dtype=dtype, parameters=parameters))
        return [values[i] for i in self.results]


class Formulas:
    """Finds the formulas of functions, tracing each distinct function once."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Formula | None] = {}

    def of(self, function: Callable[..., Any], dtypes: Sequence[Any]) -> Formula | None:
        """The formula of a function, or None unless it is element-wise whatever the shapes."""
        return self._find((_identity(function), *dtypes), function, dtypes, None)

    def of_gradient(
        self, function: Callable[..., Any], dtypes: Sequence[Any], count: int
    ) -> Formula | None:
        """The same for its gradient: a function of `count` arguments and the results' gradients."""
        if self.of(function, dtypes[:count]) is None:
            return None
        key = ("gradient", _identity(function), *dtypes)
        return self._find(key, lambda *xs: _gradients(function, xs[:count], xs[count:]), dtypes, [])

    def _find(
        self, key: Hashable, function: Callable[..., Any], dtypes: Sequence[Any], shape: Any
    ) -> Formula | None:
        if key not in self._found:
            try:
                with _no_variables("formula"):
                    specs = [tf.TensorSpec(shape, dtype) for dtype in dtypes]
                    traced = trace(lambda *xs: tf.nest.flatten(function(*xs)), specs, "formula")
            except Exception:  # It needs real shapes. A true error recurs when it is given them.
                self._found[key] = None
            else:
                self._found[key] = _read_formula(traced, scalars=shape is not None)
        return self._found[key]


def _identity(function: Any) -> Hashable:
    """Equal for closures of one lambda over equal constants, such as `mtf.cast` makes."""
    is_lambda = isinstance(function, types.FunctionType) and function.__name__ == "<lambda>"
    if is_lambda and not (function.__defaults__ or function.__kwdefaults__):
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        if all(isinstance(cell, tf.DType | int | float) for cell in cells):
            return function.__code__, repr(cells), id(function.__globals__)
    return id(function)


def _read_formula(traced: Any, scalars: bool) -> Formula | None:
    if traced.external_captures or traced.control_outputs:
        return None
    numbers = {x.op: i for i, x in enumerate(traced.inputs)}
    terms: list[_Term] = []
    for op in ancestors(traced.outputs):
        fn = Fn.ADD if op.type == "AddN" and len(op.inputs) == 2 else FUNCTIONS.get(op.type)
        if op in numbers or len(op.outputs) != 1 or op.outputs[0].dtype.name not in list(DType):
            continue
        dtype = DType(op.outputs[0].dtype.name)
        value = tf.get_static_value(op.outputs[0]) if op.type in ("Const", "Fill") else None
        sizes = op.inputs[0].op if op.type == "Fill" else None
        if sizes is not None and sizes.type == "Shape" and sizes.inputs[0].op in numbers:
            value = tf.get_static_value(op.inputs[1])  # `tf.ones_like`, on an unknown shape.
        if op.type in ("Identity", "StopGradient") or (scalars and op.type in _SHAPE_OPS):
            if op.inputs[0].op in numbers:
                numbers[op] = numbers[op.inputs[0].op]
            continue
        if op.type in ("OnesLike", "ZerosLike"):
            terms.append(_Term(None, (), dtype, (int(op.type == "OnesLike"),)))
        elif value is not None and getattr(value, "shape", None) == ():
            terms.append(_Term(None, (), dtype, (value.item(),)))
        elif fn and all(x.op in numbers for x in op.inputs):
            slope = (op.get_attr("alpha"),) if fn in (Fn.LEAKY_RELU, Fn.LEAKY_RELU_GRAD) else ()
            terms.append(_Term(fn, tuple(numbers[x.op] for x in op.inputs), dtype, slope))
        else:
            continue
        numbers[op] = len(traced.inputs) + len(terms) - 1
    if not all(x.op in numbers for x in traced.outputs):
        return None
    return Formula(tuple(terms), tuple(numbers[x.op] for x in traced.outputs))


def _gradients(
    function: Callable[..., Any], xs: Sequence[Tensor], dys: Sequence[Tensor]
) -> list[Tensor]:
    pairs = [(y, dy) for y, dy in zip(tf.nest.flatten(function(*xs)), dys) if y.dtype.is_floating]
    found = tf.gradients([y for y, _ in pairs], list(xs), [dy for _, dy in pairs])
    return [
        tf.zeros_like(x) if dx is None else tf.convert_to_tensor(dx) for x, dx in zip(xs, found)
    ]


@contextlib.contextmanager
def _no_variables(name: str) -> Iterator[None]:
    def refuse(next_creator: Any, **options: Any) -> NoReturn:
        raise UserError(
            f"The function of operation {name!r} creates a TensorFlow variable, of which each "
            "device would have its own. Create it with mtf.get_variable and pass it as an input."
        )

    with tf.variable_creator_scope(refuse):
        yield


@dataclass(frozen=True)
class SliceFunction:
    """The kernel of a `Call` instruction: a user's function, or its gradient.

    A gradient takes the function's `arity` arguments, then the gradients of its results.
    """

    function: Callable[..., Any]
    arity: int

    def __hash__(self) -> int:
        return id(self.function)

    def __call__(self, instruction: Instruction, *operands: Tensor) -> list[Tensor]:
        try:
            return self._results(instruction, operands)
        except UserError as error:
            error.at(instruction.origin.line)
            raise
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The function of operation {instruction.origin.name!r} failed on slices of "
                f"{_describe(operands)}: {error}"
            ).at(line_of(error) or instruction.origin.line) from error

    def _results(self, instruction: Instruction, operands: Sequence[Tensor]) -> list[Tensor]:
        xs, dys = operands[: self.arity], operands[self.arity :]
        with _no_variables(instruction.origin.name):
            found = _gradients(self.function, xs, dys) if dys else self.function(*xs)
        draws = (
            op for op in tf.get_default_graph().get_operations() if "seed2" in op.node_def.attr
        )
        if dys and (draw := next(draws, None)):
            raise UserError(
                f"The gradient {instruction.origin.name!r} runs its function again, where "
                f"{draw.type} would draw other numbers. Draw them with mtf.random_uniform or "
                "mtf.dropout, and pass them in."
            )
        results = [
            tf.convert_to_tensor(x) for x in (found if isinstance(found, list | tuple) else [found])
        ]
        expected = [tf.TensorSpec(x.shape, x.dtype) for x in instruction.outputs]
        if len(results) != len(expected) or not all(
            map(tf.TensorSpec.is_compatible_with, expected, results)
        ):
            raise UserError(
                f"The function of operation {instruction.origin.name!r} returned "
                f"{_describe(results)}, but output_shape and output_dtype call for "
                f"{_describe(expected)} on each device."
            )
        return [tf.ensure_shape(x, want.shape) for x, want in zip(results, expected)]


def _describe(tensors: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype.name}{x.shape}" for x in tensors)
