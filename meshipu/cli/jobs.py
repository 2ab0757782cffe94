"""Puts flags, a checkpoint's record and a model's recipe together into something that can run."""

import dataclasses
import functools
import inspect
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import meshipu
from meshipu.cli import recipes
from meshipu.cli.options import LARGEST_SEED, JobOptions
from meshipu.cli.settings import Settings, model_name, resolve_params
from meshipu.data import Data, Examples, read_arrays
from meshipu.data.examples import map_arrays
from meshipu.errors import UserError
from meshipu.plan.layout import Layout


@dataclass(frozen=True)
class Job:
    """A model with its settings and layout. Its data is read on first use."""

    source: str  # As `--model` takes it.
    function: Callable[..., Any]
    params: Mapping[str, Any]
    data_path: Path | None
    batch_size: int
    seed: int
    loss_scale: str | None
    layout: Layout

    @property
    def name(self) -> str:
        return model_name(self.source)

    @property
    def recipe(self) -> recipes.Recipe:
        return recipes.recipe_of(self.function)

    @functools.cached_property
    def model(self) -> Callable[..., Any]:
        """The named model function, with loss scaling if that is wanted."""
        default = "dynamic" if self.params.get("precision") == "float16" else "none"
        scale = self.loss_scale or default
        if scale == "none":
            return self.function
        return _scaling_loss(self.function, None if scale == "dynamic" else float(scale))

    @functools.cached_property
    def data(self) -> Data:
        """What the recipe's loader returns."""
        if self.recipe.data:
            data = self.recipe.data(self.data_path, dict(self.params))
        elif self.data_path:
            data = read_arrays(self.data_path)
        else:
            raise UserError(
                f"Model {self.name} brings no data. Give --data, or a loader through "
                "@meshipu.recipe(data=...)."
            )
        if not isinstance(data, Examples) and not (
            isinstance(data, tuple) and [isinstance(part, Examples) for part in data] == [True] * 2
        ):
            raise UserError(
                f"The loader of model {self.name} returned a {type(data).__name__} that is neither "
                "meshipu.data.Examples(features, labels) nor a pair of Examples."
            )
        return data

    @property
    def parts(self) -> tuple[Examples, ...]:
        return (self.data,) if isinstance(self.data, Examples) else self.data

    @functools.cached_property
    def splits(self) -> tuple[Examples, Examples]:
        """The training examples and the held-out ones."""
        for part in self.parts:
            self.require_labels(part)
        return self.data.split() if isinstance(self.data, Examples) else self.data

    @property
    def train(self) -> Examples:
        return self.splits[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        return "-".join(part.fingerprint() for part in self.parts)

    @property
    def example(self) -> str:
        """The types and shapes of one example's features, such as "uint8[28, 28]"."""

        def describe(array: np.ndarray) -> str:
            return f"{array.dtype}{list(array.shape[1:])}"

        return str(map_arrays(describe, self.parts[0].features))

    def require_labels(self, examples: Examples) -> None:
        if examples.labels is None and "labels" in inspect.signature(self.function).parameters:
            raise UserError(
                f"There are no labels for {examples.source}, and model {self.name} takes labels. "
                "An .npz file keeps them in the array y. IDX images keep them in a file beside "
                "them, with 'labels' for 'images' in its name."
            )

    def settings(self, train_steps: int) -> Settings:
        return Settings(
            model=self.source,
            params=self.params,
            data=str(self.data_path.absolute()) if self.data_path else None,
            data_fingerprint=self.fingerprint,
            example=self.example,
            batch_size=self.batch_size,
            seed=self.seed,
            loss_scale=self.loss_scale,
            train_steps=train_steps,
        )

    def estimator(self, model_dir: Path, **arguments: Any) -> "meshipu.Estimator":
        return meshipu.Estimator(
            self.model,
            str(self.layout.mesh),
            self.layout.rules_text,
            str(model_dir),
            params=dict(self.params),
            seed=self.seed,
            batch_size=self.batch_size,
            **arguments,
        )


def create(options: JobOptions, stored: Settings | None = None) -> Job:
    """Loads the model. What `options` leaves open comes from `stored`, or else from the recipe."""
    source = options.model or (stored.model if stored else None)
    if source is None:
        names = ", ".join(recipes.built_in_names())
        raise UserError(f"--model is required. It takes {names} or FILE.py:FUNCTION.")
    function = recipes.load(source)
    recipe = recipes.recipe_of(function)
    if stored:
        fallback = JobOptions(
            data=Path(stored.data) if stored.data else None,
            batch_size=stored.batch_size,
            seed=stored.seed,
            loss_scale=stored.loss_scale,
        )
    else:
        fallback = JobOptions()
    seed = fallback.seed if options.seed is None else options.seed
    return Job(
        source=source,
        function=function,
        params=resolve_params(
            source, recipe.params, stored.params if stored else {}, options.params
        ),
        data_path=options.data or fallback.data,
        batch_size=options.batch_size or fallback.batch_size or recipe.batch_size,
        seed=secrets.randbelow(LARGEST_SEED) if seed is None else seed,
        loss_scale=options.loss_scale or fallback.loss_scale,
        layout=options.layout or Layout(),
    )


def _scaling_loss(function: Callable[..., Any], scale: float | None) -> Callable[..., Any]:
    @functools.wraps(function)
    def model(*args: Any, **kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        if not isinstance(output, meshipu.ModelOutput):
            output = meshipu.ModelOutput(loss=output)
        optimizer = output.optimizer or meshipu.mtf.optimize.AdafactorOptimizer()
        if not isinstance(optimizer, meshipu.LossScaleOptimizer):
            optimizer = meshipu.LossScaleOptimizer(optimizer, scale)
        return dataclasses.replace(output, optimizer=optimizer)

    return model
