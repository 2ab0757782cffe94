"""Tiny models of Mesh TensorFlow's own library, on generated tokens."""

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import mtf
from tests.named.running import Model, dim

transformer, layers, moe = (
    mtf.transformer.transformer,
    mtf.transformer.transformer_layers,
    mtf.transformer.moe,
)

ONE = ("all:1", "")
SPLIT = ("rows:2,cols:2", "batch:rows,heads:cols,d_ff:cols,vocab:cols")
EXPERTS_SPLIT = ("rows:2,cols:2", "batch:rows,experts:rows,expert_hidden:cols,heads:cols")
BERT_SPLIT = ("rows:2,cols:2", "batch:rows,num_heads:cols,intermediate:cols,vocab:cols")
VOCAB, WIDTH = 14, 10


def tokens(batch=4, length=6, seed=0):
    """Each row ends with 1, and then padding."""
    rng = np.random.default_rng(seed)
    ids, ends = rng.integers(2, VOCAB, (batch, length)), rng.integers(2, length, (batch, 1))
    return np.where(np.arange(length) < ends, ids, np.arange(length) == ends)


def attention(kind=layers.SelfAttention, **options):
    return kind(**{"num_heads": 2, "key_value_size": 3, "dropout_rate": 0.1} | options)


def dense():
    return layers.DenseReluDense(hidden_size=12, dropout_rate=0.1)


def experts(kind=moe.MoE1D, **options):
    """So little capacity that tokens are dropped."""
    sizes = {"num_experts": 4, "hidden_size": 6, "group_size": 12, "min_expert_capacity": 2}
    return kind(**sizes | options)


def stack(parts):
    for number, part in enumerate(parts):
        part.set_name(f"layer_{number}")
    return transformer.LayerStack(parts, dropout_rate=0.1, norm_epsilon=1e-6)


def unitransformer(parts, layout, **options):
    defaults = {
        "d_model": WIDTH,
        "input_vocab_size": VOCAB,
        "output_vocab_size": VOCAB,
        "autoregressive": True,
        "max_length": 8,
        "vocab_divisor": 2,
        "mesh_shape": layout[0],
        "layout": layout[1],
    }
    return transformer.Unitransformer(
        stack(parts) if isinstance(parts, list) else parts, **defaults | options
    )


def bitransformer(layout, encoder=None, decoder=None):
    encoder = encoder or [attention(), dense()]
    decoder = decoder or [attention(), attention(layers.EncDecAttention)]
    return transformer.Bitransformer(
        unitransformer(
            encoder, layout, name="encoder", autoregressive=False, output_vocab_size=None
        ),
        unitransformer(decoder, layout, name="decoder"),
    )


def language_loss(m, network, masked=False, length=6):
    targets = m.tensor(tokens(length=length), "batch length")
    options = {"sequence_id": mtf.minimum(targets, 1)} if masked else {}
    inputs = transformer.autoregressive_inputs(targets)
    return network.call_simple(inputs, targets, compute_loss=True, **options)[1]


def translation_loss(m, network):
    inputs, targets = (m.tensor(tokens(seed=seed), "batch length") for seed in (1, 2))
    return network.call_simple(inputs, targets, compute_loss=True)[1]


def bert_loss(m, layout, **options):
    from mesh_tensorflow.bert import bert

    config = bert.BertConfig(
        VOCAB,
        d_model=WIDTH,
        max_position_embeddings=8,
        num_blocks=1,
        attention_num_heads=2,
        feedforward_intermediate_size=12,
        moe_num_experts=4,
        moe_intermediate_size=6,
        initializer_range=0.3,
        **options,
    )
    rng, ids = np.random.default_rng(3), m.tensor(tokens(), "batch seq")
    network = bert.BertModel(
        config, True, ids, mtf.minimum(ids, 1), mesh_shape=layout[0], layout=layout[1]
    )
    positions, labels = (m.tensor(rng.integers(0, n, (4, 3)), "batch masked") for n in (6, VOCAB))
    words = network.get_masked_lm_output(positions, labels, mtf.ones(m.mesh, labels.shape))[0]
    order = network.get_next_sentence_output(m.tensor([0, 1, 1, 0], "batch"))[0]
    return words + order + network.get_extra_loss()


def train(loss_of, layout, steps=2):
    """Returns the losses of plain gradient descent, and the variables after it."""
    with Model() as m:
        tf.train.get_or_create_global_step()
        loss = loss_of(m, layout)
        updates = m.minimize(loss, mtf.optimize.SgdOptimizer(0.1))
        return m.train(updates, steps, [loss], *layout)


def decode(ids_of, layout):
    with Model() as m:
        return m.run(ids_of(m, layout), *layout)


def sampled(m, network, batch=4, **options):
    prompts = tokens(batch, 8) * (np.arange(8) < 2)
    ids = network.sample_autoregressive(m.tensor(prompts, "batch length"), **options)
    return mtf.transpose(ids, [dim(ids, "batch"), dim(ids, "length")])


def assert_same(found, expected, atol=2e-5):
    tf.nest.assert_same_structure(found, expected)
    for x, y in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        assert np.isfinite(y).all()
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=atol)
