"""The `gpt` model, with dropout, on a staged mesh under an Estimator."""

import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.ir.timetable import SCHEDULES
from meshipu.models import gpt
from meshipu.passes.pipeline import forming

pytestmark = pytest.mark.conformance

STEPS, BATCH = 20, 8
MESH = ("stage:2,replica:2,ipu:2", "batch:replica,heads:ipu,d_ff:ipu")
SMALL = {"width": 8, "heads": 2, "d_ff": 12, "length": 6, "warmup_steps": 2, "learning_rate": 0.02}


def params(small):
    return {**gpt.PARAMS, **(SMALL if small else {})}


@functools.cache
def examples(small):
    text = np.frombuffer(gpt.__doc__.encode() * 100, np.uint8)
    rows = text[: (STEPS + 2) * BATCH * (params(small)["length"] + 1)].reshape(
        (STEPS + 2) * BATCH, -1
    )
    return rows[:, :-1], rows[:, 1:]


def estimator(folder, small, *placement, **options):
    return meshipu.Estimator(
        gpt.model,
        *placement,
        model_dir=folder,
        params=params(small),
        seed=0,
        steps_per_run=1,
        **options,
    )


def train(trainee, small, last_step):
    def input_fn():
        return tf.data.Dataset.from_tensor_slices(examples(small)).batch(BATCH, drop_remainder=True)

    steps = []
    trainee.train(input_fn, max_steps=last_step, on_progress=steps.append)
    return [step.loss for step in steps]


@pytest.fixture
def pipelines():
    """Each pipeline's schedule, stages and micro-batches. The numbers alone cannot show them."""
    with mock.patch.object(forming, "pipeline", wraps=forming.pipeline) as build:
        yield lambda: {
            (timetable.name, len(timetable.places), count.literal)
            for timetable, count, *_ in (call.args for call in build.call_args_list)
        }


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    @functools.cache
    def losses(small):
        return train(estimator(tmp_path_factory.mktemp("one"), small), small, STEPS + 2)

    return losses


@pytest.mark.parametrize(
    "small, schedule",
    [(True, "grouped"), *(pytest.param(False, x, marks=pytest.mark.full) for x in SCHEDULES)],
)
def test_twenty_steps_follow_one_device_and_resume_there(
    small, schedule, one_device, pipelines, tmp_path
):
    assert params(small)["dropout"] > 0
    expected = one_device(small)
    found = train(
        estimator(tmp_path, small, *MESH, micro_batches=3, schedule=schedule), small, STEPS
    )
    found += train(estimator(tmp_path, small), small, STEPS + 2)
    assert pipelines() == {(schedule, 2, 3)}
    assert expected[-1] < 0.95 * expected[0]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_a_staged_mesh_evaluates_predicts_and_exports_a_one_device_checkpoint(pipelines, tmp_path):
    def input_fn():
        rows = tuple(x[: BATCH + 3] for x in examples(True))
        return tf.data.Dataset.from_tensor_slices(rows).batch(BATCH)

    plain = estimator(tmp_path, True)
    train(plain, True, 2)
    staged = estimator(tmp_path, True, "stage:2,x:2", "batch:x", micro_batches=3)
    assert staged.evaluate(input_fn) == pytest.approx(plain.evaluate(input_fn), rel=1e-5)
    assert pipelines() == {("interleaved", 2, 3)}
    found = [row["logits"] for row in staged.predict(input_fn)]
    served = tf.saved_model.load_v2(staged.export_saved_model(tmp_path / "export"))
    expected = served.signatures["serving_default"](tf.constant(examples(True)[0][: BATCH + 3]))
    np.testing.assert_allclose(found, expected["logits"], atol=1e-5)


@pytest.mark.full
def test_layouts_with_stages_can_be_checked(pipelines):
    batches = [tuple(x[:5] for x in examples(True))]
    report = meshipu.check_layouts(
        gpt.model, batches, [("stage:2", "")], params={**SMALL, "layers": 1}, micro_batches=2
    )
    assert report.ok
    assert pipelines() == {("interleaved", 2, 2)}
