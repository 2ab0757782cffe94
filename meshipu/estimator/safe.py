"""An Estimator, for any model function, with a seed, settings and on-device loops."""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import writing
from meshipu.checkpoint.files import checked_path
from meshipu.checkpoint.reading import hold
from meshipu.compat.internals.estimator import EstimatorV2, OwnInput
from meshipu.errors import UserError, check_count
from meshipu.estimator.arguments import as_json, call_with, warm_start_settings
from meshipu.estimator.batching.features import receiver_like_training
from meshipu.estimator.loop import training
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.care import Care
from meshipu.estimator.loop.evaluation import Evaluate
from meshipu.estimator.loop.pacing import Progress, Request
from meshipu.paths import AnyPath, PathLike, Url, as_path

logger = logging.getLogger("meshipu")

InputFn = Callable[..., Any]
Hooks = Iterable[tf.train.SessionRunHook] | None


class SafeEstimator(OwnInput, EstimatorV2):
    """Runs a model function that builds its own EstimatorSpec.

    Args:
        model_fn: As for `tf.estimator.Estimator`, like the next three.
        warm_start_from: A model folder, a checkpoint, an export or a `WarmStartSettings`. It is
            used until `model_dir` has a checkpoint.
        seed: By default the config's `tf_random_seed`, else the folder's, else a new one.
        steps_per_run: The most training steps in one host call, for a model function that loops
            on the device. By default a call lasts about half a second, or one step if `train`
            is given hooks.
        settings: JSON data to keep in each checkpoint's record.
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: Any = None,
        params: Any = None,
        warm_start_from: Any = None,
        *,
        seed: int | None = None,
        steps_per_run: int | None = None,
        settings: Any = None,
    ) -> None:
        self._inner_model_fn = model_fn
        folder = None if model_dir is None else os.fsdecode(model_dir)
        params, warm_start = {} if params is None else params, warm_start_settings(warm_start_from)
        super().__init__(self._checked_spec, folder, config, params, warm_start)
        checked_path(self.model_dir)
        config = self.config
        if config.train_distribute or config.eval_distribute:
            raise UserError("The config has a distribution strategy. Use a mesh and a layout.")
        if None not in (seed, config.tf_random_seed) and seed != config.tf_random_seed:
            raise UserError(
                f"seed is {seed}, but the config's tf_random_seed is {config.tf_random_seed}. "
                "Give only one."
            )
        self._care = Care(
            is_ours=True,
            seed=check_count("seed", config.tf_random_seed if seed is None else seed, 0),
            steps_per_run=check_count("steps_per_run", steps_per_run),
            settings=as_json(settings),
        )

    @property
    def seed(self) -> int:
        """The seed that was given, else the one in the folder's record, else a new one."""
        return self._care.seed_in(self)

    def train(
        self,
        input_fn: InputFn,
        hooks: Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[tf.train.CheckpointSaverListener] | None = None,
        *,
        on_progress: Callable[[Progress], object] | None = None,
        evaluate: Evaluate | None = None,
        eval_every: int | None = None,
    ) -> Self:
        """Trains for `steps` more steps, up to step `max_steps`, or until the input runs out.

        Args:
            input_fn: If it takes `step`, it is given the step at which training starts and must
                seek there. Otherwise any batches that training has taken from it are skipped.
            on_progress: Called after each host call, before that step is saved.
            evaluate: Maps a checkpoint's path to a dict of results, as an evaluator does. Those
                that are numbers go to the log, to TensorBoard and to `on_progress`.
            eval_every: It is called on each multiple of this step, and on the last step.

        Raises:
            CheckpointError: The folder is in use or unwritable, or its checkpoint does not fit.
            NonFiniteError: The loss or a weight is no longer finite.
        """
        hooks, listeners = list(hooks or ()), list(saving_listeners or ())
        if (check_count("eval_every", eval_every) or evaluate is not None) and not (
            eval_every and callable(evaluate)
        ):
            raise UserError(
                "To evaluate during training, give both eval_every=STEPS and "
                "evaluate=estimator.evaluator(input_fn), or any function of a checkpoint's path."
            )
        watching = on_progress, evaluate, eval_every
        training.train(self, Request(input_fn, hooks, steps, max_steps, listeners, *watching))
        return self

    def export_saved_model(
        self,
        export_dir_base: PathLike,
        serving_input_receiver_fn: Callable[[], Any] | None = None,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: PathLike | None = None,
        **arguments: Any,
    ) -> bytes:
        """As Estimator's, from the newest intact checkpoint.

        With no `serving_input_receiver_fn`, it takes the features that the checkpoint records.
        """
        folder = checked_path(export_dir_base)
        with hold(checkpoint_path or self.model_dir) as held:
            receiver_fn = serving_input_receiver_fn or receiver_like_training(held.path)
            with writing("the export", folder):
                folder.mkdir(parents=True, exist_ok=True)
                return super().export_saved_model(
                    str(folder), receiver_fn, assets_extra, as_text, held.path, **arguments
                )

    def eval_dir(self, name: str | None = None) -> str:
        """Where evaluation's summaries go: a temporary folder, if the model's takes no more."""
        folder = self.model_dir
        if _takes_no_more(as_path(folder)):
            logger.warning("'%s' is full or read-only, so no summaries go there.", folder)
            return tempfile.mkdtemp()
        return super().eval_dir(name)

    def _params_in(self, mode: str) -> Any:
        return self.params

    def _input(self, input_fn: InputFn, mode: str) -> Any:
        result = call_with(input_fn, mode=mode, params=self._params_in(mode), config=self.config)
        if result is None or (isinstance(result, list | tuple) and len(result) != 2):
            got = "None" if result is None else f"{len(result)} values for each batch"
        elif isinstance(spec := getattr(result, "element_spec", None), tuple) and len(spec) != 2:
            got = f"{len(spec)} values for each batch"
        else:
            return result
        raise UserError(
            f"The input function gave {got}. Return a tf.data.Dataset of (features, labels) "
            "pairs; the features may be a dict."
        )

    def _checked_spec(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        tf.set_random_seed(self._care.seed_in(self, Caller.current().checkpoint_path))
        offered = {"labels": labels, "mode": mode, "params": params, "config": config}
        spec = call_with(self._inner_model_fn, features=features, **offered)
        if hasattr(spec, "as_estimator_spec"):
            spec = spec.as_estimator_spec()
        if not isinstance(spec, tf.estimator.EstimatorSpec):
            raise UserError(f"The model function returned {spec!r}, not an EstimatorSpec.")
        return spec


def _takes_no_more(folder: AnyPath) -> bool:
    if not isinstance(folder, Url):
        return folder.is_dir() and not (
            os.access(folder, os.W_OK) and shutil.disk_usage(folder).free
        )
    trial = folder / f".writable-{uuid.uuid4().hex}"  # Only trying tells.
    try:
        trial.touch()
        trial.unlink()
    except OSError:
        return True
    return False
