"""Prints one JSON object: the loss and the model's metrics, averaged over every example once.

The model and its settings come from the checkpoint. It runs on one device unless given a mesh.
"""

from absl import flags

from meshipu.cli import console, options
from meshipu.cli.work import trained
from meshipu.cli.work.evaluation import Evaluation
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
    with Evaluation(job, job.estimator(model.folder, strict=True), parts) as evaluation:
        results = evaluation(model.checkpoint)
    # Other examples get a TensorBoard run of their own, apart from the held-out curve.
    evaluation.summarize(results, "other" if selecting else None)
    console.print_json(results)
    return 0
