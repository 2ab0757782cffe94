"""Times the start-up of the reference GPT on large meshes, beside stock. One run each."""

import argparse

from benchmarks.contest import print_table
from benchmarks.entries import ENTRIES

MODEL_PARALLEL = "batch:replica,heads:ipu,d_ff:ipu,vocab:ipu"


def time_start(side: int, through_first_step: bool) -> None:
    mesh_shape, seconds, rows = f"replica:{side},ipu:{side}", {}, []
    for name in ("stock", "meshipu"):
        with ENTRIES[name].launch("gpt", mesh_shape=mesh_shape, layout=MODEL_PARALLEL) as worker:
            seconds[name], nodes = worker.built["seconds"], worker.ask("nodes")["nodes"]
            if through_first_step:
                seconds[name] += worker.ask("start", False)["seconds"]
                seconds[name] += worker.ask("step", 1)["seconds"]
        share = seconds[name] / seconds["stock"]
        rows.append([ENTRIES[name].title, f"{seconds[name]:.1f}", f"{share:.3f}", f"{nodes:,}"])
    what = "through the first step" if through_first_step else "building"
    print_table([f"gpt, {side}x{side}, {what}", "Seconds", "Share of stock's", "Nodes"], rows)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    time_start(8, through_first_step=False)
    time_start(4, through_first_step=True)


if __name__ == "__main__":
    main()
