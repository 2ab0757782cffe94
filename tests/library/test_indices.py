"""The library keeps the zeros that it counts on, and refuses tokens beyond its vocabulary."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from tests.library import models
from tests.named.running import Model

pytestmark = pytest.mark.conformance

VOCAB, WIDTH = mtf.Dimension("vocab", 7), mtf.Dimension("d_model", 4)
CLUSTERS = [{"token_count": 3, "embedding_size": 4}, {"token_count": 4, "embedding_size": 4}]
Refused = tf.errors.InvalidArgumentError


def clustered(m, path):
    module, name = path.split(".")
    kind = getattr(importlib.import_module(f"mesh_tensorflow.transformer.{module}"), name)
    return kind(m.mesh, VOCAB, WIDTH, mtf.VariableDType(), "embedding", None, clusters=CLUSTERS)


@pytest.mark.parametrize(
    "path",
    ["vocab_embeddings.AdaptiveVocabEmbedding", "adaptive_softmax.AdaptiveSoftmaxVocabEmbedding"],
)
def test_clusters_share_out_the_vocabulary_and_nothing_beyond_it(path):
    def embed(ids):
        with Model() as m:
            rows = clustered(m, path).ids_to_embedding(m.tensor(ids, "length"), None)
            return m.run([rows, *(v.value for v in m.graph.all_variables)])

    rows, head, tail = embed([6, 0, -1, 3, 2])
    np.testing.assert_array_equal(rows, [tail[3], head[0], np.zeros(4), tail[0], head[2]])
    with pytest.raises(Refused, match="id 7, but dimension vocab has size 7"):
        embed([1, 7])


def test_the_adaptive_softmax_is_a_distribution_over_all_clusters():
    with Model() as m:
        embedding = clustered(m, "adaptive_softmax.AdaptiveSoftmaxVocabEmbedding")
        hidden, targets = m.tensor(np.eye(4), "length d_model"), [6, 1, 3, 2]
        decoder = SimpleNamespace(z_loss=0, loss_denominator=lambda *_: 1.0)
        context = SimpleNamespace(activation_dtype=tf.float32, num_microbatches=1, mode="eval")
        loss = embedding.compute_loss(decoder, hidden, m.tensor(targets, "length"), context)
        loss, logits = m.run([loss, embedding.hidden_to_logits(hidden, context)])
    np.testing.assert_allclose(loss, -logits[range(4), targets].sum(), rtol=1e-5)


def test_a_finished_text_may_run_past_the_last_position():
    prompts = models.tokens(2, 8).clip(2) * (np.arange(8) < [[7], [1]])
    with Model() as m:
        network = models.unitransformer([models.attention()], models.ONE, max_length=8)
        ids = network.sample_autoregressive(m.tensor(prompts, "batch length"), stop_at_token=-1)
        ids = m.run(mtf.transpose(ids, "batch:2,length:8"))
    np.testing.assert_array_equal(ids[prompts > 0], prompts[prompts > 0])


def test_a_target_beyond_the_vocabulary_is_refused():
    with Model() as m:
        network = models.unitransformer([models.dense()], models.ONE)
        inputs, targets = (m.tensor([[2, x]], "batch length") for x in (3, models.VOCAB))
        with pytest.raises(Refused, match=f"label {models.VOCAB}, but dimension vocab"):
            m.run(network.call_simple(inputs, targets, compute_loss=True)[1])
