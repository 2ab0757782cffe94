"""What XLA is told, so that results are as defined and compiled programs are kept."""

import functools
import os
from pathlib import Path
from typing import Any

import jax

_CACHE_BYTES = 2**32


def compiler_options(platform: str) -> dict[str, Any]:
    # Otherwise a value keeps more bits than its type has wherever it happens to be fused.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if platform == "gpu":
        # Sums in a fixed order, and no kernel chosen by timing it: a resumed run rounds alike.
        options["xla_gpu_deterministic_ops"] = True
    return options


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
