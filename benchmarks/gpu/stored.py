"""The whole programs of the GPT steps, as files. Run this module to write them again.

They are taken before any pass, so they change only with the model or its translation.
"""

import lzma
import tempfile
from pathlib import Path

from benchmarks.workloads import GPU_WORKLOADS
from meshipu import durable
from meshipu.ir import stored
from meshipu.ir.program import Program, needed


def path_of(name: str) -> Path:
    return Path(__file__).with_name("programs") / f"{name}.json.xz"


def load(name: str) -> Program:
    """Its inputs are the tokens and their targets. Its results are the writes, then the loss."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        path.write_bytes(lzma.decompress(path_of(name).read_bytes()))
        return stored.load(path)


def translate(name: str) -> bytes:
    """What a file should hold, before compression. This alone needs TensorFlow."""
    from benchmarks.contestants.mesh import Step
    from meshipu.named.table import TABLE
    from meshipu.named.translation import Translation
    from meshipu.named.weightless import weightless

    workload = GPU_WORKLOADS[name]
    with weightless():
        step = Step(workload, workload.batches()[0])
        whole = Translation(step.graph, step.graph.operations, None, TABLE).finish([step.result])
    program = whole.program
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        stored.save(program.with_instructions(needed(program.instructions, program.results)), path)
        return path.read_bytes()


def main() -> None:
    from meshipu.compat.process import load_tensorflow, prepare_process

    prepare_process()
    load_tensorflow()
    for name in GPU_WORKLOADS:
        durable.replace(path_of(name), lzma.compress(translate(name)))
        print(f"{path_of(name)}: {path_of(name).stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
