"""Predicts the speed of Llama 3.1 8B on 8 H100s, beside the figures that torchtitan published.

    python -m benchmarks.llama

It runs nothing, and needs no GPU.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.report import text

LLAMA_8B = {
    "layers": 32,
    "embed": 4096,
    "heads": 8,  # Those of the keys. Each serves a `group` of queries.
    "group": 4,
    "d_head": 128,
    "d_ff": 14336,
    "vocab": 128256,
}
GPUS, SEQUENCES, LENGTH = 8, 2, 8192
# Tokens a second on each GPU.
PUBLISHED = {"eager": 5762, "compiled": 6667}


class _ClippedAdam(mtf.optimize.AdamWeightDecayOptimizer):
    def apply_grads(self, grads: Sequence[mtf.Tensor], variables: Sequence[Any]) -> Any:
        wide = [mtf.cast(x, tf.float32) for x in grads]
        shrink = mtf.rsqrt(mtf.maximum(mtf.add_n([mtf.reduce_sum(x * x) for x in wide]), 1.0))
        return super().apply_grads([x * shrink for x in wide], variables)


def model(
    mesh: mtf.Mesh, features: tf.Tensor, labels: tf.Tensor, params: Mapping[str, int]
) -> "meshipu.ModelOutput":
    """Its weights are float32, and it computes in bfloat16."""
    batch, length = map(mtf.Dimension, ("batch", "length"), features.shape.as_list())
    names = "embed", "heads", "group", "d_head", "d_ff", "vocab"
    embed, heads, group, d_head, d_ff, vocab = (mtf.Dimension(x, params[x]) for x in names)
    memory, pair = mtf.Dimension("memory", length.size), mtf.Dimension("d_head", d_head.size // 2)

    def weight(name: str, dims: list[mtf.Dimension], start: Any = None) -> mtf.Tensor:
        start = start or tf.random_normal_initializer(stddev=0.02)
        return mtf.get_variable(mesh, name, dims, activation_dtype=tf.bfloat16, initializer=start)

    def linear(x: mtf.Tensor, name: str, *outputs: mtf.Dimension) -> mtf.Tensor:
        return mtf.einsum([x, weight(name, [*x.shape[2:], *outputs])], [batch, length, *outputs])

    def norm(x: mtf.Tensor, name: str) -> mtf.Tensor:
        wide = mtf.cast(x, tf.float32)
        scale = mtf.rsqrt(mtf.reduce_mean(wide * wide, reduced_dim=embed) + 1e-5)
        return mtf.cast(wide * scale, x.dtype) * weight(name, [embed], tf.ones_initializer())

    def rotated(x: mtf.Tensor) -> mtf.Tensor:
        real, imaginary = mtf.split(x, d_head, 2)
        return mtf.concat([real * cos - imaginary * sin, real * sin + imaginary * cos], "d_head")

    def attention(x: mtf.Tensor) -> mtf.Tensor:
        query = rotated(linear(x, "query", heads, group, d_head)) * d_head.size**-0.5
        pairs = rotated(linear(x, "key", heads, d_head)), linear(x, "value", heads, d_head)
        key, value = (mtf.rename_dimension(y, length.name, memory.name) for y in pairs)
        scores = mtf.einsum([query, key], [batch, heads, group, length, memory])
        weights = mtf.cast(mtf.softmax(mtf.cast(scores, tf.float32) + mask, memory), x.dtype)
        return linear(mtf.einsum([weights, value], query.shape), "output", embed)

    def feed_forward(x: mtf.Tensor) -> mtf.Tensor:
        return linear(mtf.swish(linear(x, "gate", d_ff)) * linear(x, "up", d_ff), "down", embed)

    speeds = mtf.exp(mtf.range(mesh, pair, tf.float32) * (-math.log(5e5) / pair.size))
    angles = mtf.range(mesh, length, tf.float32) * speeds
    cos, sin = (mtf.cast(f(angles), tf.bfloat16) for f in (mtf.cos, mtf.sin))
    future = mtf.less(*(mtf.range(mesh, dim, tf.int32) for dim in (length, memory)))
    mask = mtf.cast(future, tf.float32) * -1e9
    tokens, targets = (mtf.import_tf_tensor(mesh, x, [batch, length]) for x in (features, labels))
    x = mtf.gather(weight("embedding", [vocab, embed]), tokens, vocab, [batch, length, embed])
    for layer in range(params["layers"]):
        with tf.variable_scope(f"layer_{layer}"):
            x += attention(norm(x, "attention_norm"))
            x += feed_forward(norm(x, "feed_forward_norm"))
    logits = mtf.cast(linear(norm(x, "final_norm"), "logits", vocab), tf.float32)
    loss = mtf.layers.softmax_cross_entropy_with_logits(logits, targets, vocab)
    return meshipu.ModelOutput(loss=loss, optimizer=_ClippedAdam(3e-4, weight_decay_rate=0.1))


def main() -> None:
    tokens = tf.TensorSpec([GPUS * SEQUENCES, LENGTH], tf.int32)
    print("| Recomputation | Memory | Step | Tokens a second on each GPU | Share of peak |", end="")
    print("".join(f" Over {count:,}, {name} |" for name, count in PUBLISHED.items()))
    print("| --- " * (5 + len(PUBLISHED)) + "|")
    for recompute in (True, False):
        job: dict[str, Any] = {"hardware": "h100", "shard_state": "weights"}
        x = meshipu.explain(
            model,
            (tokens, tokens),
            f"gpus:{GPUS}",
            "batch:gpus",
            params=LLAMA_8B,
            recompute=recompute,
            **job,
        )
        each = SEQUENCES * LENGTH / x.time.total
        cells = ["yes" if recompute else "no", text.size(x.memory), text.duration(x.time.total)]
        cells += [f"{each:,.0f}", f"{x.share_of_peak:.0%}"]
        print(f"| {' | '.join([*cells, *(f'{each / n:.2f}' for n in PUBLISHED.values())])} |")


if __name__ == "__main__":
    main()
