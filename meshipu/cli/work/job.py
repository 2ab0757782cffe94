"""A model with all that a command needs to run it: its settings, its data and its layout."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import meshipu
from meshipu.cli import recipes
from meshipu.cli.work import sizes
from meshipu.cli.work.settings import Settings, model_name
from meshipu.data import Data, Documents, Examples, Text, read_arrays
from meshipu.data.examples import fingerprint, map_arrays
from meshipu.errors import UserError
from meshipu.ir.layout import Layout
from meshipu.passes.options import GivenOptions
from meshipu.paths import AnyPath

Part = Examples | Documents


@dataclass(frozen=True)
class Job:
    """A named model with its settings and layout. Its data is read on first use."""

    source: str  # As `--model` takes it.
    function: Callable[..., Any]
    params: Mapping[str, Any]
    data_path: Path | None
    batch_size: int
    seed: int
    loss_scale: str | None
    layout: Layout
    options: GivenOptions
    windows_of: Path | None = None  # The run's own data, if that was not read as documents.

    def __post_init__(self) -> None:
        if self.recipe.loop:
            raise UserError(f"Model {self.name} takes `mesh`, and only an IPU model has a `loop`.")
        if "batch_size" in self.params:
            raise UserError(
                "--batch_size sets params['batch_size']. Take it out of the recipe's `params`, and "
                "give its default as the recipe's `batch_size`."
            )

    @property
    def name(self) -> str:
        return model_name(self.source)

    @property
    def recipe(self) -> recipes.Recipe:
        return recipes.recipe_of(self.function)

    @property
    def model_params(self) -> dict[str, Any]:
        """What the model function is given, as it is by an Estimator."""
        return {**self.params, "batch_size": self.batch_size}

    @functools.cached_property
    def model(self) -> Callable[..., Any]:
        """The named model function, with loss scaling if that is wanted."""
        if self.loss_scale or self.params.get("precision") == "float16":
            return _scaling_loss(self.function, self.loss_scale)
        return self.function

    @functools.cached_property
    def data(self) -> Data | Documents:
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
        if isinstance(data, Documents) and _may_be_same(data.text_file, self.windows_of):
            return data.windows()
        if not isinstance(data, Part) and not (
            isinstance(data, tuple) and [isinstance(part, Part) for part in data] == [True] * 2
        ):
            raise UserError(
                f"The loader of model {self.name} returned a {type(data).__name__} that is neither "
                "meshipu.data.Examples(features, labels) nor a pair of Examples nor Documents."
            )
        return data

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.data if isinstance(self.data, tuple) else (self.data,)

    @functools.cached_property
    def splits(self) -> tuple[Part, Part]:
        """The training examples and the held-out ones."""
        for part in self.parts:
            self.require_labels(part)
        return self.data if isinstance(self.data, tuple) else self.data.split()

    @property
    def train(self) -> Part:
        return self.splits[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        return "-".join(
            x.fingerprint if isinstance(x, Documents) else fingerprint(x) for x in self.parts
        )

    @property
    def example(self) -> str:
        """The types and shapes of one example's features, such as "uint8[28, 28]"."""

        def describe(array: np.ndarray) -> str:
            return f"{array.dtype}{list(array.shape[1:])}"

        first = self.parts[0]
        features = first.no_rows[0] if isinstance(first, Documents) else first.features
        return str(map_arrays(describe, features))

    @property
    def is_plain(self) -> bool:
        """Whether the data is text that has been through no chat template."""
        first = self.parts[0]
        return not first.has_chats if isinstance(first, Documents) else isinstance(first, Text)

    @property
    def takes_labels(self) -> bool:
        return "labels" in inspect.signature(self.function).parameters

    def require_labels(self, examples: Part) -> None:
        if isinstance(examples, Examples) and examples.labels is None and self.takes_labels:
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
            files=[name for name in self.recipe.files if self.params[name]],
            options=self.options,
            plain=self.is_plain,
        )

    def estimator(self, model_dir: AnyPath, run_options: Any = None, **arguments: Any) -> Any:
        """Returns a `SafeEstimator` that a `Predictor` can take. `run_options` configure it."""
        return meshipu.Estimator(
            self.model,
            str(self.layout.mesh),
            self.layout.rules_text,
            str(model_dir),
            params=dict(self.params),
            seed=self.seed,
            batch_size=self.batch_size,
            config=meshipu.run_config(str(self.layout.mesh), **run_options or {}),
            **self.options.arguments,
            **arguments,
        )

    def announce(self) -> str:
        """Logs the devices and the back end ahead of the work, and returns the back end's name."""
        import tensorflow as tf

        mesh = str(self.layout.mesh)
        with tf.Graph().as_default():
            config = meshipu.session_config(mesh)
            return meshipu.MeshImpl(mesh, "", session_config=config).backend.name

    def check_training(self) -> None:
        """Refuses flags that would do for evaluating, but not for training."""
        sizes.require_batches(self)
        sizes.require_depth(self, training=True)

    def weigh(self, batch: Any, training: bool) -> tuple[int, int]:
        """Builds the model on a small batch. Returns its variables' bytes, and its operations."""
        import tensorflow as tf

        from meshipu.estimator.model import PREDICT, TRAIN, build_model
        from meshipu.named.room import variable_bytes
        from meshipu.named.weightless import weightless

        with weightless():
            features, labels = (map_arrays(tf.constant, x) for x in batch)
            labels, mode = (labels, TRAIN) if training else (None, PREDICT)
            params = {**self.params, "batch_size": tf.nest.flatten(features)[0].shape[0]}
            graph = build_model(self.model, features, labels, mode, params).graph
        return variable_bytes(graph), len(graph.operations)

    def training_input(self, step: int) -> Any:
        return self.train.training_dataset(self.seed, self.batch_size, step)

    def ordered_input(self, parts: Sequence[Part], labelled: bool) -> Any:
        """A dataset of every example once. If it need not be `labelled`, it may lack labels."""
        return in_order(parts, self.batch_size)


def in_order(parts: Sequence[Part], batch_size: int) -> Any:
    datasets = [part.ordered_dataset(batch_size) for part in parts]
    return functools.reduce(lambda first, second: first.concatenate(second), datasets)


def _may_be_same(file: Path | None, earlier: Path | None) -> bool:
    """Whether `file` may be the `earlier` one, moved or copied."""
    if not (file and earlier):
        return False
    return not earlier.exists() or earlier.stat().st_size == file.stat().st_size


def _scaling_loss(function: Callable[..., Any], flag: str | None) -> Callable[..., Any]:
    """Without the flag, the scale is dynamic, unless the model has chosen one."""
    from meshipu.estimator.model import optimizer_of  # It loads TensorFlow.

    @functools.wraps(function)
    def model(*args: Any, **kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        if not isinstance(output, meshipu.ModelOutput):
            output = meshipu.ModelOutput(loss=output)
        optimizer = optimizer_of(output)
        if isinstance(optimizer, meshipu.LossScaleOptimizer):
            if flag:
                raise UserError("The model has a LossScaleOptimizer already, so drop --loss_scale.")
        elif flag != "none":
            scale = float(flag) if flag and flag != "dynamic" else None
            optimizer = meshipu.LossScaleOptimizer(optimizer, scale)
        return dataclasses.replace(output, optimizer=optimizer)

    return model
