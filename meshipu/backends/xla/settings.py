"""What XLA is told, so that results are as defined and compiled programs are kept."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

_CACHE_BYTES = 2**32
_BUCKET_BYTES = 2**25
_FOREVER = 2**30


def compiler_options(platform: str) -> dict[str, Any]:
    # Otherwise a value keeps more bits than its type has wherever it happens to be fused.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if platform == "gpu":
        # Sums in a fixed order, and no kernel chosen by timing it: a resumed run rounds alike.
        options["xla_gpu_deterministic_ops"] = True
        # Collectives run beside the work that does not need them. A bucket waits for its last
        # member, so it must not hold a whole model's gradients.
        options["xla_gpu_enable_latency_hiding_scheduler"] = True
        for kind in ("all_gather", "all_reduce", "reduce_scatter"):
            options[f"xla_gpu_{kind}_combine_threshold_bytes"] = _BUCKET_BYTES
        # A host would wait for the others to compile the same, but each has its stages and cache.
        options["xla_gpu_shard_autotuning"] = False
    if platform == "cpu":
        # XLA would abort the process if a device came 40 seconds late, as after Ctrl-Z.
        options["xla_cpu_collective_call_terminate_timeout_seconds"] = _FOREVER
        # Its usual order takes all that is ready first, and it would drop the gates before that.
        # Then neither recomputation nor gathering weights late would save any memory.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options


@contextlib.contextmanager
def lowering() -> Iterator[None]:
    """Allows 64-bit types, and keeps this machine's paths out of what is lowered meanwhile."""
    name = "jax_traceback_in_locations_limit"
    before = jax.config.values[name]
    jax.config.update(name, 0)
    try:
        with jax.enable_x64():
            yield
    finally:
        jax.config.update(name, before)


def portable(function: Callable[..., Any], *types: Any) -> jax.export.Exported:
    """Exports a function that holds nothing special to a CPU, so that any device may run it."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    jitted = jax.jit(function, keep_unused=True)
    with lowering():
        exported = jax.export.export(jitted, platforms=["cpu"], disabled_checks=anywhere)(*types)
    # What TensorFlow has compiled names its source files.
    with mlir.make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        age = stablehlo.StablehloCompatibilityRequirement.WEEK_12
        version = stablehlo.get_version_from_compatibility_requirement(age)
        stripped = stablehlo.serialize_portable_artifact(module, version)
    return dataclasses.replace(exported, mlir_module_serialized=stripped)


@functools.cache
def keep_compiled_programs() -> None:
    """Has JAX cache on disk, unless the user has said where, or the folder cannot be made."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshipu", "xla")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # Whoever writes here can run code.
    except OSError:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if jax.config.values["jax_compilation_cache_max_size"] < 0:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def meet_cpus_at(address: str) -> None:
    """Has Gloo, which joins the CPUs of several hosts, listen where the others can reach it.

    By itself it takes the address of the host's name, which is often a loopback one. JAX has no
    public setting for that.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def client() -> Any:
        peers = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(peers, hostname=address))

    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
