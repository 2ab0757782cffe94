"""Lowers a Mesh TensorFlow graph to TensorFlow ops on our engine."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.backends import choice
from meshipu.compat.internals import graphs
from meshipu.compat.mesh_tensorflow import mtf
from meshipu.cost.traffic import Collective
from meshipu.errors import LayoutError, UserError
from meshipu.history import line_at
from meshipu.ir.program import Program
from meshipu.named.graph import layout_problems
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.placed import PlacedProgram
from meshipu.named.translation import Translated
from meshipu.passes.options import Options
from meshipu.runtime.devices import require_devices
from meshipu.runtime.functions import Tensor
from meshipu.runtime.host_ops import ancestors
from meshipu.runtime.random import pick_seed
from meshipu.runtime.steps import GroupedSteps, repeat_steps

_LOG = logging.getLogger("meshipu")


class StepPart(NamedTuple):
    """What one mesh does in a training step, as whole programs."""

    whole: Translated
    losses: Program
    writes: Program
    seed: int


class Lowering(mtf.Lowering):
    """Turns an `mtf.Graph` into TensorFlow ops, with the interface of `mtf.Lowering`.

    Ops are added as tensors and assignments are asked for, and any subset of them may be fetched.
    They join the graph, loop or branch in which the lowering was made.

    Args:
        graph: The `mtf.Graph`.
        mesh_to_impl: A `MeshImpl` for each `mtf.Mesh`. A stock one stands for its shape, rules
            and devices.
        autostack: Accepted for stock programs. Stacking variables would gain nothing here.
        log_file: A file in which to list the variables and their sizes.
        seed: Fixes all random numbers and initial values. It defaults to TensorFlow's graph seed.
            Without either, one is picked and logged. Eager variables already have their values.
        strict: Whether a rule for a dimension that the graph lacks is an error, not a warning.
        micro_batches: The number of parts in which the dimension `batch` goes through the model.
            The default is 1. With no `stage` axis, more than one is gradient accumulation.
        schedule: "interleaved" (the default), "grouped" or "sequential".
        recompute: Whether the backward pass computes most activations again, to save memory.
        shard_state: "optimizer" splits the optimizer's state among the replicas, which are the
            devices along the axes that split `batch`. "weights" splits the weights too. With
            axes, as in "weights:b", it is split over those and copied over the batch's others.
        backend: As for `MeshImpl`, for the meshes that name none.

    Raises:
        LayoutError: With every problem of the layout.
    """

    def __init__(
        self,
        graph: Any,
        mesh_to_impl: Mapping[Any, Any],
        autostack: bool = True,
        log_file: str | None = None,
        *,
        seed: int | None = None,
        strict: bool = False,
        micro_batches: int | None = None,
        schedule: str | None = None,
        recompute: bool = False,
        shard_state: str | None = None,
        backend: str | None = None,
    ) -> None:
        if not isinstance(mesh_to_impl, Mapping):
            raise UserError("Give the meshes as a dict: Lowering(graph, {mesh: impl}).")
        options = Options.parse(micro_batches, schedule, recompute, shard_state)
        self.graph, self.seed = graph, _choose_seed(seed)
        self._home = graphs.Context()
        self._saw_global_step = tf.train.get_global_step() is not None
        with choice.choosing(backend := choice.check(backend)):
            ours = {x: MeshImpl.like(x).on_backend(backend) for x in mesh_to_impl.values()}
        self.mesh_to_impl = {mesh: ours[impl] for mesh, impl in mesh_to_impl.items()}
        operations = self._operations_by_impl()
        problems = []
        for impl, own in operations.items():
            problems += impl.problems + layout_problems(impl.plan, own, strict, not impl.problems)
        if problems:
            raise LayoutError(*problems)
        self._programs = {
            impl: PlacedProgram(graph, own, impl, self.seed, options)
            for impl, own in operations.items()
        }
        self._exports: dict[Any, Tensor] = {}
        self._lowered: dict[Any, Any] = {}
        self._fetched: dict[Any, Tensor] = {}
        self._stepped: list[Any] = []
        self._grouped_steps = GroupedSteps()
        self.tensors = _LaidOutTensors(self)
        # A program groups its updates after this returns, and may use no hook. But it has to ask
        # for the variables' initializers before it runs, so any one variable can tell us when.
        for variable in graph.all_variables[:1]:
            variable.get_master().before_first_run.append(self._grouped_steps.order)
        for entry in self.export_to_tf_tensor(self.summaries).items():
            tf.add_to_collection(mtf.utils.SCALAR_SUMMARIES_COLLECTION_KEY, entry)
        if log_file:
            self._list_variables(log_file)
        if tf.executing_eagerly():
            self._assign_now()

    def export_to_tf_tensor(self, x: Any) -> Any:
        """Returns the whole of an mtf tensor, however it is split.

        It also takes a list or a dict of tensors, which then share one pass over the micro-batches.
        """
        tensors = tf.nest.flatten(x)
        for tensor in tensors:
            if not isinstance(tensor, mtf.Tensor):
                raise UserError(
                    f"{tensor!r} is not an mtf tensor. A variable's tensor is its `value`."
                )
        for program in dict.fromkeys(map(self._program, tensors)):
            new = [y for y in tensors if y not in self._exports and self._program(y) is program]
            with self._home.reenter():
                self._exports.update(zip(new, program.export(new)))
        return tf.nest.map_structure(self._exports.get, x)

    def lowered_operation(self, op: Any) -> Any:
        """Returns the TensorFlow op that carries out an mtf assignment."""
        if op not in self._lowered:
            program = self._program(op)
            with self._home.reenter():
                ready, self._lowered[op], _ = program.step(program.execution, [op], [], alone=False)
            self._grouped_steps.add(ready, self._lowered[op])
        return self._lowered[op]

    def train_step(
        self,
        update_ops: Sequence[Any],
        fetches: Sequence[Any] = (),
        steps: Any = None,
        *,
        sometimes: tuple[Tensor, Sequence[Any]] | None = None,
    ) -> tuple[Any, list[Tensor]]:
        """Builds an atomic step: all reads, then all writes, then the global step's increment.

        Args:
            update_ops: mtf assignments, such as those of an optimizer.
            fetches: mtf tensors to compute from the weights before the writes.
            steps: If given, a number or scalar tensor of at least 1. One run then takes that many
                steps in a loop, and repeats the TensorFlow ops behind the imports in each, so
                nothing else in that run should fetch the input.
            sometimes: A boolean TensorFlow scalar, and more fetches to follow the others. Unless
                it is true they are zeros, and the TensorFlow back end spends no time on them.

        Returns:
            The op to run, and the fetches of the last step.
        """
        if tf.executing_eagerly():
            raise UserError("An eager lowering has made its updates already. Build in a tf.Graph.")
        update_ops, fetches = tf.nest.flatten(update_ops), tf.nest.flatten(fetches)
        wanted, extras = sometimes or (None, ())
        programs = {self._program(x) for x in (*update_ops, *fetches, *extras)}
        if len(programs) != 1:
            raise UserError("A training step needs updates or fetches, all on one MeshImpl.")
        (program,) = programs
        if program.draws and not self._saw_global_step:
            raise UserError(
                "The model's random numbers depend on the global step, so it has to exist before "
                "the Lowering is made. Call tf.train.get_or_create_global_step() first."
            )
        global_step = tf.train.get_or_create_global_step()

        reads = graphs.global_step_reads() if steps is None and self._home.is_current else []

        def step(execution: Any, last: Any = True) -> tuple[Any, list[Tensor]]:
            due = tf.logical_and(wanted, last) if extras else None
            _, written, values = program.step(execution, update_ops, fetches, True, extras, due)
            self._fetched.update(zip(fetches, values))
            self._stepped += update_ops
            with tf.control_dependencies([written, *reads]):
                return tf.group(tf.assign_add(global_step, 1), name="train_step"), values

        if steps is None:
            # With a branch around or inside it, or control dependencies, a step shares no ops.
            shares = self._home.is_current and not extras
            return step(program.execution if shares else program.executable.start())
        specs = [tf.TensorSpec(x.shape.to_integer_list, x.dtype) for x in (*fetches, *extras)]
        start = program.executable.start
        return repeat_steps(
            lambda outer, last: step(start(outer, is_last=last), last), steps, specs
        )

    def step_behind(self, loss: Tensor) -> Iterator[StepPart]:
        """For each mesh, the whole programs of a TensorFlow loss and of the assignments so far."""
        behind = set(ancestors([loss]))
        shown = [x for x, y in (*self._exports.items(), *self._fetched.items()) if y.op in behind]
        for placed in self._programs.values():
            whole = placed.whole
            losses, writes = (
                whole.program.with_results(
                    whole.program.results[whole.positions[x]]
                    for x in wanted
                    if x in whole.positions
                )
                for wanted in (shown, [*self._lowered, *self._stepped])
            )
            yield StepPart(whole, losses, writes, self.seed)

    def copy_masters_to_slices(self) -> Any:
        """There is nothing to copy. Calling this makes each `tf.group` of updates atomic."""
        self._grouped_steps.order()
        return tf.no_op("copy_masters_to_slices")

    def copy_slices_to_masters(self) -> Any:
        """There is nothing to copy: savers read the slices."""
        return tf.no_op("copy_slices_to_masters")

    def check_devices(self, session: Any) -> None:
        """Raises LayoutError if `session` lacks a device of the mesh."""
        present = [device.name for device in session.list_devices()]
        for impl in self._programs:
            require_devices(impl.backend.needed_in_session(impl.devices), present)

    def collectives(self, *wanted: Any) -> list[Collective]:
        """Lists the collectives that computing some mtf tensors and assignments issues.

        Those inside an `mtf.while_loop` are left out.
        """
        found = []
        for program in dict.fromkeys(map(self._program, wanted)):
            own = [x for x in wanted if self._program(x) is program]
            tensors = [x for x in own if isinstance(x, mtf.Tensor)]
            found += program.traffic([x for x in own if not isinstance(x, mtf.Tensor)], tensors)
        return found

    @property
    def summaries(self) -> dict[str, Any]:
        """The mtf tensor of each `mtf.scalar_summary`."""
        return {k: x for p in self._programs.values() for k, x in p.whole.summaries.items()}

    @property
    def dimensions(self) -> dict[str, list[tuple[str, int]]]:
        """The names and sizes of each variable's dimensions."""
        return {v.name: [(d.name, d.size) for d in v.shape.dims] for v in self.graph.all_variables}

    @property
    def stages(self) -> dict[str, int]:
        """The pipeline stage that holds each variable."""
        return {
            v.name: x.place for p in self._programs.values() for v, x in p.compiled.reads.items()
        }

    def _operations_by_impl(self) -> dict[MeshImpl, list[Any]]:
        operations: dict[MeshImpl, list[Any]] = {impl: [] for impl in self.mesh_to_impl.values()}
        for op in self.graph.operations:
            if op.mesh not in self.mesh_to_impl:
                message = f"Operation {op.name!r} lies on a mesh that has no MeshImpl."
                raise LayoutError(message).at(line_at(op))
            operations[self.mesh_to_impl[op.mesh]].append(op)
        return operations

    def _program(self, x: Any) -> PlacedProgram:
        if getattr(x, "mesh", None) not in self.mesh_to_impl:
            raise UserError(f"{x!r} is not an mtf tensor or assignment on a mesh of this lowering.")
        return self._programs[self.mesh_to_impl[x.mesh]]

    def _assign_now(self) -> None:
        """Under eager execution lowering is running, as in stock Mesh TensorFlow."""
        for program in self._programs.values():
            if assignments := program.whole.assignments:
                program.step(program.execution, assignments, [], alone=False)
                self._lowered.update(dict.fromkeys(assignments))

    def _list_variables(self, path: str) -> None:
        with tf.io.gfile.GFile(path, "w") as file:
            for variable in self.graph.all_variables:
                storage = variable.get_master().storage
                file.write(f"Variable {variable.name} {variable.shape} slice {storage.shape}\n")


class _LaidOutTensors(Mapping[Any, Any]):
    """`Lowering.tensors`: each mtf tensor's slices, emitted when they are looked up."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering

    def __getitem__(self, x: Any) -> Any:
        program = self._lowering._program(x)
        with self._lowering._home.reenter():
            return program.impl.LaidOutTensor(list(program.slices(x)))

    def __iter__(self) -> Iterator[Any]:
        return (x for op in self._lowering.graph.operations for x in op.outputs)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _choose_seed(seed: int | None) -> int:
    if seed is None:
        # Each eager lowering takes the next number of TensorFlow's stream, as a random op would.
        eager = tf.executing_eagerly()
        seed = (
            int(tf.random.uniform([], 0, 2**31, tf.int64)) if eager else tf.get_default_graph().seed
        )
    if seed is None:
        seed = pick_seed()
        _LOG.info("No seed was given; using %d.", seed)
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise UserError(f"The seed must be a whole number, not {seed!r}.")
    return int(seed)
