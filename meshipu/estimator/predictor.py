"""Predictions from a model that is built and restored once."""

import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.reading import hold
from meshipu.errors import UserError, suggest
from meshipu.estimator.batching import features as feature_records
from meshipu.estimator.batching.batches import refusals
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.notes import Note
from meshipu.paths import PathLike

_BARE = "features"


class Predictor:
    """Maps features to predictions, on the Estimator's mesh. Made by `Estimator.predictor`.

    The first call builds the model for the shapes of its features and loads the weights. Later
    calls may have any number of examples, and only run it.
    """

    def __init__(self, estimator: tf.estimator.Estimator, source: PathLike) -> None:
        self._estimator, self._held = estimator, hold(source)
        self._path = self._held.path
        record = checkpoint.read_record(self._path)
        trained = (record and record.features) or {}
        self._trained = trained.get("named", {_BARE: trained} if trained else {})
        self._session: tf.train.SingularMonitoredSession | None = None
        self._closed = False
        self._lock = threading.Lock()

    def __call__(self, features: Any) -> dict[str, np.ndarray]:
        """Returns each prediction, with a row for each example.

        Args:
            features: An array, or a dict of arrays, with the examples first.
        """
        named = features if isinstance(features, Mapping) else {_BARE: features}
        arrays = {name: self._as_array(name, value) for name, value in named.items()}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) != 1:
            raise UserError(f"Each feature needs one row for each example, but they have {counts}.")
        with self._lock:  # Two runs at once would share each collective.
            if self._closed:
                raise UserError("This predictor is closed. Ask the Estimator for another.")
            if self._session is None:
                self._load(arrays, as_dict=isinstance(features, Mapping))
            self._check(arrays)
            starts = range(0, max(counts.values()), self._size)
            pieces = [self._run(arrays, start) for start in starts]
        return {
            name: np.concatenate(
                [np.empty([0, *x.shape[1:]], x.dtype.as_numpy_dtype), *(p[name] for p in pieces)]
            )
            for name, x in self._predictions.items()
        }

    def close(self) -> None:
        """Frees the devices' memory."""
        with self._lock:
            if self._session is not None:
                self._session.close()
            self._session, self._closed = None, True
            self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, arrays: Mapping[str, np.ndarray], start: int) -> Mapping[str, np.ndarray]:
        feeds = {self._inputs[name]: x[start : start + self._size] for name, x in arrays.items()}
        with refusals():
            return self._raw_session.run(self._predictions, feeds)

    def _as_array(self, name: str, value: Any) -> np.ndarray:
        array = np.asarray(value)
        if not array.ndim:
            raise UserError(f"Feature {name!r} is {value!r}. Give an array, with examples first.")
        if array.dtype.kind in "SUO":
            return array.astype(object)
        if name not in self._trained:
            return array.astype(np.float32) if array.dtype == np.float64 else array
        dtype = tf.as_dtype(self._trained[name]["dtype"])
        cast = array.astype(dtype.as_numpy_dtype)
        if not dtype.is_floating and not np.array_equal(cast, array):
            raise UserError(f"Feature {name!r} has values that do not fit its type, {dtype.name}.")
        return cast

    def _load(self, arrays: Mapping[str, np.ndarray], as_dict: bool) -> None:
        config = self._estimator.config
        caller = Caller(self._estimator, self._path, keeps_mesh=True)
        with tf.Graph().as_default(), caller.building():
            tf.train.create_global_step()
            named = {
                name: {"dtype": tf.as_dtype(x.dtype).name, "shape": x.shape[1:]}
                for name, x in arrays.items()
            }
            self._inputs = feature_records.placeholders({"named": named})
            features = dict(self._inputs) if as_dict else self._inputs[_BARE]
            try:
                spec = self._estimator.model_fn(features, None, "infer", config)
                self._session = tf.train.SingularMonitoredSession(
                    list(spec.prediction_hooks),
                    spec.scaffold,
                    config.master,
                    config.session_config,
                    checkpoint_filename_with_path=self._path,
                )
            except Exception as error:
                if self._trained:
                    error.add_note(
                        f"Each example given is {_shapes(named)}; "
                        f"each in training was {_shapes(self._trained)}."
                    )
                raise
        self._held.close()
        self._raw_session = self._session.raw_session()
        self._predictions = spec.predictions
        self._size = Note.gather(spec.prediction_hooks).details["batch_size"]

    def _check(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name in arrays.keys() - self._inputs.keys():
            raise UserError(f"There is no feature {name!r}.{suggest(name, self._inputs)}")
        for name, x in self._inputs.items():
            if name not in arrays:
                raise UserError(f"Feature {name!r} is missing.")
            if not x.shape.is_compatible_with(arrays[name].shape):
                raise UserError(
                    f"Feature {name!r} has shape {list(arrays[name].shape)}, but this predictor "
                    f"was built for any number of examples of shape {x.shape.as_list()[1:]}."
                )


def _shapes(named: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(each['shape'])}" for name, each in named.items())
