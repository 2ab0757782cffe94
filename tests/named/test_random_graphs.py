"""Random graphs under random meshes and layouts give the values and gradients of an oracle."""

import pytest

from meshipu import mtf
from tests.engine.rewriting import rewriting
from tests.named import compound_kinds  # noqa: F401  (Registers its kinds.)
from tests.named.operation_kinds import KINDS
from tests.named.random_graphs import Case, error_of

# The last is a strided pointwise convolution, whose filter gradient oneDNN gets wrong.
QUICK = [*range(2 * len(KINDS)), 691]
FULL = [seed for seed in range(2000) if seed not in QUICK]


def departures(seed, every_step=False):
    """Returns a line for each value that is off: the results, or else every step's value."""
    case = Case(seed, KINDS)
    values = case.values if every_step else case.results
    found = case.run(values)
    if case.is_random:
        twin = Case(seed, KINDS)
        expected = twin.run(twin.values if every_step else twin.results, one_device=True)
    else:
        expected = [v.expected for v in values] + list(case.final_variables.values())
    for value, array in zip(values, found):
        assert array.dtype == value.dtype.as_numpy_dtype, value.label
    labels = [v.label for v in values] + [v.name for v in case.final_variables]
    errors = [error_of(*pair, case) for pair in zip(found, expected, strict=True)]
    return [f"{label}: {e:.3g} times the tolerance" for label, e in zip(labels, errors) if e > 1]


@pytest.mark.conformance
@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(s, marks=pytest.mark.full) for s in FULL)])
def test_values_and_gradients_match_the_oracle(seed):
    try:
        wrong = departures(seed)
    except Exception as error:
        error.add_note(str(Case(seed, KINDS)))
        raise
    if wrong:
        first = departures(seed, every_step=True)[:1]
        pytest.fail("\n".join([str(Case(seed, KINDS)), "Results:", *wrong, "First step:", *first]))


@pytest.mark.parametrize(
    "seed", [*range(len(KINDS)), *(pytest.param(s, marks=pytest.mark.full) for s in FULL[:400])]
)
def test_so_do_those_in_lanes_and_tiles(seed):
    with rewriting(count=2 + seed % 2, tile=8, fuse=seed % 8 == 0, seed=seed):
        test_values_and_gradients_match_the_oracle(seed)


def subclasses(base):
    return {base}.union(*map(subclasses, base.__subclasses__()))


def test_the_quick_cases_cover_every_operation_class():
    shipped = {
        cls
        for cls in subclasses(mtf.Operation) - {mtf.Operation}
        if cls.__module__.startswith(("mesh_tensorflow.", "meshipu."))
    }
    built = {type(op) for seed in QUICK for op in Case(seed, KINDS).operations()}
    # test_layouts_agree.py has a test for each of these two.
    assert shipped - built == {mtf.StackedVariable, mtf.ImportLaidOutTensorOperation}
