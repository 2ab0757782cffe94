"""The layout check finds what depends on the layout, and passes what only rounds differently."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import UserError, check_layouts, mtf
from meshipu.cli.main import main
from tests.named.running import normal

BATCHES = [(normal(6, 4, seed=step), np.arange(6) % 3) for step in range(2)]
BY_BATCH = [("x:2", "batch:x")]


def classifier(middle=lambda h: h, optimizer=None):
    def model(mesh, features, labels):
        x = mtf.import_tf_tensor(mesh, features, [("batch", 6), ("inputs", 4)])
        hidden, classes = mtf.Dimension("hidden", 8), mtf.Dimension("classes", 3)
        h = middle(mtf.layers.dense(x, hidden, x.shape[1:], name="first"))
        h = mtf.dropout(mtf.tanh(h), True, rate=0.2)
        logits = mtf.layers.dense(h, classes, [hidden], name="second")
        targets = mtf.import_tf_tensor(mesh, labels, x.shape[:1])
        loss = mtf.layers.softmax_cross_entropy_with_logits(logits, targets, classes)
        return meshipu.ModelOutput(loss, optimizer=optimizer)

    return model


def centre(t):
    return t - tf.reduce_mean(t, 0)


def centred_by_slice(h):
    return mtf.slicewise(centre, [h], splittable_dims=h.shape.dims, name="centre")


def test_a_function_that_mixes_entries_of_a_split_dimension_is_named():
    report = check_layouts(classifier(centred_by_slice), BATCHES, [("x:2", "hidden:x"), *BY_BATCH])
    assert [result.ok for result in report.layouts] == [True, False]
    assert not report.ok
    departure = report.layouts[1].first_departure
    assert (departure.tensor, departure.split, departure.step) == ("centre:0", ("batch:x",), 1)
    assert f"centre at {__file__}:{centre.__code__.co_firstlineno}" in str(report)


def test_a_fault_in_the_backward_pass_alone_is_found():
    def middle(h):
        return mtf.cwise(tf.identity, [h], grad_function=lambda op, dy: [centred_by_slice(dy)])

    (result,) = check_layouts(classifier(middle), BATCHES, BY_BATCH).layouts
    assert result.loss.relative < 1e-6 < 1e-2 < result.gradients.relative
    assert result.gradients.name.startswith("first/")
    assert result.first_departure.tensor.endswith("gradients/centre:0")


def test_a_fault_in_the_optimizer_alone_is_found_however_small_the_step():
    class ClippingBySlice(mtf.optimize.SgdOptimizer):
        def apply_grad(self, grad, var):
            clipped = mtf.cwise(lambda g: g / tf.norm(g), [grad], name="clip")
            return super().apply_grad(clipped, var)

    model = classifier(optimizer=ClippingBySlice(1e-4))
    (result,) = check_layouts(model, BATCHES, [("x:2", "hidden:x")]).layouts
    assert not result.ok
    assert result.gradients.relative < 1e-5
    assert result.first_departure.tensor == "clip:0"


def test_generated_layouts_split_every_dimension_and_a_vanishing_gradient_passes():
    # The first bias has no effect, so its gradient is rounding, which Adafactor blows up to a step.
    model = classifier(lambda h: h - mtf.reduce_mean(h, reduced_dim=h.shape[0]))
    report = check_layouts(model, BATCHES)
    assert report.ok, report
    split = {rule.split(":")[0] for result in report.layouts for rule in result.layout.split(",")}
    assert split == {"batch", "inputs", "hidden", "classes"}


def test_rounding_at_a_corner_is_not_a_mismatch(caplog):
    # Stands for rounding: the sum is 1e-7 on one device and 2e-7 on two, either side of the corner.
    def model(mesh, features):
        x = mtf.import_tf_tensor(mesh, features, [("batch", 2)])
        w = mtf.get_variable(mesh, "w", [], initializer=tf.ones_initializer())
        rounding = mtf.reduce_sum(mtf.cwise(lambda t: t * 0 + 1e-7 / t.shape.num_elements(), [x]))
        return mtf.relu(w - 1 + (rounding - 1.5e-7)) + w

    with caplog.at_level("INFO", "meshipu"):
        report = check_layouts(model, [(np.ones(2, np.float32), None)], BY_BATCH)
    assert report.ok, report
    assert "differed by chance" in caplog.text


def test_labels_out_of_range_are_reported():
    batches = [(normal(6, 4), np.array([0, 1, 2, 3, -1, 0]))]
    with pytest.raises(UserError, match="label 3, but dimension classes has size 3"):
        check_layouts(classifier(), batches, BY_BATCH)


def test_gathers_of_activations_are_checked_on_request():
    def model(mesh, features):
        x = mtf.import_tf_tensor(mesh, features, "batch:2") * mtf.get_variable(mesh, "w", [])
        return mtf.gather(x, 2, x.shape[0])

    batches = [(normal(2), None)]
    assert check_layouts(model, batches, BY_BATCH).ok
    with pytest.raises(UserError, match="index 2, but dimension batch has size 2"):
        check_layouts(model, batches, BY_BATCH, check_indices=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "one or more"),
        ({"batches": [BATCHES[0], (normal(5, 4), np.zeros(5))]}, "Batch 2"),
        ({"batches": [(normal(6, 4) * np.nan, np.zeros(6, int))]}, "loss is nan in step 1"),
        ({"layouts": ["batch:x"]}, "as a pair"),
        ({"layouts": [("x:1", "batch:x")]}, "nothing to compare"),
        ({"layouts": [("x:2", "hiden:x")]}, "Did you mean 'hidden'"),
        ({"tolerance": 0}, "positive"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(UserError, match=message):
        check_layouts(classifier(), **{"batches": BATCHES, "layouts": BY_BATCH} | arguments)


FAULTY_MODEL = """
import tensorflow as tf
from meshipu import mtf

def model(mesh, features):
    x = mtf.import_tf_tensor(mesh, features, list(zip(["batch", "inputs"], features.shape)))
    h = mtf.layers.dense(x, mtf.Dimension("hidden", 4), x.shape[1:])
    h = mtf.slicewise(tf.nn.softmax, [h], splittable_dims=h.shape.dims, name="own_softmax")
    return mtf.reduce_sum(mtf.square(h))
"""


def test_the_command_exits_1_and_names_the_tensor(tmp_path, capsys):
    (tmp_path / "faulty.py").write_text(FAULTY_MODEL)
    np.savez(tmp_path / "data.npz", x=normal(40, 3), y=np.zeros(40))
    flags = [f"--model={tmp_path}/faulty.py:model", f"--data={tmp_path}/data.npz", "--batch_size=4"]
    assert main(["check", *flags, "--seed=0", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    (wrong,) = [result for result in report["layouts"] if not result["ok"]]
    assert report["ok"] is False
    assert wrong["first_departure"]["tensor"] == "own_softmax:0"


def test_the_command_takes_a_layout_and_says_which_flags_it_ignores(capsys):
    flags = ["--mesh_shape=x:3", "--layout=batch:x", "--train_steps=9", "--steps=2", "--seed=0"]
    assert main(["check", "--model=toy", *flags]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("ok: --mesh_shape=x:3 --layout=batch:x\n  loss ")
    assert "1 of 1 (steps 2, seed 0" in printed.out
    assert "ignores --train_steps" in printed.err


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", ["toy", "mnist", "gpt"])
def test_the_built_in_models_pass(model, precision, capsys):
    flags = [f"--model={model}", f"--precision={precision}", "--batch_size=8", "--seed=0"]
    assert main(["check", *flags]) == 0, capsys.readouterr().out
