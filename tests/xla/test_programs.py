"""Local programs give the interpreter's results on XLA's devices, with no TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from meshipu.backends.xla import running, sites
from meshipu.backends.xla.kernels import emit_kernel
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.interpreter import Interpreter, interpret
from meshipu.ir.program import every_instruction
from meshipu.passes import PASSES
from tests.ir import random_programs, test_functions
from tests.ir.trials import _assert_close, _compile, for_random

OPTIMIZERS = [x for x in random_programs.OPTIMIZERS if x is not random_programs.own_mode]


def with_compiled_calls(program, symbols):
    """The one function that random programs call rolls the last dimension."""
    symbols = dict(symbols)
    calls = [x for x in every_instruction(program.instructions) if isinstance(x.op, ops.Call)]
    symbols |= {x.op.function: {} for x in calls}
    export = jax.export.export(jax.jit(lambda x: [jax.numpy.roll(x, 1, -1)]))
    for call in calls:
        with jax.enable_x64():
            exported = export(jax.ShapeDtypeStruct(call.output.shape, "float64"))
        symbols[call.op.function][sites.signature(call)] = exported.serialize()
    return symbols


# With fewer devices than the mesh has, some of its axes are folded, in whole or in part.
@pytest.mark.parametrize(("devices", "count"), [(8, 6), (2, 4)])
@pytest.mark.parametrize("effort", [1, pytest.param(25, marks=pytest.mark.full)])
@pytest.mark.timeout(1200)
def test_random_programs_give_the_interpreters_results(monkeypatch, devices, count, effort):
    def check(case):
        expected = interpret(case.program, case.symbols)
        program = _compile(PASSES, case.program, case.context)
        found = running.run(program, with_compiled_calls(program, case.symbols))
        _assert_close(found.results, expected.results)
        assert found.written.keys() == expected.written.keys()
        _assert_close([found.written[x] for x in expected.written], expected.written.values())
        return case.layers

    monkeypatch.setattr(jax, "device_count", lambda: devices)
    meshes = ("y:2,x:3", "x:4", *random_programs.MESHES)
    cases = random_programs.cases(optimizers=OPTIMIZERS, meshes=meshes)
    assert for_random(count * effort, check, cases)


@pytest.mark.parametrize("fn", Fn, ids=lambda fn: fn.label)
def test_a_function_gives_the_interpreters_values(fn):
    examples = [test_functions.as_program(fn, *x) for x in test_functions.examples(fn)]

    def compute(arguments):
        instructions = (program.instructions[0] for program, _ in examples)
        return [emit_kernel(x, x.op, *own) for x, own in zip(instructions, arguments)]

    with jax.enable_x64():
        results = jax.jit(compute)([operands for _, operands in examples])
    for (program, operands), result in zip(examples, map(np.asarray, results)):
        ((expected,),) = Interpreter(program, {}).slices(*([x] for x in operands))
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if tolerance := test_functions.TOLERANCES.get(result.dtype.name):
            pair = result.astype(float), expected.astype(float)
            np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(result, expected)


def test_the_back_end_loads_no_tensorflow():
    names = [x.stem for x in Path(running.__file__).parent.glob("[a-z]*.py")]
    imports = "".join(f"import meshipu.backends.xla.{name}; " for name in names)
    code = f"import sys; {imports}sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_second_process_finds_the_compiled_program_on_disk(tmp_path):
    code = (
        "import jax; from meshipu.backends.xla import host; host.Host(); "
        "jax.monitoring.register_event_listener(lambda event, **_: print(event)); "
        "jax.jit(lambda x: x * x)(2.0)"
    )
    environment = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", code]
    said = [subprocess.check_output(command, env=environment, timeout=120) for _ in range(2)]
    assert [b"cache_hits" in each for each in said] == [False, True]
    assert (tmp_path / "meshipu/xla").stat().st_mode & 0o077 == 0
