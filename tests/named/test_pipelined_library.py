"""Mesh TensorFlow's own models, which mark no stages, give the same numbers in a pipeline."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from tests.library import models
from tests.library.models import ONE, attention, dense, experts
from tests.named.running import Model

pytestmark = pytest.mark.conformance

STAGED = ("stage:2,x:2", "batch:x")
LOSSES = {
    "translation": lambda m: models.translation_loss(m, models.bitransformer(ONE)),
    "experts": lambda m: models.language_loss(
        m, models.unitransformer([attention(), experts()], ONE)
    ),
    "bert": lambda m: models.bert_loss(m, ONE),
}


def trained(name, *placement, **options):
    with Model() as m:
        tf.train.get_or_create_global_step()
        loss = LOSSES[name](m)
        updates = m.minimize(loss, mtf.optimize.MomentumOptimizer(0.1, 0.5))
        return m.train(updates, 2, [loss], *placement, **options)


@pytest.mark.full
@pytest.mark.parametrize("name, count", [("translation", 3), ("experts", 2), ("bert", 3)])
def test_training_takes_one_pass(name, count, caplog):
    models.assert_same(trained(name, *STAGED, micro_batches=count), trained(name))
    assert "twice" not in caplog.text


@pytest.mark.full
def test_a_decoding_loop_runs_on_a_staged_mesh():
    def ids(*placement, **options):
        with Model() as m:
            network = models.unitransformer([attention(), dense()], ONE)
            return m.run(
                models.sampled(m, network, batch=3, temperature=1.0), *placement, **options
            )

    np.testing.assert_array_equal(ids(*STAGED, micro_batches=2), ids())
