"""What the example models share."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf
from meshipu.nn.optimizers import warmup_cosine

PRECISIONS = ("float32", "bfloat16", "float16")


def check_params(params: Mapping[str, Any], *sizes: str) -> None:
    """Refuses settings that are out of range. Those named in `sizes` must be at least 1."""
    rules = [(name, params[name] >= 1, "at least 1") for name in (*sizes, "decay_steps")]
    rules += [(name, params[name] >= 0, "at least 0") for name in ("warmup_steps", "weight_decay")]
    rules += [
        ("learning_rate", params["learning_rate"] > 0, "above 0"),
        ("dropout", 0 <= params.get("dropout", 0) < 1, "at least 0 and below 1"),
        ("precision", params["precision"] in PRECISIONS, f"one of {', '.join(PRECISIONS)}"),
    ]
    enforce(params, rules)


def enforce(params: Mapping[str, Any], rules: Iterable[tuple[str, bool, str]]) -> None:
    """Each rule is a setting's name, whether it is in range, and that range in words."""
    problems = [
        f"{name} is {params[name]!r}; it must be {rule}." for name, ok, rule in rules if not ok
    ]
    if problems:
        raise UserError(" ".join(f"Parameter {problem}" for problem in problems))


def adam(mesh: mtf.Mesh, params: Mapping[str, Any]) -> mtf.optimize.Optimizer:
    """Adam with a linear warm-up, then a cosine decay to a twentieth of the rate.

    The schedule ends at `decay_steps`, not at the step that a run is asked to reach, so stopping
    early and resuming changes nothing.
    """
    beta_1, beta_2, done = 0.9, 0.99, tf.train.get_or_create_global_step()
    schedule = warmup_cosine(params["learning_rate"], params["warmup_steps"], params["decay_steps"])
    # Mesh TensorFlow's Adam leaves out the correction for moments that start at zero.
    step = tf.cast(done, tf.float32) + 1
    rate = schedule(done) * (tf.sqrt(1 - beta_2**step) / (1 - beta_1**step))
    return mtf.optimize.AdamWeightDecayOptimizer(
        mtf.import_tf_tensor(mesh, rate, name="learning_rate"),
        weight_decay_rate=params["weight_decay"],
        beta_1=beta_1,
        beta_2=beta_2,
        exclude_from_weight_decay=["bias", "layer_norm"],
    )
