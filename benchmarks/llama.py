"""Predicts the speed of Llama 3.1 8B on 8 H100s, beside the figures that torchtitan published.

    python -m benchmarks.llama

It runs nothing, and needs no GPU.
"""

from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu.models import llama
from meshipu.report import text

LLAMA_8B = {
    "layers": 32,
    "width": 4096,
    "heads": 32,
    "kv_heads": 8,
    "d_ff": 14336,
    "vocab": 128256,
    "length": 8192,
    "tie_embedding": False,
    "precision": "bfloat16",
}
GPUS, SEQUENCES, LENGTH = 8, 2, 8192
# Tokens a second on each GPU.
PUBLISHED = {"eager": 5762, "compiled": 6667}


def main() -> None:
    tokens = tf.TensorSpec([GPUS * SEQUENCES, LENGTH], tf.int32)
    print("| Recomputation | Memory | Step | Tokens a second on each GPU | Share of peak |", end="")
    print("".join(f" Over {count:,}, {name} |" for name, count in PUBLISHED.items()))
    print("| --- " * (5 + len(PUBLISHED)) + "|")
    for recompute in (True, False):
        job: dict[str, Any] = {"hardware": "h100", "shard_state": "weights"}
        x = meshipu.explain(
            llama.model,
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
