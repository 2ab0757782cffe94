"""When training stops on a NaN or an infinity, the error names the operation that made it."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.estimator.loop import divergence
from meshipu.ir.interpreter import nonfinite
from tests.estimator import hand_wired, toy
from tests.named.newcomer import edited, line_of, model_of

X = np.random.default_rng(0).uniform(1, 2, size=(40, 5, 3)).astype("float32")


def failure(folder, model, x=X, labels=None, *layout, **options):
    def data():
        return tf.data.Dataset.from_tensor_slices((x, x if labels is None else labels))

    with pytest.raises(meshipu.NonFiniteError) as caught:
        estimator = meshipu.Estimator(model, *layout, model_dir=folder, seed=0, **options)
        estimator.train(data, max_steps=len(x))
    return str(caught.value)


def regression(change, optimizer=None, first=0.5):
    """A linear model, whose loss is what `change` makes of the input and the output."""

    def model(mesh, features):
        x = mtf.import_tf_tensor(mesh, features, "batch:5,inputs:3")
        w = mtf.get_variable(
            mesh, "w", "inputs:3,out:2", initializer=tf.constant_initializer(first)
        )
        loss = change(x, mtf.einsum([x, w]))
        return meshipu.ModelOutput(loss, optimizer=optimizer or mtf.optimize.SgdOptimizer(0.01))

    return model


def at(function):
    return f"{__file__}, line {function.__code__.co_firstlineno + 1}"


def with_entry(step, number):
    x = X.copy()
    x[step - 1, 3, 1] = number
    return x


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ((), {"steps_per_run": 10}),
        pytest.param(("a:2,b:2", "batch:a,inputs:b"), {"micro_batches": 2}, marks=pytest.mark.full),
    ],
)
def test_the_operation_its_line_and_its_input_are_named(layout, options, tmp_path):
    def change(x, y):
        return mtf.log(x) * mtf.square(y)

    text = failure(tmp_path, regression(change), with_entry(13, -2.5), None, *layout, **options)
    assert f"Step 13 first goes wrong in the forward pass, at 'log' ({at(change)})" in text
    assert "log(-2.5) gives nan in float32 at batch=3, inputs=1; 1 of 15 entries" in text
    assert f"-2.5 to {X[12].max():.3g}" in text
    assert "learning rate" not in text


def test_a_gradient_is_traced_to_the_step_before_the_loss_shows_it(tmp_path):
    def change(x, y):
        return mtf.sqrt(mtf.square(x * y))

    text = failure(tmp_path, regression(change), with_entry(7, 0), steps_per_run=1)
    assert "Training stopped at step 8" in text
    assert (
        f"Step 7 first goes wrong in the backward pass, at the gradient of 'sqrt' ({at(change)})"
        in text
    )
    assert "reaches the variable 'w'" in text


def test_the_update_is_a_phase_of_its_own(tmp_path):
    class Normalized(mtf.optimize.Optimizer):
        def apply_grad(self, grad, var):
            return [mtf.assign_sub(var, 0.01 * grad / mtf.abs(grad))]

    x = X[:4].copy()
    x[3, :, 1] = 0
    text = failure(tmp_path, regression(lambda x, y: y, Normalized()), x)
    assert "'w' became NaN" in text
    assert "Step 4 first goes wrong in the update" in text
    assert at(Normalized.apply_grad) in text


def test_the_data_is_told_from_the_model(tmp_path):
    text = failure(tmp_path, regression(lambda x, y: mtf.square(y)), with_entry(3, np.nan))
    assert "In step 3 the data is not finite, at 'import'" in text
    assert "batch=3, inputs=1" in text


def test_a_checkpoint_is_told_from_the_model(tmp_path):
    text = failure(tmp_path, regression(lambda x, y: mtf.square(y), first=np.nan))
    assert re.search("variable 'w' .* was not finite in the checkpoint", text)


def test_the_learning_rate_is_blamed_if_the_run_was_diverging(tmp_path):
    model = regression(lambda x, y: mtf.square(y), mtf.optimize.SgdOptimizer(100))
    text = failure(tmp_path, model)
    assert re.search(r"square\(.*e\+\d+\) gives inf", text)
    assert "the learning rate may be too high" in text


@pytest.mark.full
def test_the_same_random_numbers_are_drawn_after_a_resume(tmp_path):
    def change(x, y):
        return y * mtf.log(mtf.random_uniform(x.mesh, []) - 0.1)

    def spy(x, y):
        return (y * 0 + 1) * mtf.random_uniform(x.mesh, [])

    drawn, data = [], lambda: tf.data.Dataset.from_tensor_slices(X)
    twin = meshipu.Estimator(regression(spy), model_dir=tmp_path / "twin", seed=0, steps_per_run=1)
    twin.train(data, max_steps=40, on_progress=lambda progress: drawn.append(progress.loss))
    step = next(n for n, u in enumerate(drawn, 1) if u < 0.1)
    assert step > 2
    config = meshipu.run_config("a:2", save_checkpoints_steps=2)
    text = failure(tmp_path / "run", regression(change), X, None, "a:2", "batch:a", config=config)
    assert f"Step {step} first goes wrong" in text
    number = float(re.search(r"log\((.*?)\)", text)[1])
    assert number == pytest.approx(drawn[step - 1] - 0.1, abs=1e-6)


@pytest.mark.full
@pytest.mark.parametrize(
    ("changes", "culprit", "event"),
    [
        # The mask before each softmax is harmless.
        (["mtf.relu(h)", "mtf.sqrt(h)"], "mtf.relu(h)", r"sqrt\(-"),
        (
            ["mtf.where(seen, scores, -np.inf)", "scores + (1 - mtf.to_float(seen)) * -np.inf"],
            "mtf.softmax(",
            r"mul\(0, -inf\) gives nan",
        ),
        (
            [
                "mtf.softmax(mtf.where(seen, scores,",
                "(mtf.exp(mtf.where(seen, scores * 1e3,",
                "-np.inf), memory)",
                "-np.inf)))",
            ],
            "mtf.softmax(",
            r"exp\(\d.*\) gives inf",
        ),
    ],
)
def test_a_mask_is_blamed_only_if_it_does_harm(changes, culprit, event, tmp_path):
    ids = np.random.default_rng(0).integers(11, size=(3, 4, 5), dtype="int32")
    text = failure(tmp_path, model_of(edited(*changes)), ids, ids, "stage:2", micro_batches=2)
    _, first, second, *_ = text.splitlines()
    assert f"({line_of(culprit)})" in first
    assert re.search(event, second)


@pytest.mark.full
def test_loops_own_functions_and_values_on_disk_are_followed(tmp_path, monkeypatch):
    def own(x):
        return mtf.slicewise(lambda t: tf.log(tf.reverse(t, [0])), [x], name="own")

    def change(x, y):
        _, z = mtf.while_loop(
            lambda i, z: mtf.less(i, 2),
            lambda i, z: [i + 1, z + own(x)],
            [mtf.zeros(x.mesh, []), x],
        )
        return mtf.stop_gradient(z) * y

    monkeypatch.setattr(nonfinite, "_LARGE", 1)
    monkeypatch.setattr(nonfinite, "_LONG", 0)
    monkeypatch.setattr(divergence, "trace", lambda *given: nonfinite.trace(*given[:3], room=-1))
    text = failure(tmp_path, regression(change), with_entry(2, -1))
    assert re.search(f"Step 2 first goes wrong in the forward pass, at '.*own' .{at(own)}", text)
    assert "batch=1, inputs=1" in text


def test_a_long_way_from_the_checkpoint_is_not_gone_again(tmp_path, monkeypatch):
    monkeypatch.setattr(divergence, "_MOST_SECONDS", -1)
    text = failure(tmp_path, regression(lambda x, y: y), with_entry(2, np.nan))
    assert "The cause was not traced: that would repeat" in text


@pytest.mark.full
@pytest.mark.parametrize("wiring", ["restore", "saver"])
def test_a_spec_that_is_wired_by_hand_is_traced_too(wiring, tmp_path):
    def poisoned():
        spoil = lambda i, xy: (xy[0] / tf.cast(tf.not_equal(i, 2), xy[0].dtype), xy[1])  # noqa: E731
        return toy.train_input().enumerate().map(spoil)

    estimator = meshipu.SafeEstimator(hand_wired.model_fn(wiring), tmp_path, params={})
    with pytest.raises(meshipu.NonFiniteError, match="In step 3 the data is not finite"):
        estimator.train(poisoned, max_steps=6)
