"""Prints one JSON object: the loss and the model's metrics, averaged over every example once.

The model and its settings come from the checkpoint. It runs on one device unless given a mesh.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from meshipu.cli import console, options, trained
from meshipu.data import Examples

if TYPE_CHECKING:
    import meshipu


def define_flags(values: flags.FlagValues) -> None:
    options.define_trained(values)
    trained.define_examples(values)
    options.define_layout(values)


def run(values: flags.FlagValues) -> int:
    model = trained.load(values)
    parts = trained.examples(model, values)
    for part in parts:
        model.job.require_labels(part)
    estimator = model.job.estimator(model.folder, strict=True)
    # Other examples get a TensorBoard run of their own, apart from the held-out curve.
    name = "other" if options.given(values, "data", "split") else None
    console.print_json(
        evaluate(
            estimator, parts, model.job.batch_size, checkpoint_path=model.checkpoint, name=name
        )
    )
    return 0


def evaluate(
    estimator: "meshipu.Estimator",
    parts: Sequence[Examples],
    batch_size: int,
    **arguments: Any,
) -> dict[str, Any]:
    """Returns `step`, `examples`, `loss` and the model's metrics."""
    results = estimator.evaluate(lambda: in_order(parts, batch_size), **arguments)
    step, count, loss = (results.pop(name) for name in ("global_step", "examples", "loss"))
    return {"step": int(step), "examples": int(count), "loss": loss, **results}


def in_order(parts: Sequence[Examples], batch_size: int) -> Any:
    """A dataset of every example of every part."""
    datasets = [part.ordered_dataset(batch_size) for part in parts]
    return functools.reduce(lambda first, second: first.concatenate(second), datasets)
