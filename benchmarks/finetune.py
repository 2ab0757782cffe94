"""Times SmolLM2-135M-Instruct's fine-tuning step and its generation, beside `transformers`.

It downloads the model. Both contestants use float32, AdamW and clipping, and must agree on three
steps' losses, or on the greedy tokens.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contest import Turns, launch, print_table, require_agreement

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# `make` installs PyTorch and transformers here, apart from our packages.
ENVIRONMENTS = {"transformers": {"PYTHONPATH": str(Path(sys.prefix, "oracle"))}, "meshipu": {}}
TASKS = {
    "A step on 2 rows of 512 tokens": {"task": "train", "rows": 2, "length": 512},
    "A step on 4 rows of 128 tokens": {"task": "train", "rows": 4, "length": 128},
    "64 tokens after a prompt of 32": {"task": "generate", "rows": 1, "length": 32, "count": 64},
}


def contest(title: str, folder: str, rounds: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, environment in ENVIRONMENTS.items():
            options = {"source": folder if name == "meshipu" else SOURCE, **TASKS[title]}
            command = ["benchmarks.finetune_worker", name, json.dumps(options)]
            workers[name] = stack.enter_context(launch(command, env=os.environ | environment))
        require_agreement({name: worker.ask("check") for name, worker in workers.items()})
        turns = Turns(workers, rounds)
    return [
        title,
        *(f"{turns.seconds(name):.2f}" for name in workers),
        f"{turns.speed_up('meshipu', over='transformers'):.2f}",
        *(f"{turns.peak_mb[name]:.0f}" for name in workers),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "meshipu", "import", SOURCE, f"--model_dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = [contest(title, folder, rounds) for title in TASKS]
    seconds, peaks = ([f"{name}, {unit}" for name in ENVIRONMENTS] for unit in ("s", "peak MB"))
    print_table(["SmolLM2-135M", *seconds, "Speed-up", *peaks], rows)


if __name__ == "__main__":
    main()
