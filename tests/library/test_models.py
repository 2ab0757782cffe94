"""The library's models give the same numbers on one device and on a 2x2 mesh."""

import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from tests.library import models
from tests.library.models import ONE, SPLIT, assert_same, attention, dense, experts
from tests.named.running import Model, lower, started

pytestmark = pytest.mark.conformance


def unitransformer_loss(m, layout):
    return models.language_loss(m, models.unitransformer([attention(), dense()], layout), True)


def experts_loss(m, layout):
    return models.language_loss(m, models.unitransformer([attention(), experts()], layout))


# Each with its layout, and the shape of one variable's slices under it.
MODELS = {
    "unitransformer": (
        unitransformer_loss,
        SPLIT,
        ("transformer/layer_1/DenseReluDense/wi/kernel", (10, 6)),
    ),
    "experts": (
        experts_loss,
        models.EXPERTS_SPLIT,
        ("transformer/layer_1/MoE1D/wi/kernel", (2, 10, 3)),
    ),
    "bert": (models.bert_loss, models.BERT_SPLIT, ("bert/embeddings/word_embeddings", (64, 10))),
}


def run(name, layout, seed=0, start_from=None, save_to=None):
    """Takes three steps. Returns the losses and variables, the slices' shapes and collectives."""
    with Model() as m:
        tf.train.get_or_create_global_step()
        loss = MODELS[name][0](m, layout)
        updates = m.minimize(loss, mtf.optimize.MomentumOptimizer(0.1, 0.5))
        lowering, config = lower(m.mesh, *layout, seed=seed)
        step = lowering.train_step(updates, [loss])
        if start_from:
            tf.train.init_from_checkpoint(start_from, {"/": "/"})
        variables = {v.op.name: tf.convert_to_tensor(v) for v in tf.global_variables()}
        with started(config) as session:
            numbers = {"before": session.run(variables)}
            numbers["losses"] = [session.run(step)[1] for _ in range(3)]
            numbers["after"] = session.run(variables)
            if save_to:
                tf.train.Saver().save(session, save_to, write_meta_graph=False)
        slices = {v.name: tuple(v.get_master().storage.shape) for v in m.graph.all_variables}
        return numbers, slices, {(c.kind, c.axes) for c in lowering.collectives(*updates)}


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    @functools.cache
    def trained(name):
        checkpoint = str(tmp_path_factory.mktemp(name) / "model.ckpt")
        return run(name, ONE, save_to=checkpoint)[0], checkpoint

    return trained


@pytest.mark.parametrize("name", MODELS)
def test_training_on_2x2_matches_one_device(name, on_one_device):
    (_, layout, (variable, shape)), (expected, _) = MODELS[name], on_one_device(name)
    found, slices, collectives = run(name, layout)
    assert_same(found, expected)
    assert found["losses"][-1] < found["losses"][0]
    assert slices[variable] == shape
    assert ("all_reduce", ("cols",)) in collectives
    assert (("all_to_all", ("rows",)) in collectives) == (name == "experts")


@pytest.mark.parametrize("name", MODELS)
def test_so_does_training_from_a_checkpoint(name, on_one_device):
    saved, checkpoint = on_one_device(name)
    found, expected = (run(name, x, 1, checkpoint)[0] for x in (MODELS[name][1], ONE))
    assert_same(found["before"], saved["after"], atol=0)
    assert_same(found, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1.0, "sampling_keep_top_k": 5, "remove_partial_sequences": True}],
    ids=["greedy", "random"],
)
def test_sampling_agrees_even_on_a_batch_that_the_mesh_does_not_divide(options):
    def ids(m, layout):
        network = models.unitransformer([attention(), experts()], layout)
        return models.sampled(m, network, batch=3, **options)

    expected = models.decode(ids, ONE)
    assert len(np.unique(expected)) > 4
    np.testing.assert_array_equal(models.decode(ids, models.EXPERTS_SPLIT), expected)


def test_beam_search_agrees_even_on_a_batch_that_the_mesh_does_not_divide():
    def ids(m, layout):
        inputs = m.tensor(models.tokens(batch=3), "batch length")
        return models.bitransformer(layout).decode(inputs, beam_size=3, alpha=2.0)

    expected = models.decode(ids, ONE)
    assert len(np.unique(expected)) > 3
    np.testing.assert_array_equal(models.decode(ids, SPLIT), expected)
