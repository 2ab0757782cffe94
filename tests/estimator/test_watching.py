"""Evaluation during training, and the gradient norm."""

import logging
import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf, nn
from meshipu.ir import ops
from meshipu.ir.program import needed
from meshipu.passes import row_writes
from meshipu.passes.running import observing
from tests.estimator import toy

pytestmark = pytest.mark.timeout(120)
QUIET = {"save_summary_steps": 3, "log_step_count_steps": None}


def loss_and_gradients(w, x, y):
    hidden = np.tanh(x.astype(np.float64) @ w["w1"])
    shares = np.exp(hidden @ w["w2"])
    shares /= shares.sum(1, keepdims=True)
    error = (shares - np.eye(toy.CLASSES)[y]) / len(y)
    grads = {"w1": x.T @ (error @ w["w2"].T * (1 - hidden**2)), "w2": hidden.T @ error}
    return -np.log(shares[np.arange(len(y)), y]).mean(), grads


def by_numpy(steps, held_out=43, max_norm=np.inf):
    """Each step's gradient norm, and the loss on the first examples after it."""
    w, norms, losses = toy.INITIAL, {}, {}
    for step in range(1, steps + 1):
        rows = slice((step - 1) % 5 * toy.BATCH, ((step - 1) % 5 + 1) * toy.BATCH)
        grads = loss_and_gradients(w, toy.X[rows], toy.Y[rows])[1]
        norms[step] = np.sqrt(sum((g**2).sum() for g in grads.values()))
        w = {k: w[k] - toy.RATE * min(1, max_norm / norms[step]) * g for k, g in grads.items()}
        losses[step] = loss_and_gradients(w, toy.X[:held_out], toy.Y[:held_out])[0]
    return norms, losses


def watch(estimator, steps, input_fn=toy.train_input, **arguments):
    calls = []
    estimator.train(input_fn, max_steps=steps, on_progress=calls.append, **arguments)
    return calls


def series(calls, name):
    return {call.step: call.metrics[name] for call in calls if name in call.metrics}


def summaries(folder, tag):
    files = sorted(folder.glob("events.out.*"))
    events = [event for file in files for event in tf.train.summary_iterator(str(file))]
    return {e.step: x.simple_value for e in events for x in e.summary.value if x.tag == tag}


@pytest.mark.conformance
def test_training_evaluates_one_model_again_and_again(tmp_path, caplog):
    modes = []

    def model(mesh, features, labels, mode, params):
        modes.append(mode)
        return toy.model(mesh, features, labels, params)

    config = {"save_summary_steps": 3, "log_step_count_steps": 100}
    estimator = toy.estimator(tmp_path, "all:2", "hidden:all", model=model, config=config)
    norms, losses = by_numpy(5)
    with estimator.evaluator(toy.every_example) as evaluator:
        with caplog.at_level(logging.INFO, "meshipu"):
            calls = watch(estimator, 5, evaluate=evaluator, eval_every=2)
        final = evaluator()
    assert modes == ["train", "eval"]
    assert series(calls, "eval_loss") == pytest.approx({k: losses[k] for k in (2, 4, 5)}, 1e-5)
    assert series(calls, "gradient_norm") == pytest.approx(
        {k: norms[k] for k in (2, 3, 4, 5)}, 1e-5
    )
    assert set(calls[-1].metrics) == {"gradient_norm", "eval_loss", "eval_mean_logit"}
    assert (final["examples"], final["loss"]) == (43, calls[-1].metrics["eval_loss"])
    for name in calls[-1].metrics:
        assert summaries(tmp_path, name) == series(calls, name)
    assert f"gradient norm {calls[-1].metrics['gradient_norm']:.6g}, eval loss" in caplog.text
    assert "examples a second" in caplog.text
    assert not [entry for entry in os.scandir(tmp_path) if entry.is_dir()]


@pytest.mark.full
def test_evaluation_changes_no_number_of_training(tmp_path):
    arguments = {"params": {"dropout": True, "optimizer": "adam"}, "seed": 1, "config": QUIET}
    plain, watched = (toy.estimator(tmp_path / x, None, None, **arguments) for x in "ab")
    evaluator = watched.evaluator(toy.train_input, steps=2)
    expected = watch(plain, 4)
    actual = watch(watched, 4, evaluate=evaluator, eval_every=1)
    assert (actual[-1].loss, evaluator()["examples"]) == (expected[-1].loss, 16)
    for name in plain.get_variable_names():
        assert np.array_equal(watched.get_variable_value(name), plain.get_variable_value(name))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("mesh", "rules", "options"),
    [
        ("all:3", "batch:all", {"shard_state": "weights", "steps_per_run": 1}),
        full("a:2,b:4", "batch:a,hidden:b", {"shard_state": "optimizer"}),
        full("stage:2,all:2", "inputs:all", {"micro_batches": 2}),
        full(None, None, {"micro_batches": 4, "recompute": True}),
    ],
    ids=str,
)
def test_the_norm_is_unscaled_and_unclipped_under_any_layout(tmp_path, mesh, rules, options):
    def model(mesh, features, labels, params):
        optimizer = nn.Clipped(mtf.optimize.SgdOptimizer(toy.RATE), 0.1)
        loss = toy.cross_entropy(toy.forward(mesh, features, params), labels)
        return meshipu.ModelOutput(loss, optimizer=meshipu.LossScaleOptimizer(optimizer))

    estimator = toy.estimator(tmp_path, mesh, rules, model=model, config=QUIET, **options)
    calls = watch(estimator, 7, evaluate=estimator.evaluator(toy.every_example, 2), eval_every=7)
    norms, losses = by_numpy(7, held_out=16, max_norm=0.1)
    assert series(calls, "gradient_norm") == pytest.approx({k: norms[k] for k in (3, 6, 7)}, 1e-5)
    assert series(calls, "eval_loss") == pytest.approx({7: losses[7]}, 1e-5)


@pytest.mark.conformance
@pytest.mark.parametrize(("mesh", "rules"), [("all:3", "rows:all"), full(None, None)])
def test_the_norm_of_a_table_that_is_written_by_rows(tmp_path, monkeypatch, mesh, rules):
    monkeypatch.setattr(row_writes, "LARGE_TABLE", 1)
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(100, 3)), np.int32([[99, 4, 4, 0], [50, 99, 4, 7]])

    def model(mesh, features):
        rows, start = mtf.Dimension("rows", 100), tf.constant_initializer(table)
        weights = mtf.get_variable(mesh, "table", [rows, ("width", 3)], initializer=start)
        picks = mtf.import_tf_tensor(mesh, features, [("batch", 2), ("length", 4)])
        loss = mtf.reduce_sum(mtf.square(mtf.gather(weights, picks, rows)))
        return meshipu.ModelOutput(loss, optimizer=mtf.optimize.SgdOptimizer(0.1))

    tables = []

    def note(name, program):
        if name == "write_rows":
            work = needed(program.instructions, program.results[-1:])
            tables.extend(x.output.shape for x in work if isinstance(x.op, ops.Scatter))

    with observing(note):
        estimator = toy.estimator(tmp_path, mesh, rules, model=model)
        (call,) = watch(estimator, 1, lambda: tf.data.Dataset.from_tensors((ids, ids)))
    gradient = 2 * table * np.bincount(ids.ravel(), minlength=100)[:, None]
    assert call.metrics["gradient_norm"] == pytest.approx(np.linalg.norm(gradient), 1e-6)
    assert [shape for shape in tables if len(shape) == 2] == [(8, 3)]
    assert call.tokens == 8


@pytest.mark.parametrize("given", [{"eval_every": 2}, {"evaluate": print}])
def test_an_evaluation_needs_its_period(tmp_path, given):
    with pytest.raises(meshipu.UserError, match="give both eval_every=STEPS and evaluate="):
        toy.estimator(tmp_path).train(toy.train_input, max_steps=2, **given)


def test_an_input_that_cannot_start_again_is_refused(tmp_path):
    estimator = toy.estimator(tmp_path, None, None)
    once = estimator.evaluator(lambda: tf.data.make_one_shot_iterator(toy.one_pass()).get_next())
    with pytest.raises(meshipu.UserError, match=r"must return a tf\.data\.Dataset, not tuple"):
        watch(estimator, 1, evaluate=once, eval_every=1)
