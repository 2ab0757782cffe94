"""IPU models under the commands: in Estimator form, in loop form and as a pipeline."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal

from meshipu.data import Examples
from meshipu.ipu._core import system
from tests.cli.runs import losses, weights

MANUAL = Path(__file__).parents[2] / "docs" / "ipu-estimators.md"
SOURCE = """
import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ipu
from meshipu.models._ipu import spread

PARAMS = {"dropout": 0.0, "spread": True, "halve_every": 0}


def forward(x, params, training):
    if training and params["dropout"]:
        x = ipu.rand_ops.dropout(x, rate=params["dropout"])
    return tf.linalg.matvec(x, tf.get_variable("w", initializer=[1.0, 2.0, 3.0]))


def descent(step):
    return tf.train.GradientDescentOptimizer(0.3 / (1 + tf.cast(step, tf.float32)))


def minimize(loss, step, params):
    return (spread(descent(step), params) if params["spread"] else descent(step)).minimize(loss)


@meshipu.recipe(params=PARAMS, batch_size=12, train_steps=7)
def plain(features, labels, mode, params):
    assert features.shape.as_list()[0] == params["batch_size"]
    y = forward(features, params, mode == "train")
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    loss = tf.reduce_mean(tf.square(y - labels))
    update = minimize(loss, tf.train.get_global_step(), params) if mode == "train" else None
    return tf.estimator.EstimatorSpec(mode, None, loss, update)


class Halving(tf.train.SessionRunHook):
    def __init__(self, period):
        [w] = tf.trainable_variables()
        self.period, self.step, self.halve = period, tf.train.get_global_step(), w.assign(w / 2)

    def after_run(self, context, values):
        if context.session.run(self.step) % self.period == 0:
            context.session.run(self.halve)


def loop(infeed, iterations, params):
    losses, period = ipu.ipu_outfeed_queue.IPUOutfeedQueue(), params["halve_every"] or None
    first = tf.cast(tf.train.get_global_step(), tf.int32)

    def body(done, x, y):
        loss = tf.reduce_mean(tf.square(forward(x, params, True) - y))
        update = minimize(loss, first + done // params["micro_batches"], params)
        return done + 1, update, losses.enqueue(loss)

    with ipu.scopes.ipu_scope("/device:IPU:0"):
        program = ipu.ipu_compiler.compile(lambda: ipu.loops.repeat(iterations, body, [0], infeed))
    return meshipu.TrainingLoop(program, losses, [Halving(period)] if period else [], period)


def score(predict, params):
    return {"w": predict(np.eye(3))["y"]}


@meshipu.recipe(params=PARAMS, batch_size=12, train_steps=7, loop=loop, evaluate=score)
def looped(features, labels, mode, params):
    return plain(features, labels, mode, params)


@meshipu.recipe(params=PARAMS, batch_size=12, train_steps=7)
def staged(mode, params):
    def first(step, x, *target):
        return step, forward(x, params, mode == "train"), *target

    def second(step, y, *target):
        return (step, tf.reduce_mean(tf.square(y - target[0]))) if target else {"y": y}

    def optimizer_function(step, loss):
        optimizer = spread(descent(step), {"replicas": params["replicas"] * params["spread"]})
        return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    return ipu.ipu_pipeline_estimator.IPUPipelineEstimatorSpec(
        mode,
        [first, second],
        params["micro_batches"],
        lambda step, loss: {"loss": loss},
        optimizer_function,
        reduction_method="mean",
        inputs=[tf.identity(tf.train.get_global_step())],
    )
"""
# 23 examples are held out, which no batch size divides.
X, Y = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in [(230, 3), 230])
TRAIN, HELD_OUT = Examples(X, Y).split()


@pytest.fixture
def train(cli):
    Path("line.py").write_text(SOURCE)
    np.savez("line.npz", x=X, y=Y)
    yield lambda name, *flags: [
        *("train", f"--model=line.py:{name}", "--data=line.npz", "--seed=4", "--model_dir=run"),
        *flags,
    ]
    system.configure(None)


def descend(steps, halve_every=None):
    w, seen = np.float32([1, 2, 3]), []
    for step in range(steps):
        x, y = TRAIN.batch(4, step, 12)
        seen.append((step + 1, np.mean((x @ w - y) ** 2)))
        w = w - 0.3 / (1 + step) * 2 * (x @ w - y) @ x / 12
        w = w / 2 if halve_every and (step + 1) % halve_every == 0 else w
    return w, seen


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("plain", []),
        ("plain", ["--mesh_shape=replica:2,ipu:2", "--micro_batches=3"]),
        ("staged", ["--mesh_shape=replica:2,ipu:2", "--micro_batches=3", "--schedule=interleaved"]),
    ],
)
def test_every_command_gives_the_numbers_of_one_large_batch(cli, train, name, flags):
    trained = cli(*train(name, "--log_every=3", *flags)).json
    w, seen = descend(7)
    assert_allclose(weights("run")["w"], w, atol=1e-5)
    assert_allclose(losses("run"), [seen[2], seen[5], seen[6]], rtol=1e-4)
    x, y = HELD_OUT.features, HELD_OUT.labels
    expected = pytest.approx({"step": 7, "examples": 23, "loss": np.mean((x @ w - y) ** 2)}, 1e-4)
    assert trained == expected
    assert cli("eval", "--model_dir=run").json == expected

    rows = cli("predict", "--model_dir=run", "--mesh_shape=replica:2,ipu:2").out.splitlines()
    assert_allclose([json.loads(row)["y"] for row in rows], x @ w, atol=1e-4)
    served = tf.saved_model.load(cli("export", "--model_dir=run").out.strip())
    assert_allclose(served.signatures["serving_default"](tf.constant(x))["y"], x @ w, atol=1e-4)


def test_a_loop_has_its_host_work_done_and_saved_on_time(cli, train):
    flags = "--mesh_shape=replica:2", "--micro_batches=2", "--params=halve_every=4"
    cli(*train("looped", *flags, "--train_steps=4"))
    result = cli("train", "--model_dir=run", "--train_steps=30").json
    w, seen = descend(30, halve_every=4)
    assert result == {"step": 30, "w": pytest.approx(w, abs=1e-5)}
    assert_allclose(losses("run"), [seen[3], seen[19], seen[29]], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "mesh"), [("plain", "replica:2"), ("looped", "replica:2"), ("staged", "ipu:2")]
)
def test_resuming_repeats_dropout_wherever_the_host_calls_end(cli, train, name, mesh):
    flags = train(name, f"--mesh_shape={mesh}", "--micro_batches=2", "--params=dropout=0.5")
    cli(*flags, "--model_dir=whole")
    cli(*flags, "--train_steps=3", "--log_every=1")
    cli("train", "--model_dir=run", "--train_steps=7", "--log_every=2")
    assert_equal(weights("run"), weights("whole"))
    assert not np.allclose(weights("run")["w"], descend(7)[0], atol=1e-2)


@pytest.mark.parametrize(
    ("name", "flags", "complaint"),
    [
        ("plain", "--mesh_shape=replica:2 --layout=batch:replica", "drop --layout"),
        ("plain", "--layout=batch:replica", "drop --layout"),
        ("plain", "--mesh_shape=replicas:2", "Did you mean 'replica'"),
        ("plain", "--loss_scale=8", "drop --loss_scale"),
        ("plain", "--schedule=grouped", "drop --schedule"),
        ("plain", "--shard_state=optimizer", "drop --shard_state"),
        ("looped", "--recompute", "drop --recompute"),
        ("plain", "--mesh_shape=replica:2 --micro_batches=4", "try --batch_size=16"),
        ("plain", "--micro_batches=2 --params=spread=no", "updates its weights after every 1"),
        ("looped", "--mesh_shape=replica:2 --params=spread=no", "CrossReplicaOptimizer"),
        ("staged", "--mesh_shape=replica:2,ipu:2 --params=spread=no", "CrossReplicaOptimizer"),
        ("looped", "--mesh_shape=ipu:2", "Put ipu:1 in --mesh_shape"),
        ("staged", "", "Put ipu:2 in --mesh_shape"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(refusal, train, name, flags, complaint):
    assert complaint in refusal(*train(name, *flags.split()))
    assert not list(Path().glob("run/*.index"))


def test_there_are_no_layouts_to_check(refusal, train):
    assert "no layouts" in refusal("check", "--model=line.py:plain", "--data=line.npz")


def test_the_manuals_examples_run(cli, train):
    estimator, pipeline, recipe = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
    exec(compile(estimator + pipeline, MANUAL, "exec"), {})
    named = re.search(r"```python\n(.*?)@meshipu", MANUAL.with_name("models.md").read_text(), re.S)
    Path("mine.py").write_text(named[1] + recipe)
    flags = "--mesh_shape=replica:2", "--micro_batches=2", "--seed=0"
    assert cli("train", "--model=mine.py:model", *flags).json["loss"] < 1e-4
