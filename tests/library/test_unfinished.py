"""What the library accepts is carried out, or refused."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf
from tests.library import models
from tests.library.models import ONE, attention, layers
from tests.named.running import Model

EXPERTS = {"shared_kv": True, "num_experts": 4, "hidden_size": 6}


def test_bert_drops_attention_at_the_rate_that_it_is_given():
    def loss(rate):
        with Model() as m:
            rates = {"layer_output_dropout_prob": 0.0, "attention_probs_dropout_prob": rate}
            return m.run(models.bert_loss(m, ONE, **rates))

    assert loss(0.0) == loss(0.0) != loss(0.5)


def test_bert_refuses_a_dropout_that_it_lacks():
    with Model() as m, pytest.raises(UserError, match="no such dropout"):
        models.bert_loss(m, ONE, feedforward_intermediate_dropout_prob=0.1)


def test_attention_with_experts_sees_earlier_tokens_and_no_later_ones():
    def logits(tokens):
        with Model() as m:
            parts = [attention(layers.ExpertsSelfAttention, expert_computation="q", **EXPERTS)]
            network, ids = models.unitransformer(parts, ONE), m.tensor([tokens], "batch length")
            y = network.call_simple(ids, ids, False, mode=tf.estimator.ModeKeys.EVAL)[0]
            return m.run(mtf.reduce_max(y, output_shape=ids.shape))[0]

    moved = ~np.isclose(logits([2, 3, 4, 5]), logits([2, 6, 4, 5]))
    assert moved.tolist() == [False, True, True, True]


def test_attention_with_experts_over_an_encoder_is_refused():
    network = models.bitransformer(ONE, None, [attention(layers.ExpertsEncDecAttention, **EXPERTS)])
    with Model() as m, pytest.raises(UserError, match="never reads the encoder"):
        models.translation_loss(m, network)
