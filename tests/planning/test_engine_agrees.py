"""An explanation against what a real training step issues and holds."""

import collections
import dataclasses

import pytest
import tensorflow.compat.v1 as tf

from meshipu.cli import explain, jobs, options, recipes
from meshipu.plan.layout import Layout
from meshipu.report.explanation import Choice
from meshipu.runtime.collectives import Collectives
from meshipu.runtime.variables import SlicedVariable

SIZES = {
    "gpt": {"layers": "1", "width": "12", "heads": "3", "d_ff": "20", "length": "10"},
    "mnist": {"filters": "3", "hidden": "10"},
    "toy": {"hidden": "10"},
}
QUICK = [
    ("toy", Choice("a:2,b:3", "batch:a,hidden:b")),
    ("toy", Choice("a:3", "batch:a", micro_batches=2, shard_state="weights")),
    ("mnist", Choice("stage:2,a:2", "rows:a", micro_batches=3)),
    ("gpt", Choice("a:2,b:2", "batch:a,heads:b,d_ff:b,vocab:b", shard_state="optimizer")),
]
SLOW = [
    ("toy", Choice("a:2,b:2", "inputs:a,hidden:b")),
    ("mnist", Choice("a:2,b:3", "batch:a,hidden:b")),
    ("mnist", Choice("a:2,b:2", "batch:a,filters_2:b", shard_state="weights")),
    ("gpt", Choice("a:2,b:3", "length:a,embed:b")),
    ("gpt", Choice("stage:2,a:2", "d_ff:a", micro_batches=3, schedule="grouped", recompute=True)),
    ("gpt", Choice("a:2", "batch:a", micro_batches=2, shard_state="weights")),
]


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


@pytest.fixture
def issued(monkeypatch):
    """Counts each collective as it runs, with the size of the arrays that one device offers."""
    counts, emit = collections.Counter(), Collectives.emit

    def counting(self, instruction, inputs):
        def count(*arrays):
            size = sum(x.nbytes for x in arrays)
            counts[instruction.kind, instruction.attrs["axes"], instruction.place, size] += 1
            return True

        with tf.control_dependencies([tf.py_func(count, [x[0] for x in inputs], tf.bool)]):
            return emit(self, instruction, [[tf.identity(y) for y in x] for x in inputs])

    monkeypatch.setattr(Collectives, "emit", counting)
    return counts


def test_every_named_model_is_covered():
    named = {name for name in recipes.built_in_names() if recipes.is_named(recipes.load(name))}
    assert named == set(SIZES) == {name for name, _ in QUICK}


@pytest.mark.parametrize(
    ("model", "choice"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.full) for x in SLOW)]
)
def test_collectives_and_slices_are_those_of_a_real_step(model, choice, issued, tmp_path):
    chosen = dataclasses.asdict(choice)
    layout = Layout.parse(chosen.pop("mesh_shape"), chosen.pop("layout"))
    wanted = options.JobOptions(model, params=SIZES[model], batch_size=6, seed=0, layout=layout)
    job, holdings = jobs.create(dataclasses.replace(wanted, **chosen)), Holdings()
    explanation = explain.explainer(job).explain(choice)
    job.estimator(tmp_path).train(job.training_input, max_steps=1, hooks=[holdings])

    predicted = collections.Counter()
    for x in explanation.collectives:
        if x.kind != "send":
            predicted[x.kind, x.axes, x.stage, x.bytes] += x.times
    assert issued and issued == predicted

    stages = [position.get("stage", 0) for position in layout.mesh.coordinates]
    held = {
        (name, tf.DeviceSpec.from_string(device).device_index): size
        for (name, device), size in holdings.bytes.items()
    }
    assert held == {
        (x.name, device): x.bytes
        for x in explanation.variables
        for device, stage in enumerate(stages)
        if stage == x.stage
    }
    for device, stage in enumerate(explanation.stages[number] for number in stages):
        total = sum(size for (_, where), size in held.items() if where == device)
        assert total == stage.weights + stage.optimizer_state


@pytest.mark.full
def test_peak_memory_is_near_the_allocators(tmp_path):
    """In a process of its own, whose allocator counts every tensor."""
    from meshipu.cli.sweeping import run_sweep

    job = jobs.create(options.JobOptions("gpt"))
    layouts, predict = [Choice("a:2", "batch:a")], explain.explainer(job).explain
    (trial,) = run_sweep(["--model=gpt"], layouts, tmp_path, predict=predict, seconds=0.5).trials
    assert trial.predicted_memory == pytest.approx(trial.memory, rel=0.25)
