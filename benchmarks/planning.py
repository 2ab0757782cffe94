"""How good the planner's predictions are, and how long they take for a very large model.

    python -m benchmarks.planning [large] [gpt] [mnist]

`gpt` and `mnist` really run their layouts, so nothing else should be running.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from meshipu.compat.process import load_tensorflow, prepare_process
from meshipu.plan.hardware import Hardware, Link
from meshipu.report import profiles, text
from meshipu.report.explanation import Choice

LARGE = [
    "--model=gpt",
    "--params=layers=96,width=12288,heads=96,d_ff=49152,length=2048,vocab=50257",
    "--precision=bfloat16",
    "--batch_size=1536",
]
LARGE_LAYOUT = [
    "--mesh_shape=stage:16,replica:8,model:8",
    "--layout=batch:replica,heads:model,d_ff:model,vocab:model",
    "--micro_batches=192",
]
CLUSTER = Hardware(
    name="imagined accelerators, 8 on a host",
    memory=80e9,
    product_flops=2e14,
    convolution_flops=1.5e14,
    element_flops=2e13,
    memory_bandwidth=1.5e12,
    kernel_latency=5e-6,
    call_latency=2e-5,
    inside_host=Link(2e11, 1e-5),
    between_hosts=Link(2e10, 2e-5),
    devices_per_host=8,
)

_MEGATRON = "heads:m,d_ff:m,vocab:m"
LAYOUTS = {
    "gpt": [
        Choice(),
        Choice(micro_batches=8),
        Choice(recompute=True),
        Choice("r:2", "batch:r"),
        Choice("r:2", "batch:r", shard_state="weights"),
        Choice("m:2", _MEGATRON),
        Choice("m:2", "vocab:m"),
        Choice("m:2", "embed:m"),
        Choice("stage:2", micro_batches=4),
        Choice("r:4", "batch:r", shard_state="optimizer"),
        Choice("r:2,m:2", f"batch:r,{_MEGATRON}"),
        Choice("m:4", "d_ff:m"),
    ],
    "mnist": [
        Choice(),
        Choice(micro_batches=10),
        Choice("r:2", "batch:r"),
        Choice("r:2", "batch:r", shard_state="weights"),
        Choice("m:2", "hidden:m"),
        Choice("m:2", "filters_2:m"),
        Choice("m:2", "rows:m"),
        Choice("stage:2", micro_batches=4),
        Choice("r:4", "batch:r", shard_state="optimizer"),
        Choice("r:2,m:2", "batch:r,hidden:m"),
        Choice("m:4", "hidden:m"),
        Choice("r:8", "batch:r"),
    ],
}
_SECONDS = 1.0


def large(folder: Path) -> None:
    """Times whole commands, the import of TensorFlow included."""
    profile = folder / "cluster.toml"
    profile.write_text(profiles.to_text(CLUSTER))
    print("| 175 billion parameters, 1,024 devices | CPU seconds | Peak GB |\n| --- | --- | --- |")
    for command, own in (("explain", LARGE_LAYOUT), ("plan", ["--devices=1024", "--top=3"])):
        words = [sys.executable, "-m", "meshipu", command, *LARGE, *own, f"--hardware={profile}"]
        with (folder / command).open("w") as output:
            _, status, usage = os.wait4(subprocess.Popen(words, stdout=output).pid, 0)
        if status:
            sys.exit(f"meshipu {command} failed:\n{(folder / command).read_text()}")
        seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
        print(f"| `meshipu {command}` | {seconds:.1f} | {gigabytes:.2f} |", flush=True)
    print(f"\n{(folder / 'plan').read_text()}")


def accuracy(model: str, hardware: Hardware, folder: Path) -> None:
    from meshipu.cli import explain, jobs, options, sweeping

    explainer = explain.explainer(jobs.create(options.JobOptions(model=model)), hardware)
    job = [f"--model={model}", "--seed=0"]
    sweep = sweeping.run_sweep(
        job, LAYOUTS[model], folder / model, predict=explainer.explain, seconds=_SECONDS
    )
    print(f"| {model} | Step, ms | Predicted | Peak, MB | Predicted | Error |\n{'| --- ' * 6}|")
    errors, times = [], []
    for x in sweep.ranked:
        if not (x.step_seconds and x.predicted_step_seconds and x.memory and x.predicted_memory):
            sys.exit(f"{x.label} has no result: {x.status}. {x.message}")
        errors.append(x.predicted_memory / x.memory - 1)
        times.append((x.predicted_step_seconds, x.step_seconds, x.label))
        figures = [1e3 * x.step_seconds, 1e3 * x.predicted_step_seconds]
        figures += [x.memory / 1e6, x.predicted_memory / 1e6]
        print(f"| {x.label} | {' | '.join(f'{y:.1f}' for y in figures)} | {errors[-1]:+.0%} |")
    (_, chosen, label), best = min(times), times[0][1]
    within = sum(abs(error) <= 0.25 for error in errors)
    print(
        f"\nThe first choice ({label}) takes {text.duration(chosen)}, {chosen / best - 1:.0%} more "
        f"than the best.\nMemory is within 25% for {within} of {len(errors)}; the worst error is "
        f"{max(errors, key=abs):+.0%}.\nThe rank correlation is {sweep.rank_correlation:.2f}.\n",
        flush=True,
    )


def main(parts: list[str]) -> None:
    if unknown := set(parts) - {"large", *LAYOUTS}:
        sys.exit(f"There is no part {min(unknown)!r}.\n{__doc__}")
    prepare_process()
    with tempfile.TemporaryDirectory() as folder:
        # First, since a child's peak memory starts at what its parent holds.
        if "large" in parts:
            large(Path(folder))
        if models := [model for model in LAYOUTS if model in parts]:
            load_tensorflow()
            from meshipu.report.measuring import measure_hardware

            hardware = measure_hardware()
            print(profiles.to_text(hardware))
            for model in models:
                accuracy(model, hardware, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:] or ["large", *LAYOUTS])
