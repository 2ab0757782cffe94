"""Places a graph's IPU programs, at the last moment: just before a session first sees them.

Only then is it known how many IPUs are configured, and which shard each op has been given.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends import Devices, choice
from meshipu.backends.tensorflow import TensorFlowBackend
from meshipu.compat.internals import graphs, sessions
from meshipu.compat.internals.kernels import compute_exactly
from meshipu.errors import UserError
from meshipu.ipu._core import system, template
from meshipu.ipu._core.markers import mark
from meshipu.ipu._core.placement import Placement, detach_from_shards, place_loose_ops
from meshipu.ipu._core.program import Program
from meshipu.ipu._core.replicas import Variables
from meshipu.ipu._translation.translation import Translation
from meshipu.ir.layout import Mesh
from meshipu.runtime import control_flow, gpus
from meshipu.runtime.devices import assign_devices
from meshipu.runtime.functions import Tensor

_LOG = logging.getLogger("meshipu")
_ADVICE = "For a device each, call meshipu.activate() before making the session."
# A collection whose key is no string is left out of exported graphs.
_KEY = ("meshipu_binding",)


def watch(graph: Any) -> "_Binding":
    """Has `graph` prepared before each run. No other graph is affected."""
    while graph.building_function:
        graph = graph.outer_graph
    found = graph.get_collection_ref(_KEY)
    if not found:
        found.append(_Binding())
        sessions.before_runs(graph, found[0].prepare)
    return found[0]


def offer_devices(graph: Any, session_config: Any) -> None:
    """Tells which devices the sessions of `graph` have. Otherwise it is folded onto one."""
    watch(graph).session_config = session_config


def add_program(program: Program) -> None:
    binding = watch(program.region.graph)
    if len(named := {system.ordinal_of(op.device) for op in program.ops} - {None}) > 1:
        devices = " and ".join(sorted(f"/device:IPU:{n}" for n in named))
        raise UserError(
            f"A program runs on one device, but this one names {devices}. Compile one for each, "
            "or give one device several IPUs and use ipu_shard."
        )
    template.refuse_borrowing(program, [*binding.placed, *binding.programs])
    template.hide(program)
    template.report_idle_outfeeds(program)
    binding.programs.append(program)


def unplaced() -> list[Program]:
    """The default graph's programs that no session has seen."""
    return [program for binding in tf.get_collection(_KEY) for program in binding.programs]


def deferred(specs: Sequence[Any], build: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Tensors of the host that `build` makes later, once the graph's programs are placed."""
    stand_ins = mark(None, [], specs, "deferred").outputs
    outputs = [tf.identity(x) for x in stand_ins]
    watch(tf.get_default_graph()).deferred.append((stand_ins[0].op, outputs, build))
    return outputs


def emit(program: Program, placement: Placement, variables: Variables) -> list[Tensor]:
    """Adds the ops that run a program. Returns replica 0's results, and a token for the end."""
    if choice.chosen() == "xla":
        raise UserError("An IPU program's ops are TensorFlow's, so it cannot run on xla.")
    translation = Translation(program, placement, variables)
    local, devices = translation.local, Devices(placement.devices)
    executable = TensorFlowBackend().load(local, devices, translation.symbols)
    with tf.name_scope(f"{program.start.name}/"):
        *results, done = executable.start(given=translation.given()).slices(local)
        return [*(slices[0] for slices in results), control_flow.token(done)]


class _Binding:
    """What is yet to be done to one graph."""

    def __init__(self) -> None:
        self.session_config: Any = None
        self.programs: list[Program] = []
        self.placed: list[Program] = []
        self.deferred: list[tuple[Any, list[Tensor], Callable[[], Sequence[Tensor]]]] = []
        self._variables = Variables()
        self._uses_ipus = False
        self._placed_for: tuple[int, ...] | None = None
        self._placed_by_default = False

    def prepare(self, fresh: list[Any]) -> None:
        """Does it. `fresh` holds the ops that no session has seen."""
        self._check_configuration()
        if not fresh:
            return
        graph, ipus = fresh[0].graph, list[str]()
        first = graph.num_operations()
        configured, templates = system.current(), {op for p in self.programs for op in p.ops}
        if self.programs or any(system.ordinal_of(op.device) is not None for op in fresh):
            self._uses_ipus = True
            mesh = Mesh((("ipu", sum(configured.ipus)),))
            ipus = assign_devices(mesh, None, self.session_config, _ADVICE)
            self._variables.movable = set(fresh)
            while self.programs:
                program = self.programs[0]
                span = configured.span(program.ordinal or 0)
                self._place(program, Placement.of(program.shards, [ipus[i] for i in span]))
                traced = [op for op in fresh if op in program.region]
                detach_from_shards(traced)
                template.disarm(program, traced)
                self._placed_for = configured.ipus
                self._placed_by_default |= not system.is_configured()
                self.placed.append(self.programs.pop(0))
            place_loose_ops(fresh, ipus)
        while self.deferred:
            stand_in, outputs, build = self.deferred.pop()
            with tf.control_dependencies(stand_in.control_inputs):
                for output, tensor in zip(outputs, build(), strict=True):
                    graphs.replace_input(output.op, 0, tensor)
        # Replicas may be configured later, when these ops can no longer be changed.
        if self._uses_ipus or sum(configured.ipus) > 1:
            self._variables.watch_writes(op for op in fresh if op not in templates)
        else:
            self._variables.unwatched += fresh
        if any(map(gpus.is_gpu, ipus)):
            compute_exactly()
            gpus.move_to_hosts([*fresh, *graph.get_operations()[first:]], ipus)

    def _place(self, program: Program, placement: Placement) -> None:
        tensors = emit(program, placement, self._variables)
        for output, tensor in zip(program.outputs, tensors):
            graphs.replace_input(output.op, 0, tensor)
            graphs.add_control_inputs(output.op, [tensors[-1].op])

    def _check_configuration(self) -> None:
        """A program keeps the configuration that it was placed under, if the user chose that."""
        if self._placed_by_default and (count := system.current().ipus[0]) > 1:
            raise UserError(
                "This graph ran before the IPUs were configured, so its programs were placed on "
                f"one IPU, and cannot use the {count} that are configured now. Call "
                "configure_ipu_system before the graph's first run."
            )
        self._placed_by_default &= not system.is_configured()
        if system.is_configured() and self._placed_for not in (None, system.current().ipus):
            _LOG.warning(
                "This graph was placed on %s IPUs at its first run, and stays there though %s are "
                "configured now. Configure before the first run, or build a new graph.",
                *(list(self._placed_for or ()), list(system.current().ipus)),
            )
            self._placed_for = None
