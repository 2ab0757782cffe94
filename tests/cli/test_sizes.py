"""Work that cannot fit. Each size is far beyond any machine."""

import json
import os
import re
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import meshipu
from meshipu.cost import room
from meshipu.data.order import shuffled
from meshipu.models import gpt
from meshipu.runtime import servers
from tests.cli.runs import MESHIPU, SMALL_GPT

pytestmark = pytest.mark.timeout(120)


def needed(message):
    return 1e9 * float(re.search(r"needs at least ([\d,.]+) GB", message)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("words", "least"),
    [
        ("train --model=mnist --batch_size=2000000000", 2e9 * 28**2),
        # Each of two layers has four square matrices, and Adam two slots for each.
        ("train --model=gpt --params=width=10000000", 2 * 4 * 1e14 * 3 * 4),
        ("train --model=gpt --params=layers=100000000", 1e8 * 12 * 128**2 * 3 * 4),
        # Each layer keeps at least its input, queries, keys and values.
        ("train --model=gpt --batch_size=10000000", 1e7 * 64 * 128 * 2 * 4 * 4),
        ("train --model=gpt --batch_size=10000000 --micro_batches=2", 5e6 * 64 * 128 * 2 * 4 * 4),
        ("sweep --model=gpt --try=recompute --params=layers=100000000", 1e8 * 12 * 128**2 * 3 * 4),
        ("check --model=gpt --params=width=10000000", 2 * 4 * 1e14 * 3 * 4),
        ("train --model=sales --params=hidden=10000000", 1e14 * 4),
        ("train --model=sales --params=layers=10000000000", 1e10 * 64**2 * 4),
        ("train --model=sales --batch_size=1000000 --params=layers=1,hidden=10000000", 1e13 * 4),
    ],
)
def test_it_is_refused_with_what_it_needs_and_leaves_nothing(refusal, words, least):
    message = refusal(*words.split())
    assert least <= needed(message) < 20 * least
    assert str(room.of_process()) in message and "Lower" in message
    assert not os.listdir()


def test_a_batch_that_fits_is_refused_if_shuffling_it_does_not(refusal, monkeypatch):
    tracemalloc.start()
    shuffled(3600, 0, 0, 10**5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr(room, "of_process", lambda: room.Room(24e9, "here"))
    assert 24e9 < needed(refusal("train", "--model=toy", "--batch_size=1000000000")) < peak * 10**4


def test_a_trained_model_is_refused_too_and_keeps_its_folder(cli, refusal):
    cli("train", *SMALL_GPT, "--train_steps=1", "--model_dir=run")
    before = set(Path("run").glob("model.ckpt*"))
    for words in (
        "eval --batch_size=2000000000",
        "predict --params=layers=10000000000",
        "export --params=width=12000000",
        "train --train_steps=2 --params=width=12000000 --allow_changes",
    ):
        assert needed(refusal(*words.split(), "--model_dir=run")) > 1e12
    assert before and set(Path("run").glob("model.ckpt*")) == before


def test_an_estimator_refuses_as_the_command_does(tmp_path):
    estimator = meshipu.Estimator(gpt.model, model_dir=tmp_path, params={"width": 10**7})
    tokens = np.zeros((2, 64), np.int32)
    with pytest.raises(meshipu.UserError, match="needs at least"):
        estimator.train(lambda: tf.data.Dataset.from_tensors((tokens, tokens)), max_steps=1)


def test_explain_prices_what_cannot_run_here(cli):
    assert (
        cli("explain", "--model=toy", f"--params=hidden={10**13}", "--json").json["memory"] > 1e14
    )


def test_workers_add_memory_until_their_host_is_full(monkeypatch):
    limits = [("a", (3, 10)), ("a", (4, 10)), ("b", (20, 20)), ("b", (20, 20))]
    workers = [servers.Worker("", None, host, [], memory) for host, memory in limits]
    monkeypatch.setattr(servers, "_workers", workers)
    assert servers.room().bytes == 3 + 4 + 20


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        "--model=gpt --batch_size=128",
        "--model=gpt --batch_size=128 --recompute",
        "--model=gpt --batch_size=128 --mesh_shape=stage:2 --micro_batches=4",
        "--model=gpt --batch_size=4 --params=length=1024",
        "--model=gpt --batch_size=2 --params=width=512 --mesh_shape=replica:2 "
        "--layout=batch:replica --shard_state=weights",
        "--model=toy --params=hidden=100000",
        "--model=mnist --batch_size=500",
        "--model=sales --batch_size=8192",
        "--model=cosmoflow",
    ],
)
def test_the_bound_is_below_the_measured_peak(cli, monkeypatch, flags):
    subprocess.run([*MESHIPU, "trial", "peak.json", "--count", *flags.split()], check=True)
    peak = json.loads(Path("peak.json").read_text())["memory"]
    for share, status in (1, "ok"), (1 / 8, "out of memory"):
        monkeypatch.setattr(servers, "room", lambda share=share: room.Room(share * peak, "here"))
        Path(status).mkdir()
        cli("trial", f"{status}/result.json", *flags.split())
        assert json.loads(Path(status, "result.json").read_text())["status"] == status
