"""Measures `meshipu train` on generated data of two sizes, and its resumption early and late."""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.contest import print_table

FORMATS = ("txt", "jsonl", "parquet", "tfrecord", "jsonl.gz")
PIECE = 10**8  # A file is this much text, again and again. In Parquet it is a row group.
# It costs so little that the data is what is measured.
MODEL = """
from meshipu import mtf, nn

@nn.language_model({"length": 256})
def model(text, params):
    vocab = mtf.Dimension("vocab", params["vocab"])
    return mtf.broadcast(nn.weight(text.mesh, "odds", [vocab]), text.ids.shape + vocab)
"""


def generate(path: Path, kind: str, size: int) -> None:
    """Runs in a process of its own, since a child's peak memory starts at its parent's."""
    lines, rng = "".join(topics.values()).splitlines(), random.Random(0)
    texts, total = [], 0
    while total < PIECE:
        texts.append("\n".join(rng.choices(lines, k=rng.randrange(4, 50))))
        total += len(texts[-1])
    if kind == "parquet":
        import pyarrow
        from pyarrow import parquet

        table = pyarrow.table({"text": texts})
        with parquet.ParquetWriter(path, table.schema) as writer:
            for _ in range(size // PIECE):
                writer.write_table(table)
        return
    if kind == "tfrecord":
        import tensorflow as tf

        with tf.io.TFRecordWriter(str(path)) as records:
            for text in texts:
                example = tf.train.Example()
                example.features.feature["text"].bytes_list.value.append(text.encode())
                records.write(example.SerializeToString())
        piece = path.read_bytes()
    else:
        rows = texts if kind == "txt" else (json.dumps({"text": text}) for text in texts)
        piece = "".join(f"{row}\n" for row in rows).encode()
        piece = gzip.compress(piece, 6) if kind.endswith(".gz") else piece
    with open(path, "wb") as file:
        file.writelines([piece] * (size // PIECE))


def run(*words: object) -> list[str]:
    """Returns the CPU seconds and the peak megabytes of a Python program."""
    command = [sys.executable, *map(str, words)]
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            output.seek(0)
            raise SystemExit(output.read())
    return [f"{usage.ru_utime + usage.ru_stime:.1f}", f"{usage.ru_maxrss / 1024:.0f}"]


def measure(kind: str, size: int, resumes: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        model, data, folder = (Path(name, x) for x in ("model.py", f"data.{kind}", "run"))
        model.write_text(MODEL)
        run("-m", "benchmarks.data", kind, f"--write={data}", f"--sizes={size // 10**6}")

        def train(steps: int) -> list[str]:
            flags = [f"--model={model}:model", f"--data={data}", f"--model_dir={folder}"]
            flags += ["--batch_size=1", "--seed=0", "--log_every=1000", "--save_every=100000"]
            return run("-m", "meshipu", "train", *flags, f"--train_steps={steps}")

        figures = train(10)
        if resumes:
            early = train(11)
            train(100_000)
            rows = [["10", *early], ["100,000", *train(100_001)]]
            print_table([f"Resuming {kind} at step", "CPU seconds", "Peak MB"], rows)
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help=f"Of {', '.join(FORMATS)}.")
    parser.add_argument("--sizes", nargs="+", type=int, default=[500, 5000], help="In MB.")
    parser.add_argument("--write", type=Path, help="Only generate this file.")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"There is no format {unknown.pop()}.")
    sizes = [size * 10**6 for size in arguments.sizes]
    if min(sizes) < PIECE:
        parser.error(f"The least size is {PIECE // 10**6}.")
    if arguments.write:
        generate(arguments.write, arguments.formats[0], sizes[0])
        return
    rows = [
        [kind, f"{size // 10**6:,}", *measure(kind, size, (kind, size) == ("jsonl", sizes[-1]))]
        for kind in arguments.formats
        for size in sizes
    ]
    print_table(["Ten steps and an evaluation", "MB of data", "CPU seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
