"""Reads what a run leaves in its model directory."""

import json
import sys
from pathlib import Path

import tensorflow as tf

MESHIPU = [sys.executable, "-m", "meshipu"]
# Dropout is left at its default. Heads and d_ff divide by 2 and by 3; the vocabulary only by 2.
SMALL_GPT = [
    "--model=gpt",
    "--params=layers=1,width=24,heads=6,d_ff=36,length=10,decay_steps=1000",
    f"--data={Path(__file__).parents[2] / 'LICENSE'}",
    "--batch_size=6",
    "--seed=3",
    "--log_every=1",
]


def rows(folder):
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def losses(folder):
    """The (step, loss) pairs of metrics.jsonl."""
    return [(row["step"], row["loss"]) for row in rows(folder)]


def weights(folder):
    """Every tensor of the newest checkpoint, as stock TensorFlow reads it."""
    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
