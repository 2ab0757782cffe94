"""Every correction to Mesh TensorFlow's model library, with what stock does wrong."""

from meshipu.named.corrections.entry import LazyCorrection
from meshipu.named.library import (
    attention,
    auto,
    experts,
    flags,
    prompts,
    renamed,
    stacks,
    vocabulary,
)

_PARSES = "Parses the program's whole command line, and fails on arguments that are not its own."
_NEEDS_MASK = "Fails in training without a padding mask."
_LAYER = (
    "Groups the tokens by the layout, so that other tokens are dropped. Fails without a layout, "
    "and on the hyperparameters that MoE2D, BERT and set_default_moe_hparams give it."
)
_RECOMPUTES = "Fails in decoding if recompute_grads is set."
_RENAMED = "Refuses or misreads the arguments of release 0.1.18."
_GATINGS = ("top_2", "top_n", "switch", "switch_max", "ntlb", "expert_selection")

CORRECTIONS = (
    LazyCorrection("simd_mesh_impl", "FLAGS", flags.OwnFlags, _PARSES),
    LazyCorrection("transformer.utils", "FLAGS", flags.OwnFlags, _PARSES),
    LazyCorrection(
        "bert.tokenization", "FLAGS", flags.OwnFlags, "Fails unless the program has parsed flags."
    ),
    LazyCorrection(
        "transformer.attention",
        "attention",
        attention.attention,
        "Fails without a context, which is its default, and on a z-loss without a padding mask.",
    ),
    LazyCorrection(
        "transformer.attention",
        "hybrid_attention",
        attention.hybrid_attention,
        "Refuses the z_loss_coeff that SelfAttention always passes.",
    ),
    LazyCorrection(
        "transformer.attention",
        "local_attention_1d",
        attention.local_attention_1d,
        "Fails on its default attention_kwargs, and on an argument that LocalSelfAttention passes.",
    ),
    LazyCorrection(
        "transformer.attention",
        "maybe_reshape_attention_input_for_2d_sharding",
        attention.reshape_for_idle_axis,
        "Fails without a bias, and if two dimensions share a mesh axis.",
    ),
    *(
        LazyCorrection("transformer.moe", f"_{name}_gating", experts.gating, _NEEDS_MASK)
        for name in _GATINGS
    ),
    LazyCorrection("transformer.moe", "transformer_moe_layer_v1", experts.layer, _LAYER),
    LazyCorrection("transformer.moe", "transformer_moe_layer_v2", experts.layer, _LAYER),
    LazyCorrection(
        "transformer.heterogeneous_moe", "transformer_moe_layer_v1", experts.layer, _LAYER
    ),
    LazyCorrection("transformer.moe", "MoE1D.__init__", renamed.experts, _RENAMED),
    LazyCorrection("transformer.utils", "infer_model", renamed.infer_model, _RENAMED),
    LazyCorrection("transformer.transformer", "LayerStack.call", stacks.call, _RECOMPUTES),
    LazyCorrection(
        "transformer.transformer", "ReversibleLayerStack.call", stacks.call, _RECOMPUTES
    ),
    LazyCorrection(
        "transformer.transformer",
        "Unitransformer.sample_autoregressive",
        prompts.sample,
        "Computes every position before the first token, however short the prompts are.",
    ),
    LazyCorrection(
        "transformer.vocabulary",
        "Vocabulary.decode_tf",
        vocabulary.absent,
        "Only raises, yet is called off a TPU, so the library's own vocabularies cannot predict.",
    ),
    LazyCorrection(
        "transformer.utils",
        "tpu_estimator_model_fn",
        vocabulary.scoring_ids,
        "Off a TPU, decodes the targets that it scores, which the library then takes for ids.",
    ),
    LazyCorrection(
        "auto_mtf.api",
        "_mesh_shape_iterator",
        auto.mesh_shapes,
        "Never ends unless the number of machines is a power of two.",
    ),
    LazyCorrection(
        "auto_mtf.print_cp_model_solution",
        "print_solution",
        auto.print_solution,
        "Takes the solver's model for a protocol buffer, which it no longer is in OR-Tools 9.15.",
    ),
)
