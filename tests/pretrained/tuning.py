"""Fine-tunes with `meshipu train`, and says how PyTorch is to take the same steps."""

import json
import math
from pathlib import Path

import tensorflow.compat.v1 as tf

from meshipu.cli.options import JobOptions
from meshipu.cli.work import jobs
from tests.pretrained import ours

STEPS = 20


def write_chats(folder, system=()):
    """Two files of short conversations."""
    Path(folder).mkdir()
    for name, numbers in (("low", range(30)), ("high", range(30, 60))):
        turns = [[*system, ("user", f"{n}+1?"), ("assistant", f"It is {n + 1}.")] for n in numbers]
        chats = [{"messages": [{"role": a, "content": b} for a, b in chat]} for chat in turns]
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in chats))


def task(source, folder, tokens):
    """The oracle's task for the run in `folder`, which started from an import of `source`."""
    settings = ours.settings(folder)
    job, params = jobs.create(JobOptions(), settings), settings.params
    with tf.Graph().as_default(), tf.Session() as session:
        batch = tf.data.make_one_shot_iterator(job.training_input(0)).get_next()
        batches = [session.run(batch) for _ in range(STEPS)]
    batches = [(x if isinstance(x, dict) else {"tokens": x}, labels) for x, labels in batches]
    rates = [
        params["learning_rate"]
        * min(step / params["warmup_steps"], 1)
        * (0.05 + 0.95 * math.cos(math.pi / 2 * step / params["decay_steps"]) ** 2)
        for step in range(1, STEPS + 1)
    ]
    arguments = {key: params[key] for key in ("weight_decay", "clip_norm")}
    arguments |= {"batches": batches, "rates": rates, "betas": (0.9, 0.95), "tokens": tokens}
    return "tune", {"name": str(source), **arguments}
