"""The table of corrections: each entry is installed everywhere, and is needed by a test."""

import sys

import pytest

from meshipu.named import corrections
from meshipu.named.corrections.table import CORRECTIONS
from tests.named import (  # noqa: F401  (They register their tests.)
    test_absent_dimensions,
    test_corrected_decoding,
    test_corrected_interface,
    test_corrected_values,
    test_indices,
    test_mistakes,
    test_precision,
    test_printing,
)
from tests.named.running import TESTS_OF_CORRECTIONS


def test_no_namespace_keeps_a_stock_function_even_after_applying_twice():
    corrections.apply()
    replaced = {id(correction.original) for correction in CORRECTIONS}
    stale = [
        f"{module_name}.{name}"
        for module_name, module in list(sys.modules.items())
        if module_name.split(".")[0] == "mesh_tensorflow"
        for name, value in vars(module).items()
        if id(value) in replaced
    ]
    assert not stale


@pytest.mark.parametrize("correction", CORRECTIONS, ids=lambda correction: correction.target)
def test_a_test_fails_without_the_correction(correction):
    test = TESTS_OF_CORRECTIONS[correction.target]
    correction.install(correction.original)
    try:
        with pytest.raises((Exception, pytest.fail.Exception)):
            test()
    finally:
        corrections.apply()
