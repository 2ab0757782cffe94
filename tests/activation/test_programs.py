"""Programs that have never heard of meshipu train, resume, evaluate and predict on a mesh."""

import json
import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.activation.commands import PROGRAMS, meshipu_run

MESH = ("--mesh_shape=rows:2;cols:2", "--layout=batch:rows;hidden:cols")


def weights(folder):
    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def served(export, points):
    with tf.Graph().as_default(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], export).signature_def["classify"]
        feeds = {signature.inputs["points"].name: points}
        return session.run(signature.outputs["probabilities"].name, feeds)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@pytest.mark.parametrize(
    "program, options, held_out, inner, outer",
    [
        ("classifier.py", ["--tf1"], slice(48, 54), lambda x: np.maximum(x, 0), softmax),
        pytest.param("regressor.py", [], slice(60, 66), np.tanh, np.array, marks=pytest.mark.full),
    ],
    ids=["Estimator", "TPUEstimator"],
)
@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("xla", marks=pytest.mark.full)])
def test_a_resumed_run_on_2x2_matches_one_device(
    program, options, held_out, inner, outer, tmp_path, backend
):
    script = PROGRAMS / program
    assert "meshipu" not in script.read_text().lower()

    def run(folder, *flags):
        chosen = [f"--backend={backend}"] if flags else []
        result = meshipu_run(*options, *chosen, script, f"--model_dir={tmp_path / folder}", *flags)
        assert not flags or f"CPU:3, with the {backend} back end" in result.stderr
        return json.loads(result.stdout)

    single = run("single")
    halfway = run("mesh", *MESH, "--steps=3")
    resumed = run("mesh", *MESH)

    assert (halfway["eval"]["global_step"], resumed["start"]) == (3, 3)
    assert resumed["eval"]["global_step"] == 6
    assert resumed["eval"]["loss"] != pytest.approx(halfway["eval"]["loss"], rel=1e-3)
    assert resumed["eval"] == pytest.approx(single["eval"], rel=1e-5)
    np.testing.assert_allclose(resumed["predictions"], single["predictions"], atol=1e-5)
    w, expected = weights(tmp_path / "mesh"), weights(tmp_path / "single")
    assert w.keys() == expected.keys()
    for name in w:
        np.testing.assert_allclose(w[name], expected[name], rtol=1e-4, atol=1e-6, err_msg=name)

    graph = (tmp_path / "mesh/graph.pbtxt").read_text()
    assert set(re.findall(r"device:CPU:(\d+)", graph)) == set("0" if backend == "xla" else "0123")
    points = np.random.default_rng(0).normal(size=(90, 4)).astype(np.float32)[held_out]
    code = inner(points @ w["inner/kernel"] + w["inner/bias"])
    by_hand = outer(code @ w["outer/kernel"] + w["outer/bias"])
    np.testing.assert_allclose(resumed["predictions"], by_hand, atol=1e-5)
    if "export" in resumed:
        np.testing.assert_allclose(served(resumed["export"], points), by_hand, atol=1e-5)
