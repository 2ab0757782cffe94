"""Says where each setting and weight of `gpt` and `llama` is in Hugging Face's models.

Importing and exporting both read this table.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from meshipu.pretrained.weights import Dims, Weight, linear, table

Params = Mapping[str, Any]
Variables = Iterator[tuple[str, Weight]]


@dataclass(frozen=True)
class Family:
    """The models of one `model_type`.

    Attributes:
        model: The built-in model that computes them.
        architecture: Their class in transformers.
        prefix: Starts the name of each tensor but the output layer.
        variables: Yields each variable with its name, given the parameters and the prefix.
        fields: Each parameter's field in the config, and what a config that lacks it means.
        implied: The parameters on which the family has no choice.
        fixed: The fields on which the model has no choice. One that is absent has the first value.
        aliases: Other names of fields.
        copies: Fields that an import passes over, and the parameter that an export gives them.
    """

    model: str
    architecture: str
    prefix: str
    variables: Callable[[Params, str], Variables]
    fields: Mapping[str, tuple[str, Any]]
    implied: Params = field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    copies: Mapping[str, str] = field(default_factory=dict)


def _gpt(params: Params, prefix: str) -> Variables:
    embed, d_ff = {"embed": params["width"]}, {"d_ff": params["d_ff"]}
    heads = {"heads": params["heads"], "d_head": params["width"] // params["heads"]}

    def norm(ours: str, theirs: str) -> Variables:
        for part, source in (("scale", "weight"), ("bias", "bias")):
            yield f"{ours}/layer_norm/layer_norm_{part}", table(f"{theirs}.{source}", embed)

    yield "embedding", table(f"{prefix}wte.weight", {"vocab": params["vocab"]} | embed)
    yield "positions", table(f"{prefix}wpe.weight", {"length": params["context"]} | embed)
    for number in range(params["layers"]):
        ours, theirs = f"layer_{number}", f"{prefix}h.{number}"
        projections = [f"{ours}/{part}" for part in ("query", "key", "value")]
        yield from norm(f"{ours}/attention_norm", f"{theirs}.ln_1")
        yield from linear(projections, f"{theirs}.attn.c_attn", embed, heads)
        yield from linear([f"{ours}/attention_output"], f"{theirs}.attn.c_proj", heads, embed)
        yield from norm(f"{ours}/mlp_norm", f"{theirs}.ln_2")
        yield from linear([f"{ours}/expand"], f"{theirs}.mlp.c_fc", embed, d_ff)
        yield from linear([f"{ours}/contract"], f"{theirs}.mlp.c_proj", d_ff, embed)
    yield from norm("final_norm", f"{prefix}ln_f")


def _llama(params: Params, prefix: str) -> Variables:
    embed, d_ff = {"embed": params["width"]}, {"d_ff": params["d_ff"]}
    vocab, group = {"vocab": params["vocab"]}, params["heads"] // params["kv_heads"]
    keys = queries = {"heads": params["kv_heads"], "d_head": params["d_head"]}
    if group > 1:
        queries = {"heads": params["kv_heads"], "group": group, "d_head": params["d_head"]}
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    layers: dict[str, tuple[str, Dims, Dims, bool]] = {
        "query": ("self_attn.q_proj", embed, queries, params["qkv_bias"]),
        "key": ("self_attn.k_proj", embed, keys, params["qkv_bias"]),
        "value": ("self_attn.v_proj", embed, keys, params["qkv_bias"]),
        "attention_output": ("self_attn.o_proj", queries, embed, params["output_bias"]),
        "gate": ("mlp.gate_proj", embed, d_ff, params["mlp_bias"]),
        "expand": ("mlp.up_proj", embed, d_ff, params["mlp_bias"]),
        "contract": ("mlp.down_proj", d_ff, embed, params["mlp_bias"]),
    }
    yield "embedding", table(f"{prefix}embed_tokens.weight", vocab | embed)
    for number in range(params["layers"]):
        ours, theirs = f"layer_{number}", f"{prefix}layers.{number}"
        for name, source in norms.items():
            yield f"{ours}/{name}/scale", table(f"{theirs}.{source}.weight", embed)
        for name, (source, inputs, outputs, bias) in layers.items():
            yield from linear(
                [f"{ours}/{name}"], f"{theirs}.{source}", inputs, outputs, bias, transposed=True
            )
    yield "final_norm/scale", table(f"{prefix}norm.weight", embed)
    if not params["tie_embedding"]:
        yield "output", table("lm_head.weight", vocab | embed)


_GPT2 = Family(
    "gpt",
    "GPT2LMHeadModel",
    "transformer.",
    _gpt,
    fields={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "d_ff": ("n_inner", None),
        "context": ("n_positions", 1024),
        "vocab": ("vocab_size", 50257),
        "dropout": ("resid_pdrop", 0.1),
    },
    fixed={
        "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "scale_attn_weights": (True,),
        "tie_word_embeddings": (True,),
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    copies={"attn_pdrop": "dropout", "embd_pdrop": "dropout", "n_ctx": "context"},
)
_SHARED = {
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "d_head": ("head_dim", None),
    "dropout": ("attention_dropout", 0.0),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "tie_embedding": ("tie_word_embeddings", False),
}
_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    "model.",
    _llama,
    fields={
        **_SHARED,
        "kv_heads": ("num_key_value_heads", None),
        "d_ff": ("intermediate_size", 11008),
        "context": ("max_position_embeddings", 2048),
        "vocab": ("vocab_size", 32000),
        "qkv_bias": ("attention_bias", False),
        "output_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
    },
    implied={"window": 0},
    fixed={"hidden_act": ("silu", "swish"), "sliding_window": (None,)},
)
_MISTRAL = replace(
    _LLAMA,
    architecture="MistralForCausalLM",
    fields={
        **_SHARED,
        "kv_heads": ("num_key_value_heads", 8),
        "d_ff": ("intermediate_size", 14336),
        "context": ("max_position_embeddings", 131072),
        "vocab": ("vocab_size", 32000),
        "window": ("sliding_window", 4096),
    },
    implied={"qkv_bias": False, "output_bias": False, "mlp_bias": False},
    fixed={"hidden_act": _LLAMA.fixed["hidden_act"]},
)
_QWEN2 = replace(
    _MISTRAL,
    architecture="Qwen2ForCausalLM",
    fields={
        **_MISTRAL.fields,
        "kv_heads": ("num_key_value_heads", 32),
        "d_ff": ("intermediate_size", 22016),
        "context": ("max_position_embeddings", 32768),
        "vocab": ("vocab_size", 151936),
    },
    implied={**_MISTRAL.implied, "qkv_bias": True},
)
# By `model_type`, in the order that an export tries them.
FAMILIES = {"gpt2": _GPT2, "llama": _LLAMA, "mistral": _MISTRAL, "qwen2": _QWEN2}
