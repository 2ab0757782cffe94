"""What meshipu keeps about one Estimator, from one call of it to the next."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from meshipu import checkpoint
from meshipu.checkpoint.files import has_wildcard
from meshipu.estimator.arguments import parameters_of
from meshipu.estimator.loop.events import EventFile
from meshipu.runtime.random import pick_seed


@dataclass
class Care:
    """The defaults are those of a stock Estimator.

    Attributes:
        is_ours: It is a SafeEstimator, so no program expects stock's habits of it.
        seed: The one that was given.
        steps_per_run: As for SafeEstimator, like `settings`.
        steps_restart_input: `train(steps=n)` reads from the start, whatever was taken before.
        events: The file that its summaries go to.
    """

    is_ours: bool = False
    seed: int | None = None
    steps_per_run: int | None = 1
    settings: Any = None
    steps_restart_input: bool = False
    events: EventFile | None = None
    _new_seed: int = field(default_factory=pick_seed)

    def seed_in(self, estimator: Any, checkpoint_path: str | None = None) -> int:
        """The seed that was given, else the one in the checkpoint's record, else a new one."""
        if self.seed is not None:
            return self.seed
        seed = recorded(estimator.model_dir, checkpoint_path).seed
        return self._new_seed if seed is None else seed

    def seeking(self, input_fn: Callable[..., Any], step: int) -> Callable[..., Any] | None:
        """Returns `input_fn` as it reads from `step` on, or None if it cannot be told the step."""
        if "step" not in parameters_of(input_fn):
            return None
        # Stock never passes `step`, so there an optional one means something else.
        default = inspect.signature(input_fn).parameters["step"].default
        is_meant = self.is_ours or default is inspect.Parameter.empty
        return functools.partial(input_fn, step=step) if is_meant else None

    def __getstate__(self) -> dict[str, Any]:
        """An Estimator may be copied or pickled, and an open file cannot."""
        return vars(self) | {"events": None}


def care_of(estimator: Any) -> Care:
    if "_care" not in vars(estimator):
        estimator._care = Care(seed=estimator.config.tf_random_seed)
    return estimator._care


def recorded(model_dir: str, checkpoint_path: str | None = None) -> checkpoint.Record:
    """Returns the record of a checkpoint, the folder's newest by default, or else a blank one."""
    if has_wildcard(checkpoint_path or model_dir):
        return checkpoint.Record()
    source = checkpoint_path or (checkpoint.latest(model_dir) and model_dir)
    return (checkpoint.read_record(source) if source else None) or checkpoint.Record()
