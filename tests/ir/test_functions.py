"""Every element-wise function computes the same in the interpreter as on TensorFlow."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.kernels import emit_kernel
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn, Result
from meshipu.ir.instruction import Instruction
from meshipu.ir.interpreter import Interpreter
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, DType, Value, union
from meshipu.ir.verifier import verify

FLOATS = np.r_[
    np.random.default_rng(0).normal(size=12) * 2, 0.0, -0.0, 1, 0.5, -2.5, np.inf, -np.inf, np.nan
]
INTEGERS = np.array([-7, -2, 1, 3, 12])
BOOLS = np.array([False, True])
KEY = np.uint64(0xFEDCBA9876543210)
# A few steps of each type. Two libraries do not round alike.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}
ALSO_ON_INTEGERS = {
    *(Fn.ABS, Fn.NEG, Fn.RELU, Fn.ROUND, Fn.SIGN, Fn.SQUARE, Fn.ADD, Fn.SUB, Fn.MUL),
    *(Fn.FLOOR_DIV, Fn.FLOOR_MOD, Fn.MAXIMUM, Fn.MINIMUM, Fn.SQUARED_DIFFERENCE),
    *(Fn.EQUAL, Fn.GREATER, Fn.GREATER_EQUAL, Fn.LESS, Fn.LESS_EQUAL, Fn.NOT_EQUAL),
}


def examples(fn):
    """Yields parameters, operands and the result's type."""
    floats = [FLOATS.astype(dtype) for dtype in ("float32", "float64")]
    integers = [INTEGERS.astype(dtype) for dtype in ("int32", "int64")]
    if fn == Fn.ERF:  # TensorFlow's kernel for float64 makes NaN of an infinity.
        floats[1] = FLOATS[~np.isinf(FLOATS)]
    if fn.is_random:
        # The second tensor has more entries than 32 bits can count.
        for sizes in ((5, 7), (2**20, 2**20)):
            for dtype in ["int64"] if fn == Fn.RANDOM_INTEGER else TOLERANCES:
                yield sizes, [KEY, *(np.arange(n, dtype="int32") for n in (5, 7))], dtype
    elif fn == Fn.FOLD_KEY:
        yield from (((), [KEY, x], "uint64") for x in integers)
    elif fn == Fn.SORT_KEY:
        narrow = [floats[0], FLOATS.astype("bfloat16"), integers[0]]
        yield from (((), [x], "int32") for x in narrow)
        yield from (((), [x], "int64") for x in (floats[1], INTEGERS.astype("uint64")))
    elif fn == Fn.CAST:
        for x in (floats[0][np.isfinite(FLOATS)], integers[1], BOOLS):
            yield from (((), [x], dtype) for dtype in ("bool", "int32", *TOLERANCES))
    elif fn == Fn.SELECT:
        yield (), [BOOLS, floats[0], -floats[0]], "float32"
    elif fn.label.startswith("logical"):
        yield (), [BOOLS] * fn.arity, "bool"
    else:
        parameters = (0.25,) if fn.label.startswith("leaky") else ()
        for x in floats + integers * (fn in ALSO_ON_INTEGERS):
            yield parameters, [x] * fn.arity, "bool" if fn.result == Result.BOOL else x.dtype.name


def as_program(fn, parameters, operands, dtype):
    """Each operand gets a dimension of its own, so that every entry meets every other."""
    dims = [tuple(Dim(f"d{i}", size) for size in x.shape) for i, x in enumerate(operands)]
    if fn.label.endswith("_grad"):  # TensorFlow does not broadcast their operands.
        dims, operands = [union(*dims)] * 2, np.meshgrid(*operands, indexing="ij")
    inputs = tuple(Value(own, DType(x.dtype.name)) for own, x in zip(dims, operands))
    outputs = (Value(union(*dims), DType(dtype)),)
    instruction = Instruction(ops.Map(fn, parameters), inputs, outputs)
    return Program((instruction,), outputs, inputs), operands


@pytest.mark.parametrize("fn", Fn, ids=lambda fn: fn.label)
def test_a_function_gives_the_same_values_on_tensorflow(fn):
    for example in examples(fn):
        program, operands = as_program(fn, *example)
        verify(program)
        ((expected,),) = Interpreter(program, {}).slices(*([x] for x in operands))
        (instruction,) = program.instructions
        with tf.Graph().as_default(), tf.Session() as session:
            tensors = [tf.placeholder(x.dtype, x.shape) for x in operands]
            result = emit_kernel(instruction, instruction.op, tensors, None, compiled=False)
            actual = session.run(result, dict(zip(tensors, operands)))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if tolerance := TOLERANCES.get(actual.dtype.name):
            pair = actual.astype(float), expected.astype(float)
            np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(actual, expected)
