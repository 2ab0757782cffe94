"""A program on its devices: what all its runs share."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshipu.backends import Devices
from meshipu.backends.tensorflow.collectives import Collectives
from meshipu.backends.tensorflow.emitter import Emitter, Machine
from meshipu.backends.tensorflow.functions import Functions
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.backends.tensorflow.plan import StepPlan
from meshipu.backends.tensorflow.products import Products
from meshipu.backends.tensorflow.writes import writer
from meshipu.compat.internals.kernels import has_onednn
from meshipu.cores import rewrites_enabled, usable_cores
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol, Value
from meshipu.runtime import gpus
from meshipu.runtime.devices import is_remote, task_of
from meshipu.runtime.functions import Slices, Tensor
from meshipu.runtime.random import RunCounter, stream_name


class Executor:
    """An `Executable`. Only a program that `trains` names oneDNN's kernels."""

    def __init__(
        self,
        program: Program,
        devices: Devices,
        symbols: Mapping[Symbol, Any],
        seed: int,
        trains: bool,
    ) -> None:
        assert program.mesh is not None, "Only a local program can run."
        mesh, names = program.mesh.of_one_stage, devices.names
        gpus.prepare(names)
        rewrites = _rewrites_for(mesh, names)
        self.plan = StepPlan(program, rewrites)
        on_cpus = rewrites_enabled() and all(":CPU:" in device for device in names)
        products = Products(
            rewrites if on_cpus else Rewrites(), on_cpus and trains and has_onednn()
        )
        places = [names[i : i + mesh.size] for i in range(0, len(names), mesh.size)]

        def counter(trains: bool) -> RunCounter:
            return RunCounter(seed, stream_name(trains), names[0])

        self._machine = Machine(
            mesh,
            places,
            symbols,
            Functions(products, symbols),
            [Collectives(mesh, place, devices.transport) for place in places],
            functools.cache(writer),
            functools.cache(counter),
        )

    def start(
        self,
        outer: Callable[[Tensor], Tensor] | None = None,
        given: Mapping[Value, Slices] | None = None,
        is_last: Tensor = None,
    ) -> Emitter:
        return Emitter(self._machine, self.plan, outer or (lambda tensor: tensor), given or {})


def _rewrites_for(mesh: Mesh, devices: Sequence[str]) -> Rewrites:
    cpus = [device for device in set(devices) if ":CPU:" in device]
    if not cpus:
        return Rewrites.for_accelerators()
    crowd = max(collections.Counter(map(task_of, cpus)).values())
    rewrites = Rewrites.for_cpus(crowd, mesh.size, usable_cores())
    return rewrites.for_workers() if any(map(is_remote, cpus)) else rewrites
