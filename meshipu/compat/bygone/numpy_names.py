"""NumPy 1's second names for things, which programs of its time use."""

import math

import numpy as np

from meshipu.compat.patching import Undo, supply, together

_SYNONYMS = {
    **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), np.inf),
    **dict.fromkeys(("NAN", "NaN"), np.nan),
    "NINF": -np.inf,
    **{kind.__name__: kind for kind in (complex, float, int, object, str)},
    "complex_": np.complex128,
    "float_": np.float64,
    "string_": np.bytes_,
    "unicode_": np.str_,
    "alltrue": np.all,
    "asscalar": lambda a: a.item(),
    "cumproduct": np.cumprod,
    "math": math,
    "product": np.prod,
    "round_": np.round,
    "sometrue": np.any,
    "trapz": np.trapezoid,
}


def put_back() -> Undo:
    return together(*(supply(np, name, value) for name, value in _SYNONYMS.items()))
