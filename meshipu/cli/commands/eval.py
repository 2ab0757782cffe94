"""Prints one JSON object: the loss and the model's metrics, averaged over every example once.

The model and its settings come from the checkpoint. It runs on one device unless given a mesh.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from meshipu.cli import console, options
from meshipu.cli.work import trained
from meshipu.cli.work.job import Job
from meshipu.data import Examples
from meshipu.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    options.define_trained(values)
    trained.define_examples(values)
    options.define_layout(values)


def run(values: flags.FlagValues) -> int:
    model = trained.load(values)
    job, selecting = model.job, options.given(values, "data", "split")
    if job.recipe.evaluate and selecting:
        raise UserError(f"Model {job.name} has an evaluation of its own, so drop --{selecting[0]}.")
    parts = [] if job.recipe.evaluate else trained.examples(model, values)
    for part in parts:
        job.require_labels(part)
    estimator = job.estimator(model.folder, strict=True)
    # Other examples get a TensorBoard run of their own, apart from the held-out curve.
    name = "other" if selecting else None
    console.print_json(evaluate(job, estimator, parts, model.checkpoint, name))
    return 0


def evaluate(
    job: Job,
    estimator: Any,
    parts: Sequence[Examples],
    checkpoint_path: str | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Returns `step`, `examples`, `loss` and the model's metrics, or its recipe's own results."""
    if job.recipe.evaluate:
        from meshipu import checkpoint
        from meshipu.estimator.predictor import Predictor

        source = checkpoint_path or estimator.model_dir
        with Predictor(estimator, source) as predictor:
            results = job.recipe.evaluate(predictor, {**job.params, "seed": job.seed})
        if not isinstance(results, Mapping):
            raise UserError(f"The `evaluate` of model {job.name} returned {results!r}, not a dict.")
        return {"step": checkpoint.inspect(source).step, **results}
    results = estimator.evaluate(
        lambda: job.ordered_input(parts, labelled=True), checkpoint_path=checkpoint_path, name=name
    )
    step, loss = int(results.pop("global_step")), results.pop("loss")
    count = int(results.pop("examples", sum(map(len, parts))))
    return {"step": step, "examples": count, "loss": loss, **results}
