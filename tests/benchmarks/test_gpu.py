"""The GPU benchmark works without TensorFlow, here at its small size, and notices wrong results."""

import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.contest import Turns
from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import checks, stored, worker
from benchmarks.workloads import GPU_WORKLOADS
from meshipu.backends.xla import settings
from meshipu.backends.xla.attention import blocks
from meshipu.backends.xla.functions import Function
from meshipu.ir.types import Symbol

ROOT, PEERS = Path(__file__).parents[2], Path(sys.prefix, "peers")


@pytest.mark.parametrize("name", GPU_WORKLOADS)
def test_the_stored_programs_are_current(name):
    is_current = lzma.decompress(stored.path_of(name).read_bytes()) == stored.translate(name)
    assert is_current, "Run `make benchmark-programs`, and commit the files that it writes."


def run(folder, *arguments, devices=1, paths=()):
    """As on a machine that has no TensorFlow."""
    (folder / "tensorflow.py").write_text("raise ImportError('There is no TensorFlow here.')")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [folder, *paths])),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        # Compiling takes most of the time, and speed does not matter here.
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
        "TORCHINDUCTOR_CACHE_DIR": str(folder),
    }
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def timed(output):
    return re.findall(r"^\| ([^|]+) \| [\d.]+ \| [\d,]+ \| [\d.]+ \| - \| \d+ \|$", output, re.M)


def test_the_small_size_runs_on_a_cpu(tmp_path):
    done = run(tmp_path, "--size=small", "--rounds=1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall("ok: .*bit-identical, attention: blocks", done.stdout)) == 4
    assert timed(done.stdout)[-2:] == ["JAX by hand", "meshipu"]


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.skipif(not (PEERS / "torch").exists(), reason="`make benchmark` installs PyTorch.")
def test_several_devices_are_checked_and_pytorch_agrees(tmp_path):
    done = run(tmp_path, "--size=small", "--rounds=1", devices=2, paths=[PEERS])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok: ") == 8
    assert timed(done.stdout) == ["torch.compile", "JAX by hand", "meshipu"]


@pytest.mark.full
def test_the_whole_size_needs_a_gpu(tmp_path):
    done = run(tmp_path)
    assert done.returncode == 1
    assert "JAX finds no GPU" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("name", benchmark.TOLERANCES)
def test_a_wrong_gradient_of_attention_is_noticed(name, monkeypatch):
    def wrong(*arguments, right=blocks.backward):
        by_query, *others = right(*arguments)
        return [by_query * 1.25, *others]

    monkeypatch.setattr(blocks, "backward", wrong)
    assert checks.Checks().compare(name, "a:1", "", 1, 1)["error"] > benchmark.TOLERANCES[name]


class Answering:
    def __init__(self, **answer):
        self._answer = answer

    def ask(self, *command):
        return self._answer


@pytest.mark.parametrize(
    "fault", [{"error": 0.2}, {"error": np.nan}, {"repeats": False}, {"attention": "not fused"}]
)
def test_nothing_is_timed_after_a_failed_check(fault):
    sound = {"error": 0.0, "repeats": True, "attention": "cuDNN"}
    benchmark.check(Answering(**sound), 1)
    with pytest.raises(SystemExit, match="4 of the checks failed"):
        benchmark.check(Answering(**sound | fault), 1)


def test_an_error_is_relative_and_keeps_nan():
    expected = {Symbol("w"): np.array([4.0, 1.0]), Symbol("w/adam_m"): np.array([0.5])}
    assert checks.largest_error(expected | {Symbol("w"): np.array([4.0, 2.0])}, expected) == 0.25
    assert np.isnan(checks.largest_error(expected | {Symbol("w/adam_m"): np.nan}, expected))


@pytest.mark.parametrize("engine", ["meshipu", "unordered"])
def test_only_one_contestant_compiles_without_the_deterministic_option(engine, monkeypatch):
    seen = []
    monkeypatch.setattr(
        Function, "compile", lambda _: seen.append(settings.compiler_options("gpu"))
    )
    worker.build(engine, "small", "cpu")
    assert ["xla_gpu_deterministic_ops" in x for x in seen] == [engine == "meshipu"]


def test_a_known_card_gets_its_share_of_peak(capsys):
    class Steady:
        def ask(self, command, count):
            return {"seconds": 0.02 * count, "peak_mb": 9000}

    benchmark.report(Turns({"jax": Steady()}, 1), ["jax"], "gpt2", "NVIDIA H100 80GB HBM3")
    # Six operations for each token and each weight of a matrix, and twelve for each pair's width.
    flops = 8192 * (6 * (12 * 12 * 768**2 + 50304 * 768) + 12 * 12 * 1024 * 768)
    row = f"| JAX by hand | 20.0 | 409,600 | 1.00 | {flops / 0.02 / 989e12:.1%} | 9000 |"
    assert row in capsys.readouterr().out
