"""`inspect` lists the newest intact checkpoint. `verify` reads every byte of every checkpoint.

DIR is a model directory, or one checkpoint, such as runs/mnist/model.ckpt-400. Neither command
changes a checkpoint. `verify` exits with status 1 if a checkpoint is damaged.
"""

import dataclasses
import json
from typing import Any

from absl import flags

from meshipu.cli import console, options
from meshipu.compat.process import load_tensorflow
from meshipu.errors import UserError, suggest

OPERANDS = ("inspect|verify", "DIR")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("json", False, "Print JSON instead of a table.", flag_values=values)


def run(values: flags.FlagValues, action: str, folder: str) -> int:
    actions = {"inspect": _inspect, "verify": _verify}
    if action not in actions:
        raise UserError(
            f"`meshipu checkpoint` cannot {action!r}.{suggest(action, actions)} "
            f"Write: meshipu checkpoint {' '.join(OPERANDS)}"
        )
    path = options.typed_path(folder)
    load_tensorflow()
    return actions[action](str(path), values.json)


def _inspect(path: str, as_json: bool) -> int:
    from meshipu import checkpoint

    contents = checkpoint.inspect(path)
    if as_json:
        console.print_json(dataclasses.asdict(contents))
        return 0
    facts: dict[str, Any] = {
        "checkpoint": contents.path,
        "step": contents.step,
        "size": f"{contents.bytes:,} bytes",
    }
    if record := contents.record:
        facts |= {
            "model": record.model,
            "seed": record.seed,
            "batch size": record.batch_size,
            "mesh shape": record.mesh_shape or "one device",
            "layout": record.layout or "none",
            "settings": json.dumps(record.settings),
        }
    _print_table([(name, str(value)) for name, value in facts.items()])
    print()
    rows = [("variable", "type", "shape")]
    for variable in contents.variables:
        sizes = [str(size) for size in variable.shape]
        if variable.dimensions:
            sizes = [f"{name}={size}" for name, size in zip(variable.dimensions, sizes)]
        rows.append((variable.name, variable.dtype, f"[{', '.join(sizes)}]"))
    _print_table(rows)
    return 0


def _verify(path: str, as_json: bool) -> int:
    from meshipu import checkpoint

    verdicts = checkpoint.verify(path)
    faults = [
        verdict.problem
        or (verdict.non_finite and f"NaN or infinity in {', '.join(verdict.non_finite)}")
        for verdict in verdicts
    ]
    if as_json:
        console.print_json([dataclasses.asdict(verdict) for verdict in verdicts])
    else:
        _print_table([(v.path, f"BAD: {f}" if f else "ok") for v, f in zip(verdicts, faults)])
    return int(any(faults))


def _print_table(rows: list[Any]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
