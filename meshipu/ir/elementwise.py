"""The closed table of element-wise functions. `interpreter` defines what each one computes."""

import enum


class Result(enum.Enum):
    """How a function's result gets its type."""

    SAME = enum.auto()  # That of its last operand. The magnitude of a complex number is real.
    BOOL = enum.auto()
    GIVEN = enum.auto()  # Whichever the instruction's output has.


class Fn(enum.Enum):
    """A function whose result at each position depends only on its operands at that position.

    Attributes:
        arity: The number of its operands; None if that varies.
        cost: The time that one entry takes, in additions.
    """

    def __init__(
        self, label: str, arity: int | None, result: Result = Result.SAME, cost: int = 1
    ) -> None:
        self.label, self.arity, self.result, self.cost = label, arity, result, cost

    # Passes look functions up in sets all the time, and Enum's own hash is slow.
    __hash__ = object.__hash__

    ABS = "abs", 1
    ACOS = "acos", 1
    ACOSH = "acosh", 1
    ASIN = "asin", 1
    ASINH = "asinh", 1
    ATAN = "atan", 1
    ATANH = "atanh", 1
    CEIL = "ceil", 1
    COS = "cos", 1
    COSH = "cosh", 1
    ELU = "elu", 1
    ERF = "erf", 1, Result.SAME, 10
    ERFC = "erfc", 1
    EXP = "exp", 1, Result.SAME, 10
    EXPM1 = "expm1", 1
    FLOOR = "floor", 1
    LEAKY_RELU = "leaky_relu", 1
    LOG = "log", 1, Result.SAME, 10
    LOG1P = "log1p", 1, Result.SAME, 10
    NEG = "neg", 1
    RECIPROCAL = "reciprocal", 1
    RELU = "relu", 1
    RINT = "rint", 1
    ROUND = "round", 1
    RSQRT = "rsqrt", 1, Result.SAME, 4
    SELU = "selu", 1
    SIGMOID = "sigmoid", 1, Result.SAME, 10
    SIGN = "sign", 1
    SIN = "sin", 1
    SINH = "sinh", 1
    SOFTPLUS = "softplus", 1, Result.SAME, 10
    SOFTSIGN = "softsign", 1
    SQRT = "sqrt", 1, Result.SAME, 4
    SQUARE = "square", 1
    TAN = "tan", 1
    TANH = "tanh", 1, Result.SAME, 10

    ADD = "add", 2
    ATAN2 = "atan2", 2
    DIV_NO_NAN = "div_no_nan", 2
    DIVIDE = "divide", 2, Result.SAME, 4
    FLOOR_DIV = "floor_div", 2
    FLOOR_MOD = "floor_mod", 2
    MAXIMUM = "maximum", 2
    MINIMUM = "minimum", 2
    MUL = "mul", 2
    MUL_NO_NAN = "mul_no_nan", 2
    POW = "pow", 2, Result.SAME, 10
    SQUARED_DIFFERENCE = "squared_difference", 2
    SUB = "sub", 2
    XDIVY = "xdivy", 2
    XLOGY = "xlogy", 2

    # Each takes a function's result (or ReLU's argument) and that result's gradient, in the
    # order of TensorFlow's op of the same name.
    ELU_GRAD = "elu_grad", 2
    LEAKY_RELU_GRAD = "leaky_relu_grad", 2
    RECIPROCAL_GRAD = "reciprocal_grad", 2
    RELU_GRAD = "relu_grad", 2
    RSQRT_GRAD = "rsqrt_grad", 2
    SELU_GRAD = "selu_grad", 2
    SIGMOID_GRAD = "sigmoid_grad", 2
    SQRT_GRAD = "sqrt_grad", 2
    TANH_GRAD = "tanh_grad", 2

    IS_FINITE = "is_finite", 1, Result.BOOL
    IS_INF = "is_inf", 1, Result.BOOL
    IS_NAN = "is_nan", 1, Result.BOOL
    LOGICAL_NOT = "logical_not", 1, Result.BOOL
    EQUAL = "equal", 2, Result.BOOL
    GREATER = "greater", 2, Result.BOOL
    GREATER_EQUAL = "greater_equal", 2, Result.BOOL
    LESS = "less", 2, Result.BOOL
    LESS_EQUAL = "less_equal", 2, Result.BOOL
    LOGICAL_AND = "logical_and", 2, Result.BOOL
    LOGICAL_OR = "logical_or", 2, Result.BOOL
    NOT_EQUAL = "not_equal", 2, Result.BOOL

    SELECT = "select", 3
    CAST = "cast", 1, Result.GIVEN
    # Integers in the order of the operand, with NaN above everything and the two zeros equal.
    SORT_KEY = "sort_key", 1, Result.GIVEN

    # Derives a random key from another and an integer.
    FOLD_KEY = "fold_key", 2, Result.GIVEN
    # Each takes a key, and every entry's position along each dimension of the whole tensor.
    RANDOM_INTEGER = "random_integer", None, Result.GIVEN, 20
    RANDOM_NORMAL = "random_normal", None, Result.GIVEN, 20
    RANDOM_TRUNCATED_NORMAL = "random_truncated_normal", None, Result.GIVEN, 20
    RANDOM_UNIFORM = "random_uniform", None, Result.GIVEN, 20

    @property
    def is_random(self) -> bool:
        return self.arity is None


# On integers these fail for some right-hand sides.
INTEGER_DIVISIONS = frozenset({Fn.FLOOR_DIV, Fn.FLOOR_MOD, Fn.POW})
