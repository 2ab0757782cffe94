"""Evaluates a job's model, as often as is wanted, without building it again."""

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from meshipu.cli import recipes
from meshipu.cli.work.job import Job
from meshipu.data import Examples
from meshipu.data.examples import map_arrays
from meshipu.errors import UserError
from meshipu.paths import as_path


class Evaluation(contextlib.ExitStack):
    """Goes through `parts`, or calls the recipe's own `evaluate`. Closing it frees the model."""

    def __init__(self, job: Job, estimator: Any, parts: Sequence[Examples]) -> None:
        super().__init__()
        self._job, self._estimator, self._parts = job, estimator, parts
        self._predictor: Any = None
        self._evaluators: dict[int, Any] = {}
        self._results: dict[tuple[int | None, int | None], dict[str, Any]] = {}

    def __call__(self, source: str, batches: int | None = None) -> dict[str, Any]:
        """Returns `step`, `examples`, `loss` and the model's metrics, or its recipe's own results.

        Args:
            source: A checkpoint or a model directory.
            batches: The most to read.
        """
        from meshipu import checkpoint

        count = None
        if not self._job.recipe.evaluate:
            count = sum(map(len, self._parts))
            count = min(count, batches * self._job.batch_size) if batches else count
        step = checkpoint.inspect(source).step
        if (step, count) not in self._results:
            results = self._own(source) if count is None else self._means(source, count)
            self._results = {(step, count): {"step": step, **results}}
        return self._results[step, count]

    def summarize(self, results: Mapping[str, Any], name: str | None = None) -> None:
        """Adds a point to the TensorBoard run of the held-out examples, or to that of `name`."""
        from meshipu.estimator.loop.events import EventFile

        if not self._job.recipe.evaluate:
            folder = as_path(self._estimator.eval_dir(name))
            folder.mkdir(parents=True, exist_ok=True)
            values = {k: x for k, x in results.items() if isinstance(x, numbers.Real)}
            events = EventFile(folder)
            events.add_scalars(values.pop("step", 0), values)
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

    def _means(self, source: str, count: int) -> Mapping[str, Any]:
        """Over the first `count` examples."""
        from meshipu.estimator.evaluator import Evaluator

        job, parts, total = self._job, self._parts, sum(map(len, self._parts))
        # An IPU model's loop is built for batches that divide its examples.
        built_for = total if recipes.is_named(job.function) else count
        if built_for < total:
            (part,) = parts
            arrays = (map_arrays(lambda x: x[:count], y) for y in (part.features, part.labels))
            parts = [Examples(next(arrays), next(arrays), part.source)]
        if built_for not in self._evaluators:
            self._evaluators[built_for] = self.enter_context(
                Evaluator(self._estimator, lambda: job.ordered_input(parts, labelled=True))
            )
        evaluator = self._evaluators[built_for]
        evaluator.steps = count // job.batch_size if count < built_for else None
        results = evaluator(source)
        del results["global_step"]
        examples = int(results.pop("examples", count))
        return {"examples": examples, "loss": results.pop("loss"), **results}
