"""Evaluates a job's model, as often as is wanted, without building it again."""

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from meshipu.cli import recipes
from meshipu.cli.work.job import Job, Part
from meshipu.data import Documents, Examples
from meshipu.data.examples import map_arrays
from meshipu.errors import UserError
from meshipu.paths import as_path


class Evaluation(contextlib.ExitStack):
    """Goes through `parts`, or calls the recipe's own `evaluate`. Closing it frees the model."""

    def __init__(self, job: Job, estimator: Any, parts: Sequence[Part]) -> None:
        super().__init__()
        self._job, self._estimator, self._parts = job, estimator, parts
        self._predictor: Any = None
        self._evaluators: dict[int | None, Any] = {}
        self._results: dict[tuple[int | None, int | None], dict[str, Any]] = {}

    def __call__(self, source: str, batches: int | None = None) -> dict[str, Any]:
        """Returns `step`, `examples`, `loss` and the model's metrics, or its recipe's own results.

        Args:
            source: A checkpoint or a model directory.
            batches: The most to read.
        """
        from meshipu import checkpoint

        job, step = self._job, checkpoint.inspect(source).step
        if (step, batches) not in self._results:
            results = self._own(source) if job.recipe.evaluate else self._means(source, batches)
            is_whole = job.recipe.evaluate or results["examples"] < (batches or 0) * job.batch_size
            keys = [(step, batches), *([(step, None)] if is_whole else [])]
            self._results = {key: {"step": step, **results} for key in keys}
        return self._results[step, batches]

    def summarize(self, results: Mapping[str, Any], name: str | None = None) -> None:
        """Adds a point to the TensorBoard run of the held-out examples, or to that of `name`."""
        from meshipu.estimator.loop.events import EventFile

        if not self._job.recipe.evaluate:
            folder = as_path(self._estimator.eval_dir(name))
            folder.mkdir(parents=True, exist_ok=True)
            values = {
                k: x for k, x in results.items() if k != "step" and isinstance(x, numbers.Real)
            }
            events = EventFile(folder)
            events.add_scalars(results["step"] or 0, values)
            events.flush()

    def _own(self, source: str) -> Mapping[str, Any]:
        from meshipu.estimator.predictor import Predictor

        job = self._job
        assert job.recipe.evaluate, "The caller has checked."
        if self._predictor is None:
            self._predictor = self.enter_context(Predictor(self._estimator, source))
        else:
            self._predictor.restore(source)
        results = job.recipe.evaluate(self._predictor, {**job.params, "seed": job.seed})
        if not isinstance(results, Mapping):
            raise UserError(f"The `evaluate` of model {job.name} returned {results!r}, not a dict.")
        return results

    def _means(self, source: str, batches: int | None) -> Mapping[str, Any]:
        from meshipu.estimator.evaluator import Evaluator

        job, parts, count = self._job, self._parts, None
        if not recipes.is_named(job.function):
            # An IPU model's loop is built for batches that divide its examples, and counts none.
            parts = held = [_first(part, batches and batches * job.batch_size) for part in parts]
            count, batches = sum(map(len, held)), None
        if count not in self._evaluators:
            self._evaluators[count] = self.enter_context(
                Evaluator(self._estimator, lambda: job.ordered_input(parts, labelled=True))
            )
        self._evaluators[count].steps = batches
        results = self._evaluators[count](source)
        del results["global_step"]
        examples = int(results.pop("examples", count))
        return {"examples": examples, "loss": results.pop("loss"), **results}


def _first(part: Part, count: int | None) -> Examples:
    part = part.in_memory() if isinstance(part, Documents) else part
    if count is None or count >= len(part):
        return part
    features, labels = (map_arrays(lambda x: x[:count], y) for y in (part.features, part.labels))
    return Examples(features, labels, part.source)
