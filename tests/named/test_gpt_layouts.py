"""The `gpt` model, with dropout, follows one loss curve under every layout."""

import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu.cli.options import JobOptions
from meshipu.cli.work import jobs
from meshipu.estimator.model import TRAIN, build_model
from tests.named.running import lower, started

pytestmark = pytest.mark.conformance

STEPS = 20
SMALL = {"width": "24", "d_ff": "40", "length": "16", "warmup_steps": "2"}
LAYOUTS = [
    ("x:2", "batch:x"),
    ("x:3", "batch:x"),
    ("x:2", "heads:x,d_ff:x,vocab:x"),
    ("x:3", "heads:x,d_ff:x,vocab:x"),
    ("x:2,y:2", "batch:x,heads:y,d_ff:y,vocab:y"),
    ("x:2,y:2,z:2", "batch:x,embed:y,length:z"),
    ("x:3", "length:x,heads:x,d_ff:x,vocab:x"),
    ("x:2,y:2,z:2", "batch:y+x,length:z,heads:z,d_ff:z"),
]


def losses(small, *placement):
    job = jobs.create(JobOptions("gpt", params=SMALL if small else {}, batch_size=6, seed=0))
    assert job.params["dropout"] > 0
    batches = [job.train.batch(job.seed, step, job.batch_size) for step in range(STEPS)]
    with tf.Graph().as_default():
        tf.train.get_or_create_global_step()
        inputs = tuple(tf.placeholder(x.dtype, x.shape) for x in batches[0])
        built = build_model(job.model, *inputs, TRAIN, job.params)
        lowering, config = lower(built.mesh, *placement)
        step = lowering.train_step(built.updates, [built.loss])
        with started(config) as session:
            return np.ravel([session.run(step, {inputs: batch})[1] for batch in batches])


first_losses = functools.cache(losses)


@pytest.mark.parametrize(
    ("small", "placement"),
    [
        (True, LAYOUTS[3]),
        *(pytest.param(False, x, marks=pytest.mark.full) for x in LAYOUTS),
    ],
    ids=str,
)
def test_twenty_steps_agree_with_one_device_and_repeat_bit_for_bit(small, placement):
    expected, found = first_losses(small), losses(small, *placement)
    assert expected[-1] < 0.95 * expected[0]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    np.testing.assert_array_equal(losses(small, *placement), found)
