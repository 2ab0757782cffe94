"""One process's share of the variables and the steps, behind calls that take plain data."""

import contextlib
import gzip
import itertools
import json
import os
import socket
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshipu.backends.xla import arrays, settings
from meshipu.backends.xla.arrays import Held
from meshipu.backends.xla.sites import Declaration, Feeds, Site
from meshipu.backends.xla.step import Step
from meshipu.errors import UserError
from meshipu.ir.layout import Part
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol


class Uninitialized(UserError):
    """A variable is used before it has a value."""


@dataclass
class _Variable:
    """Parts wait on the host only until all of this host's are there, or until they are needed."""

    array: Held = None
    arrived: dict[Part, np.ndarray] = field(default_factory=dict)


class Host:
    """Its caller numbers the variables and the steps. Each *session* has variables of its own.

    Any thread may call. A step's old arrays are spent, so nothing reads while one starts.
    """

    def __init__(self) -> None:
        settings.keep_compiled_programs()
        self._lock = threading.Lock()
        self._declared: dict[int, Declaration] = {}
        self._steps: dict[int, tuple[Step, Mapping[Symbol, int]]] = {}
        self._sessions: dict[int, dict[int, _Variable]] = {}
        self._running: Sequence[Held] = ()

    def ask_for_cpus(self, count: int) -> None:
        """Sets the number of CPU devices, unless the user has, or JAX has started."""
        is_chosen = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        if jax.config.values["jax_num_cpu_devices"] < 0 and not is_chosen:
            with contextlib.suppress(RuntimeError):
                jax.config.update("jax_num_cpu_devices", count)

    def devices(self, platform: str | None = None) -> tuple[str, list[int]]:
        """Their kind, and the numbers of this host's among those of all hosts."""
        ranked, own = arrays.all_devices(platform), jax.local_devices(backend=platform)
        return own[0].platform, [number for number, x in enumerate(ranked) if x in own]

    def free_port(self) -> int:
        with socket.socket() as trial:
            trial.bind(("", 0))
            return int(trial.getsockname()[1])

    def join(
        self, coordinator: str, listen: str, hosts: Sequence[str], index: int, cpu_devices: int
    ) -> tuple[str, list[int]]:
        """Meets the other hosts, and returns its `devices`. The first listens at `listen`."""
        self.ask_for_cpus(cpu_devices)
        jax.distributed.initialize(
            coordinator,
            len(hosts),
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=listen,
        )
        settings.meet_cpus_at(hosts[index])
        return self.devices()

    def start_trace(self) -> None:
        self._traces = tempfile.TemporaryDirectory()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        jax.profiler.start_trace(self._traces.name, profiler_options=options)

    def stop_trace(self) -> list[dict[str, Any]]:
        """The events since `start_trace`, in Chrome's format."""
        jax.profiler.stop_trace()
        with self._traces as folder:
            (path,) = Path(folder).rglob("*.trace.json.gz")
            return list(json.loads(gzip.decompress(path.read_bytes()))["traceEvents"])

    def declare(self, number: int, declaration: Declaration) -> None:
        self._declared[number] = declaration

    def load(
        self,
        number: int,
        program: Program,
        sites: Sequence[Site],
        symbols: Mapping[Symbol, Any],
        variables: Mapping[Symbol, int],
    ) -> None:
        """Compiles a `Step`."""
        step = Step(program, sites, symbols)
        for function in step.functions:
            function.compile()
        self._steps[number] = step, variables

    def forget(self, *numbers: int) -> None:
        """Frees sessions, variables and steps."""
        tables: list[dict[int, Any]] = [self._sessions, self._declared, self._steps]
        for table, number in itertools.product([*tables, *self._sessions.values()], numbers):
            table.pop(number, None)

    def put(self, session: int, number: int, part: Part, entries: np.ndarray) -> None:
        with self._lock, jax.enable_x64():
            variable = self._sessions.setdefault(session, {}).setdefault(number, _Variable())
            variable.arrived[part] = np.array(entries)
            if variable.arrived.keys() >= self._parts(number):
                self._array(session, number)

    def get(self, session: int, number: int, part: Part) -> np.ndarray:
        _, site, value = self._declared[number]
        with self._lock, jax.enable_x64():
            # A copy, since memory that NumPy shares could not be updated in place.
            return np.array(arrays.read(site, value, self._array(session, number), [part])[part])

    def has(self, session: int, number: int) -> bool:
        variable = self._sessions.get(session, {}).get(number)
        return variable is not None and variable.array is not None

    def run(
        self, session: int, number: int, feeds: Feeds, wanted: Sequence[int]
    ) -> list[dict[Part, np.ndarray]]:
        """Returns this host's parts of the `wanted` results. With none, the step may still run."""
        step, numbers = self._steps[number]
        with self._lock, jax.enable_x64():
            state = {v: self._array(session, numbers[v]) for v in step.variables}
            # On CPUs, queued steps can fill every thread with collectives that wait for each other.
            for array in self._running:
                # Whoever uses the array gets its error, which may be another session's.
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    jax.block_until_ready(array)
            self._running, before = (), dict(state)
            try:
                results = step.run(state, feeds)
            finally:
                for v in (v for v in state if state[v] is not before[v]):
                    self._sessions[session][numbers[v]].array = state[v]
            if step.sites[0].platform == "cpu":
                lasts = {step.variables[v].place: state[v] for v in step.written}
                self._running = [*results, *lasts.values()]
        return [step.read(position, results[position]) for position in wanted]

    def _parts(self, number: int) -> set[Part]:
        _, site, value = self._declared[number]
        return {part for parts in arrays.own_parts(site, value) for part in parts}

    def _array(self, session: int, number: int) -> Held:
        variable = self._sessions.get(session, {}).get(number)
        if variable and variable.array is not None and not variable.arrived:
            return variable.array
        (name, site, value), parts = self._declared[number], self._parts(number)
        if not parts:
            return None
        if not variable or (variable.array is None and variable.arrived.keys() < parts):
            raise Uninitialized(f"Variable {name!r} is uninitialized. Run its initializer first.")
        kept = arrays.read(site, value, variable.array, parts - variable.arrived.keys())
        variable.array = arrays.make(site, value, (kept | variable.arrived).__getitem__)
        variable.arrived = {}
        return variable.array
