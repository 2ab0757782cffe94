"""An explanation against what a real training step issues and holds."""

import collections
import dataclasses
import math

import pytest
import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.collectives import Collectives
from meshipu.cli import options, recipes
from meshipu.cli.commands import explain
from meshipu.cli.work import jobs
from meshipu.ir.layout import Layout
from meshipu.passes.options import GivenOptions
from meshipu.report.explanation import Choice
from meshipu.runtime.variables import SlicedVariable

SIZES = {
    "gpt": {"layers": "1", "width": "12", "heads": "3", "d_ff": "20", "length": "10"},
    "llama": {"layers": "1", "width": "16", "kv_heads": "2", "d_ff": "20", "length": "10"},
    "mnist": {"filters": "3", "hidden": "10"},
    "toy": {"hidden": "10"},
}
QUICK = [
    ("toy", Choice("a:2,b:3", "batch:a,hidden:b")),
    ("toy", Choice("a:3", "batch:a", micro_batches=2, shard_state="weights")),
    ("mnist", Choice("stage:2,a:2", "rows:a", micro_batches=3)),
    ("gpt", Choice("a:2,b:2", "batch:a,heads:b,d_ff:b,vocab:b", shard_state="optimizer")),
    ("llama", Choice("a:3", "heads:a,d_ff:a,length:a")),
]
SLOW = [
    ("toy", Choice("a:2,b:2", "inputs:a,hidden:b")),
    ("mnist", Choice("a:2,b:3", "batch:a,hidden:b")),
    ("mnist", Choice("a:2,b:2", "batch:a,filters_2:b", shard_state="weights")),
    ("gpt", Choice("a:2,b:3", "length:a,embed:b")),
    ("gpt", Choice("stage:2,a:2", "d_ff:a", micro_batches=3, schedule="grouped", recompute=True)),
    ("gpt", Choice("a:2", "batch:a", micro_batches=2, shard_state="weights")),
]
PIPELINES = [
    ("toy", Choice("stage:2")),
    ("mnist", Choice("stage:2,a:2", "rows:a", micro_batches=3)),
    ("gpt", Choice("stage:3", micro_batches=2, schedule="sequential")),
    ("gpt", Choice("stage:2,a:2", "batch:a", micro_batches=2, shard_state="weights")),
    ("gpt", Choice("stage:2,a:2", "d_ff:a", micro_batches=3, schedule="grouped", recompute=True)),
    ("llama", Choice("stage:2", micro_batches=2)),
]
PASSING = {"Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch"}


class Holdings(tf.train.SessionRunHook):
    """Reads every slice that exists."""

    def begin(self):
        self._reads = {
            (variable.name.removesuffix(":0"), handle.device): tf.raw_ops.ReadVariableOp(
                resource=handle, dtype=variable.storage.dtype
            )
            for variable in tf.global_variables()
            if isinstance(variable, SlicedVariable)
            for handle in variable.storage.handles
        }

    def end(self, session):
        self.bytes = {key: x.nbytes for key, x in session.run(self._reads).items()}


class Transfers(tf.train.SessionRunHook):
    """Reads from TensorFlow's own trace the bytes that each device hands to each other one.

    What the host brings in (examples, keys and counters) belongs to no stage, and is left out.
    """

    def before_run(self, context):
        traced = tf.RunOptions(trace_level="FULL_TRACE", output_partition_graphs=True)
        return tf.train.SessionRunArgs([], options=traced)

    def after_run(self, context, values):
        graph, trace = context.session.graph, values.run_metadata
        made, devices = collections.Counter(), {}
        for device in trace.step_stats.dev_stats:
            for node in device.node_stats:
                devices[node.node_name] = index_of(device.device)
                for output in node.output:
                    made[f"{node.node_name}:{output.slot}"] += size_of(output.tensor_description)
        self.bytes, ops = collections.Counter(), {op.name: op for op in graph.get_operations()}
        for node in (node for part in trace.partition_graphs for node in part.node):
            if (
                node.op in ("_Send", "_HostSend")
                and (name := node.input[0].partition(":")[0]) in ops
                and name in devices  # Otherwise it lies in a branch that was not taken.
            ):
                x = graph.get_tensor_by_name(f"{name}:{node.input[0].partition(':')[2] or 0}")
                if x.dtype != tf.variant and any(map(is_the_meshs, makers(x))):
                    receiver = index_of(node.attr["recv_device"].s.decode())
                    self.bytes[devices[name], receiver] += made[x.name]
            elif node.op == "OptionalGetValue":  # A parcel's size shows when it is opened.
                op = ops[node.name]
                (packed,) = (x for x in makers(op.inputs[0]) if x.type == "OptionalFromValue")
                size = sum(made[x.name] for x in op.outputs)
                self.bytes[devices[packed.name], devices[op.name]] += size


def index_of(device):
    return tf.DeviceSpec.from_string(device).device_index


def size_of(description):
    dtype = tf.as_dtype(description.dtype)
    entries = math.prod(dim.size for dim in description.shape.dim)
    return entries * dtype.size if dtype.is_numeric or dtype.is_bool else 0


def makers(tensor):
    """The ops whose results reach `tensor` unchanged, through loops and branches."""
    seen, pending = set(), [tensor.op]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            if op.type in PASSING:
                pending += [x.op for x in op.inputs[: 1 if op.type == "Switch" else None]]
    return [op for op in seen if op.type not in PASSING]


def is_the_meshs(op):
    is_call = op.type == "StatefulPartitionedCall" and not op.name.endswith("random_key")
    return is_call or op.type == "_ReadVariablesOp"


@pytest.fixture
def issued(monkeypatch):
    """Counts each collective as it runs, with the size of the arrays that one device offers."""
    counts, emit = collections.Counter(), Collectives.emit

    def counting(self, instruction, op, inputs):
        def count(*arrays):
            size = sum(x.nbytes for x in arrays)
            counts[op.name, op.axes, instruction.place, size] += 1
            return True

        with tf.control_dependencies([tf.py_func(count, [x[0] for x in inputs], tf.bool)]):
            return emit(self, instruction, op, [[tf.identity(y) for y in x] for x in inputs])

    monkeypatch.setattr(Collectives, "emit", counting)
    return counts


def one_step(model, choice, hook, folder):
    """Trains for a step. Returns its explanation, and the stage of each device."""
    chosen = dataclasses.asdict(choice)
    layout = Layout.parse(chosen.pop("mesh_shape"), chosen.pop("layout"))
    wanted = options.JobOptions(model, params=SIZES[model], batch_size=6, seed=0, layout=layout)
    job = jobs.create(dataclasses.replace(wanted, options=GivenOptions(**chosen)))
    # A step that is logged also measures its gradient's norm.
    unlogged = {"save_summary_steps": 0, "log_step_count_steps": None}
    job.estimator(folder, unlogged).train(job.training_input, max_steps=1, hooks=[hook])
    stages = [position.get("stage", 0) for position in layout.mesh.coordinates]
    return explain.explainer(job).explain(choice), stages


def test_every_named_model_is_covered():
    named = {name for name in recipes.built_in_names() if recipes.is_named(recipes.load(name))}
    assert named == set(SIZES) == {name for name, _ in QUICK} == {name for name, _ in PIPELINES}


@pytest.mark.parametrize(
    ("model", "choice"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.full) for x in SLOW)]
)
def test_collectives_and_slices_are_those_of_a_real_step(model, choice, issued, tmp_path):
    holdings = Holdings()
    explanation, stages = one_step(model, choice, holdings, tmp_path)
    predicted = collections.Counter()
    for x in explanation.collectives:
        if x.kind != "send":
            predicted[x.kind, x.axes, x.stage, x.bytes] += x.times
    assert issued and issued == predicted

    held = {(name, index_of(device)): size for (name, device), size in holdings.bytes.items()}
    assert held == {
        (x.name, device): x.bytes
        for x in explanation.variables
        for device, stage in enumerate(stages)
        if stage == x.stage
    }
    for device, stage in enumerate(explanation.stages[number] for number in stages):
        total = sum(size for (_, where), size in held.items() if where == device)
        assert total == stage.weights + stage.optimizer_state


@pytest.mark.parametrize(
    ("model", "choice"),
    [*PIPELINES[:2], *(pytest.param(*x, marks=pytest.mark.full) for x in PIPELINES[2:])],
)
def test_sends_are_what_crosses_between_the_stages_devices(model, choice, tmp_path):
    transfers = Transfers()
    explanation, stages = one_step(model, choice, transfers, tmp_path)
    # The loss goes to the host, which shares the first device.
    predicted, crossed = collections.Counter({max(stages): 4}), collections.Counter()
    for x in explanation.collectives:
        if x.kind == "send":
            predicted[x.stage] += x.bytes * x.times * stages.count(x.stage)
    for (sender, receiver), size in transfers.bytes.items():
        crossed[stages[sender]] += size * (stages[sender] != stages[receiver])
    assert crossed == predicted and set(predicted) == set(stages)


@pytest.mark.full
def test_peak_memory_is_near_the_allocators(tmp_path):
    """In a process of its own, whose allocator counts every tensor."""
    from meshipu.cli.work.sweeping import run_sweep

    job = jobs.create(options.JobOptions("gpt"))
    layouts, predict = [Choice("a:2", "batch:a")], explain.explainer(job).explain
    (trial,) = run_sweep(["--model=gpt"], layouts, tmp_path, predict=predict, seconds=0.5).trials
    assert trial.predicted_memory == pytest.approx(trial.memory, rel=0.25)
