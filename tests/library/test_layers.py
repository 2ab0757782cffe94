"""Every kind of layer in the library trains, and decodes, alike on one device and on four."""

import importlib

import numpy as np
import pytest

from tests.library import models
from tests.library.models import (
    ONE,
    WIDTH,
    assert_same,
    attention,
    dense,
    experts,
    layers,
    moe,
    transformer,
)

pytestmark = pytest.mark.full

LAYOUT = ("rows:2,cols:2", "batch:rows,experts:rows,expert_x:rows,heads:cols,vocab:cols")


def module(name):
    return importlib.import_module(f"mesh_tensorflow.transformer.{name}")


def universal(**options):
    parts = [attention()]
    parts[0].set_name("attention")
    defaults = {
        "act_type": "basic",
        "act_max_steps": 1,
        "act_epsilon": 0.01,
        "num_rec_steps": 2,
        "num_inrecurrence_layers": 1,
        "position_start_index": None,
        "add_or_concat_timing_signal": "add",
        "step_timing_signal_type": "learned",
        "add_position_timing_signal": False,
        "add_step_timing_signal": True,
        "mix_with_transformer_before_ut": False,
        "mix_with_transformer_after_ut": False,
        "gates_inputs": "i",
        "gate_ffn_layer": "dense",
        "use_gated_transformer": False,
        "gating_type": "gru",
    }
    return module("universal_transformer").UTLayerStack(parts, **defaults | options)


def restacked(kind, **options):
    parts = models.stack([attention(), dense()]).layers
    return kind(parts, dropout_rate=0.1, norm_epsilon=1e-6, **options)


def heads(name, size):
    return [("heads", 2), (name, size)]


DECODERS = {
    "relative bias": lambda: [attention(relative_attention_type="bias")],
    "contextual bias": lambda: [attention(relative_attention_type="contextual")],
    "shared keys": lambda: [attention(shared_kv=True, num_memory_heads=1)],
    "z-loss": lambda: [attention(z_loss_coeff=0.1)],
    "local": lambda: [attention(layers.LocalSelfAttention, radius=3)],
    "synthesizer": lambda: [attention(layers.Synthesizer, synthesize_mode="dense_plus")],
    "talking heads": lambda: [
        layers.TalkingHeadsSelfAttention(heads("k", 2), heads("s", 3), heads("v", 1), 3, 4, 0.1)
    ],
    "bilinear": lambda: [layers.GeneralBilinearSelfAttention([("heads", 2)])],
    "branched": lambda: [attention(layers.BranchedSelfAttention)],
    "separable convolution": lambda: [layers.SeparableConv1DLayer(-2, 0, WIDTH)],
    "light convolution": lambda: [layers.LocalConvAttnBlock(-2, 0, WIDTH)],
    "dynamic convolution": lambda: [
        layers.LocalConvAttnBlock(-2, 0, WIDTH, attention_type="dynamic_conv")
    ],
    "parallel": lambda: [layers.ParallelLayer([dense, attention])],
    "evolved": lambda: [module("evolved_transformer").DecoderConvolutionalLayer(WIDTH, 0.1)],
    "fixup": lambda: [
        attention(
            module("fixup_layers").SelfAttentionFixup,
            num_blocks=2,
            fold_scaling_into_initializer=False,
        ),
        module("fixup_layers").DenseReluDenseFixup(12, num_blocks=2),
    ],
    "memory": lambda: [module("memory_layers").ProductKeyValueMemory(4, 3, 2, 2)],
    "recomputed": lambda: restacked(transformer.LayerStack, recompute_grads=True),
    "reversible": lambda: restacked(transformer.ReversibleLayerStack, recompute_grads=True),
    "universal": lambda: universal(recurrence_type="basic"),
    "universal, halting": lambda: universal(recurrence_type="act"),
    "universal, highway": lambda: universal(recurrence_type="highway"),
    "two levels of experts": lambda: [moe.MoE2D(2, 2, hidden_size=6, group_size=12)],
    "uneven experts": lambda: [
        experts(module("heterogeneous_moe").HeterogeneousMoE1D, moe_num_layers=2)
    ],
    **{
        f"{gating} experts": lambda gating=gating: [
            experts(moe_gating=gating, z_loss=0.1, ntlb_top_k=2)
        ]
        for gating in ("top_2", "top_n", "switch", "switch_max", "ntlb", "expert_selection")
    },
}
# These cannot decode one token at a time.
ENCODERS = {
    "experts' attention": lambda: [
        attention(layers.ExpertsSelfAttention, shared_kv=True, num_experts=4, hidden_size=6)
    ],
    "hybrid": lambda: [attention(attention_func="hybrid")],
    "convolution": lambda: [layers.Conv1DLayer(3, WIDTH)],
    "evolved encoder": lambda: [
        module("evolved_transformer").GatedLinearUnitLayer(),
        module("evolved_transformer").EncoderConvolutionalLayer(WIDTH, 0.1),
    ],
}


@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_training(name):
    def loss(m, layout):
        network = models.unitransformer((DECODERS | ENCODERS)[name](), layout)
        return models.language_loss(m, network)

    assert_same(models.train(loss, LAYOUT), models.train(loss, ONE))


@pytest.mark.parametrize("name", DECODERS)
def test_sampling(name):
    def ids(m, layout):
        return models.sampled(m, models.unitransformer(DECODERS[name](), layout), temperature=1.0)

    np.testing.assert_array_equal(models.decode(ids, LAYOUT), models.decode(ids, ONE))


def bert_with_experts(m, layout):
    options = {"position_signal": "relative_attention_bias", "residual_structure": "direct"}
    return models.bert_loss(m, layout, block_layers="attention,moe", **options)


def translation(m, layout):
    return models.translation_loss(m, models.bitransformer(layout))


@pytest.mark.parametrize(
    ("loss", "layout"),
    [
        (bert_with_experts, ("rows:2,cols:2", "batch:rows,experts:rows,num_heads:cols")),
        (translation, models.SPLIT),
    ],
)
def test_training_whole_models(loss, layout):
    assert_same(models.train(loss, layout), models.train(loss, ONE))
