"""Programs as StableHLO: a model for others to run, or a step for devices that are not here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from meshipu.backends.xla import random, settings, sites
from meshipu.backends.xla.kernels import cast
from meshipu.backends.xla.step import Step
from meshipu.backends.xla.tracing import Scope, Tracer
from meshipu.ir import ops
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program, every_instruction, needed
from meshipu.ir.types import Symbol

# JAX's name for each kind of device when it lowers, and when it runs.
PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}


def lower(program: Program, symbols: Mapping[Symbol, Any], platform: str) -> list[Any]:
    """A `jax.export.Exported` for each function of a step. It needs no devices."""
    mesh = program.mesh or Mesh()
    step = Step(program, sites.of_stages(mesh, range(mesh.size), PLATFORMS[platform]), symbols)
    return [function.exported(platform) for function in step.functions]


def export_function(
    program: Program,
    symbols: Mapping[Symbol, Any],
    prepare: bytes,
    inputs: Sequence[Symbol],
    features: Sequence[str],
    names: Mapping[Symbol, str],
    weights: Mapping[str, np.ndarray],
    results: Iterable[str],
) -> tuple[Any, dict[str, Any]]:
    """Exports `f(weights, features)`, which takes a seed too if it draws. Each is a dict by name.

    It cannot raise an error, so after an index that is out of range all floats are NaN, and all
    integers their lowest.

    Args:
        program: A local program for one device.
        prepare: An exported function of the `features`, in that order, that gives the `inputs`.
        names: Those of the variables among the `weights`.
        results: A name for each of the program's.

    Returns:
        The function, and the names and types of its flat arguments and results.
    """
    instructions = needed(program.instructions, program.results)
    before = jax.export.deserialize(bytearray(prepare))
    checks = [x.op for x in every_instruction(instructions) if isinstance(x.op, ops.CheckRange)]
    draws = any(isinstance(x.op, ops.Key) for x in instructions)

    def predict(weights: Any, given: Any, *seed: Array) -> dict[str, Array]:
        tracer = Tracer(sites.Site.of(Mesh(), [0], "any"), symbols, checks)
        fed = dict(zip(inputs, before.call(*(given[name] for name in features))))
        scope: Scope = {}
        for instruction in instructions:
            match op := instruction.op:
                case ops.Input():
                    scope[instruction.output] = fed[op.tensor].reshape(instruction.output.shape)
                case ops.Read():
                    for variable, x in zip(op.variables, instruction.outputs):
                        scope[x] = cast(weights[names[variable]], x.dtype)
                case ops.Key():
                    scope[instruction.output] = random.fold(jnp.uint64(0), *seed)
        tracer.run([x for x in instructions if x.outputs[0] not in scope], scope)
        found = (jnp.asarray(tracer.find(x, scope)) for x in program.results)
        return {name: _unless(tracer.fault[0] != 0, x) for name, x in zip(results, found)}

    arguments: dict[str, Any] = {
        "weights": weights,
        "features": dict(zip(features, before.in_avals)),
    }
    arguments |= {"seed": np.uint32(0)} if draws else {}
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), [*arguments.values()])
    exported = settings.portable(predict, *types)
    given = [y for name, x in zip(arguments, types) for y in _described(x, name)]
    made = _described(jax.tree.unflatten(exported.out_tree, exported.out_avals))
    return exported, {"arguments": given, "results": made}


def _unless(has_failed: Array, x: Array) -> Array:
    if x.dtype == bool:
        return x & ~has_failed
    is_integer = jnp.issubdtype(x.dtype, jnp.integer)
    return jnp.where(has_failed, x.dtype.type(jnp.iinfo(x.dtype).min if is_integer else np.nan), x)


def _described(tree: Any, *prefix: str) -> list[dict[str, Any]]:
    return [
        {"name": [*prefix, *(key.key for key in path)], "dtype": x.dtype.name, "shape": x.shape}
        for path, x in jax.tree.leaves_with_path(tree)
    ]
