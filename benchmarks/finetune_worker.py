"""One contestant of `benchmarks.finetune`, in a process of its own."""

import json
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contestants import Contestant
from benchmarks.serving import serve

RATE, DECAY, BETAS, CLIP_NORM = 1e-5, 0.01, (0.9, 0.95), 1.0

Run = Callable[[], Any]


def of_transformers(source: str, task: str, text: np.ndarray, count: int) -> Run:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens, labels = torch.tensor(text[:, :-1]).long(), torch.tensor(text[:, 1:]).long()
    if task == "generate":
        model.generation_config.eos_token_id = None
        options = {"max_new_tokens": count, "attention_mask": torch.ones_like(tokens)}
        return lambda: model.generate(tokens, do_sample=False, **options)[0, -count:].numpy()
    model.train()
    groups = [
        {"params": [x for x in model.parameters() if (x.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, DECAY), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, RATE, BETAS, fused=True)

    def step() -> float:
        logits = model(tokens, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def of_meshipu(source: str, task: str, text: np.ndarray, count: int) -> Run:
    from meshipu.compat.process import load_tensorflow, prepare_process

    prepare_process()
    load_tensorflow()
    import tensorflow as tf

    import meshipu
    from meshipu.models import llama
    from meshipu.nn.sampling import sample

    record = meshipu.checkpoint.read_record(source)
    assert record is not None
    params = {**record.settings["params"], "learning_rate": RATE, "weight_decay": DECAY}
    params |= {"warmup_steps": 0, "decay_steps": 10**9, "clip_norm": CLIP_NORM}
    tokens, labels = text[:, :-1], text[:, 1:]
    if task == "generate":
        estimator = meshipu.Estimator(llama.model, model_dir=source, params=params, batch_size=1)
        given = estimator.predictor(), tokens[0].tolist(), count, params["context"]
        return lambda: list(sample(*given, lambda logits, _: int(logits.argmax())))

    # The Estimator's own loop runs, and waits after each step until the next is asked for.
    asked, losses = threading.Semaphore(0), queue.Queue[float]()

    def on_progress(progress: "meshipu.Progress") -> None:
        losses.put(progress.loss)
        asked.acquire()

    def train() -> None:
        positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
        batch = {"tokens": tokens, "positions": positions}, labels
        asked.acquire()
        estimator.train(
            lambda step: tf.data.Dataset.from_tensors(batch).repeat(), on_progress=on_progress
        )

    def step() -> float:
        asked.release()
        return losses.get(timeout=600)

    estimator = meshipu.Estimator(
        llama.model,
        model_dir=tempfile.mkdtemp(dir=source),
        params=params,
        warm_start_from=source,
        steps_per_run=1,
    )
    threading.Thread(target=train, daemon=True).start()
    return step


class Model(Contestant):
    def __init__(
        self, name: str, source: str, task: str, rows: int, length: int, count: int = 0
    ) -> None:
        super().__init__([None])
        text = np.random.default_rng(0).integers(100, 10_000, (rows, length + 1), np.int32)
        make = of_meshipu if name == "meshipu" else of_transformers
        self._run = make(source, task, text, count)

    def run(self, batch: None) -> Any:
        return self._run()


if __name__ == "__main__":
    serve(lambda: Model(sys.argv[1], **json.loads(sys.argv[2])))
    os._exit(0)  # Training is still waiting for its next step.
