"""Who competes, and the process that each one gets."""

import contextlib
import importlib.machinery
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import contest

# `make benchmark` installs the peers here, where TensorFlow does not find and import them.
_PEERS_FOLDER = str(Path(sys.prefix, "peers"))
PEERS = ("torch", "jax")
# What the caller has tuned reaches no contestant.
_SETTINGS = ("TF_", "MESHIPU_", "XLA_", "JAX_", "OMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "MALLOC_")


@dataclass(frozen=True)
class Entry:
    title: str
    engine: str
    environment: Mapping[str, str] = field(default_factory=dict)
    reference_only: bool = False

    @property
    def package(self) -> str:
        return self.engine.partition(".")[0]

    @property
    def installed(self) -> bool:
        if self.package not in PEERS:
            return True
        path = [_PEERS_FOLDER, *sys.path]
        return importlib.machinery.PathFinder.find_spec(self.package, path) is not None

    def launch(
        self, workload: str, runner: Sequence[str] = (), **options: Any
    ) -> contextlib.AbstractContextManager[contest.Worker]:
        """Starts `benchmarks.worker` with these flags, under the command `runner` if given."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}
        environment |= self.environment
        if self.package in PEERS:
            paths = [_PEERS_FOLDER, environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        flags = [f"--{k}={x if isinstance(x, str) else json.dumps(x)}" for k, x in options.items()]
        command = [*runner, "benchmarks.worker", self.engine, workload, *flags]
        return contest.launch(command, env=environment, cwd=Path(__file__).parents[1])


_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3"}
ENTRIES = {
    "stock": Entry("stock as shipped", "stock", _QUIET),
    "stock-onednn": Entry("stock, oneDNN on", "stock", _QUIET | {"TF_ENABLE_ONEDNN_OPTS": "1"}),
    "meshipu": Entry("meshipu", "meshipu"),
    "xla": Entry("meshipu, xla back end", "xla"),
    "no-rewrites": Entry(
        "meshipu, rewrites off", "meshipu", {"MESHIPU_REWRITES": "0"}, reference_only=True
    ),
    # As in a program of one's own. TensorFlow reads an empty value as no choice.
    "no-onednn": Entry(
        "meshipu, oneDNN as shipped", "meshipu", {"TF_ENABLE_ONEDNN_OPTS": ""}, reference_only=True
    ),
    "torch": Entry("PyTorch eager", "torch"),
    "torch.compile": Entry("torch.compile", "torch.compile"),
    "jax": Entry("JAX jit", "jax"),
    "floor": Entry("matrix products alone", "floor"),
}
