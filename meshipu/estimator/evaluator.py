"""Evaluations of a model that is built once, and takes the weights of any checkpoint."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.reading import hold
from meshipu.compat.internals import estimator as stock
from meshipu.errors import UserError, check_count
from meshipu.estimator.batching.batches import refusals
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.care import care_of
from meshipu.paths import PathLike


class Evaluator:
    """Maps a checkpoint to what `evaluate` would return. Made by `Estimator.evaluator`.

    The first call builds the model, in a graph and a session of its own. Later calls only load the
    weights and read the input again from its start.

    Attributes:
        steps: The most batches that a call reads, or None for all.
    """

    def __init__(
        self, estimator: Any, input_fn: Callable[..., Any], steps: int | None = None
    ) -> None:
        self._estimator, self.steps = estimator, check_count("steps", steps)
        self._input_fn = care_of(estimator).seeking(input_fn, 0) or input_fn
        self._session: tf.Session | None = None

    def __call__(self, checkpoint_path: PathLike | None = None) -> dict[str, Any]:
        """Evaluates a checkpoint, by default the model folder's newest."""
        with hold(checkpoint_path or self._estimator.model_dir) as held:
            session = self._session = self._session or self._build(held.path)
            with session.graph.as_default():
                self._scaffold.saver.restore(session, held.path)
        with session.graph.as_default(), refusals():
            session.run(self._scaffold.local_init_op)
            for hook in self._hooks:
                hook.after_create_session(session, None)
            hooked = stock.HookedSession(session, self._hooks)
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for _ in itertools.islice(itertools.count(), self.steps):
                    hooked.run(self._update)
                    if hooked.should_stop():
                        break
            for hook in self._hooks:
                hook.end(session)
            return dict(session.run(self._results))

    def close(self) -> None:
        """Frees the devices' memory. Another call would build the model again."""
        if self._session:
            self._session.close()
        self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build(self, path: str) -> tf.Session:
        estimator, config = self._estimator, self._estimator.config

        def input_fn(**arguments: Any) -> Any:
            tf.set_random_seed(care_of(estimator).seed_in(estimator, path))
            dataset = self._input_fn(**arguments)
            if not isinstance(dataset, tf.compat.v2.data.Dataset):
                raise UserError(
                    "An evaluator reads its input again for each call, so the input function must "
                    f"return a tf.data.Dataset, not {type(dataset).__name__}."
                )
            return dataset

        with tf.Graph().as_default(), Caller(estimator, path).building():
            self._scaffold, self._update, self._results, self._hooks = stock.build_evaluation(
                estimator, stock.with_signature_of(self._input_fn, input_fn), path
            )
            for hook in self._hooks:
                hook.begin()
            self._scaffold.finalize()
            return tf.Session(config.evaluation_master, config=config.session_config)
