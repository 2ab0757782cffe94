"""The Estimator for named models, and the config that gives any Estimator real devices."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import writing
from meshipu.checkpoint.files import checked_path
from meshipu.checkpoint.reading import hold
from meshipu.checkpoint.retention import Asked
from meshipu.estimator import stablehlo
from meshipu.estimator.evaluator import Evaluator
from meshipu.estimator.model import Model
from meshipu.estimator.predictor import Predictor
from meshipu.estimator.safe import SafeEstimator
from meshipu.estimator.spec import model_fn
from meshipu.ir.layout import Pairs
from meshipu.paths import PathLike, publish
from meshipu.runtime.devices import session_config


def run_config(mesh_shape: Pairs = None, **arguments: Any) -> Any:
    """Returns a RunConfig whose session has a device for each device of the mesh.

    Args:
        mesh_shape: Such as "replica:2,ipu:2".
        **arguments: RunConfig's own. A `session_config` is laid over ours. With a `tpu_config`,
            the result is the RunConfig that a TPUEstimator needs.
    """
    session = session_config(mesh_shape)
    if given := arguments.pop("session_config", None):
        session.MergeFrom(given)
    if arguments.get("model_dir") is not None:
        arguments["model_dir"] = os.fsdecode(arguments["model_dir"])
    if arguments.get("keep_checkpoint_max"):
        arguments["keep_checkpoint_max"] = Asked(arguments["keep_checkpoint_max"])
    # A mesh's graph is large, and nothing reads it back.
    arguments.setdefault("checkpoint_save_graph_def", False)
    kind = tf.estimator.tpu.RunConfig if "tpu_config" in arguments else tf.estimator.RunConfig
    return kind(session_config=session, **arguments)


class Estimator(SafeEstimator):
    """Trains, evaluates, predicts with and exports a named model on a mesh.

    Args:
        model: A function of `mesh` and any of `features`, `labels`, `mode` and `params`, that
            returns a `ModelOutput`.
        mesh_shape: Such as "replica:2,ipu:2". None is one device.
        layout: Such as "batch:replica,hidden:ipu".
        model_dir: Where checkpoints go. A temporary folder by default.
        params: Passed to the model and to input functions.
        batch_size: Becomes `params["batch_size"]`, and is the size in which an export or a
            predictor works through a request. By default that is the training batch size.
        strict: Whether a rule for a dimension that the model lacks is an error, or a warning.
        config: A RunConfig. Unless it has a `session_config`, it is given the mesh's devices.

    `seed`, `steps_per_run`, `settings` and `warm_start_from` are as for `SafeEstimator`, and
    `micro_batches`, `schedule`, `recompute`, `shard_state` and `backend` as for `Lowering`.
    """

    def __init__(
        self,
        model: Model,
        mesh_shape: Pairs = None,
        layout: Pairs = None,
        model_dir: PathLike | None = None,
        *,
        params: Any = None,
        seed: int | None = None,
        batch_size: int | None = None,
        steps_per_run: int | None = None,
        strict: bool = False,
        micro_batches: int | None = None,
        schedule: str | None = None,
        recompute: bool = False,
        shard_state: str | None = None,
        backend: str | None = None,
        settings: Any = None,
        warm_start_from: Any = None,
        config: Any = None,
    ) -> None:
        self._model = model
        named_model_fn = model_fn(
            model,
            mesh_shape,
            layout,
            batch_size=batch_size,
            strict=strict,
            micro_batches=micro_batches,
            schedule=schedule,
            recompute=recompute,
            shard_state=shard_state,
            backend=backend,
        )
        if config is None:
            config = run_config(mesh_shape)
        elif isinstance(config, tf.estimator.RunConfig) and config.session_config is None:
            config = config.replace(session_config=session_config(mesh_shape))
        if batch_size and (params is None or isinstance(params, Mapping)):
            params = {**(params or {}), "batch_size": batch_size}
        super().__init__(
            named_model_fn,
            model_dir,
            config,
            params,
            warm_start_from,
            seed=seed,
            steps_per_run=steps_per_run,
            settings=settings,
        )

    def export_stablehlo(
        self, export_dir_base: PathLike, checkpoint_path: PathLike | None = None
    ) -> str:
        """Writes a model that runs without TensorFlow, for one batch size. Returns its folder."""
        folder = checked_path(export_dir_base)
        with hold(checkpoint_path or self.model_dir) as held:
            files = stablehlo.files(self._model, self.params, held.path)
        with writing("the export", folder):
            return str(publish(files.items(), folder))

    def evaluator(self, input_fn: Callable[..., Any], steps: int | None = None) -> Evaluator:
        """Returns a function from a checkpoint to its evaluation that keeps the model built.

        It reads at most `steps` batches. `train` takes it as `evaluate`.
        """
        return Evaluator(self, input_fn, steps)

    def predictor(self, checkpoint_path: PathLike | None = None) -> Predictor:
        """Returns a function from features to predictions that keeps the model loaded."""
        return Predictor(self, checkpoint_path or self.model_dir)
