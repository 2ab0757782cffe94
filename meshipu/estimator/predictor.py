"""Predictions from a model that is built and restored once."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.reading import hold
from meshipu.compat.internals.sessions import reopened
from meshipu.errors import UserError, suggest
from meshipu.estimator.batching import features as feature_records
from meshipu.estimator.batching.batches import refusals
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.notes import Note
from meshipu.paths import PathLike

_BARE = "features"


class _Copy(NamedTuple):
    """The model, as built for one shape of each feature and for batches of `size`."""

    inputs: Mapping[str, tf.Tensor]
    predictions: Mapping[str, tf.Tensor]
    size: int


class Predictor:
    """Maps features to predictions, on the Estimator's mesh. Made by `Estimator.predictor`.

    The first call builds the model for the shapes of its features and loads the weights. Later
    calls may have any number of examples, and only run it. Examples of another shape get another
    copy of the model, which shares the variables.
    """

    def __init__(self, estimator: tf.estimator.Estimator, source: PathLike) -> None:
        self._estimator, self._held = estimator, hold(source)
        self._path = self._held.path
        record = checkpoint.read_record(self._path)
        trained = (record and record.features) or {}
        self._trained = trained.get("named", {_BARE: trained} if trained else {})
        self._session: tf.train.SingularMonitoredSession | None = None
        self._graph, self._copies = tf.Graph(), dict[Hashable, _Copy]()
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
            shapes = frozenset((name, x.shape[1:]) for name, x in arrays.items())
            if shapes not in self._copies:
                build = self._build_another if self._copies else self._build
                self._copies[shapes] = build(arrays, isinstance(features, Mapping))
            copy = self._copies[shapes]
            starts = range(0, max(counts.values()), copy.size)
            pieces = [self._run(copy, arrays, start) for start in starts]
        return {
            name: np.concatenate(
                [np.empty([0, *x.shape[1:]], x.dtype.as_numpy_dtype), *(p[name] for p in pieces)]
            )
            for name, x in copy.predictions.items()
        }

    def restore(self, source: PathLike) -> None:
        """Takes the weights of another checkpoint of the same model."""
        with self._lock:
            self._held.close()
            self._held = hold(source)
            self._path = self._held.path
            if self._session is not None:
                with self._held, self._graph.as_default():
                    self._saver.restore(self._raw_session, self._path)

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

    def _run(
        self, copy: _Copy, arrays: Mapping[str, np.ndarray], start: int
    ) -> Mapping[str, np.ndarray]:
        feeds = {copy.inputs[name]: x[start : start + copy.size] for name, x in arrays.items()}
        with refusals():
            return self._raw_session.run(copy.predictions, feeds)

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

    def _build(self, arrays: Mapping[str, np.ndarray], as_dict: bool) -> _Copy:
        config, is_first = self._estimator.config, not self._copies
        named = {
            name: {"dtype": tf.as_dtype(x.dtype).name, "shape": x.shape[1:]}
            for name, x in arrays.items()
        }
        if is_first:
            self._graph = tf.Graph()  # A first call that failed has left half a model.
        with (
            reopened(self._graph),
            Caller(self._estimator, self._path, keeps_mesh=True).building(),
            # Entering a scope object forgets its default names on exit, so each copy gets the same.
            tf.variable_scope(tf.get_variable_scope(), reuse=not is_first or None),
        ):
            tf.train.get_or_create_global_step()
            inputs = feature_records.placeholders({"named": named})
            try:
                features = dict(inputs) if as_dict else inputs[_BARE]
                spec = self._estimator.model_fn(features, None, "infer", config)
                if is_first:
                    self._load(spec)
            except Exception as error:
                if self._trained:
                    error.add_note(
                        f"Each example given is {_shapes(named)}; "
                        f"each in training was {_shapes(self._trained)}."
                    )
                raise
        size = Note.gather(spec.prediction_hooks).details["batch_size"]
        return _Copy(inputs, spec.predictions, size)

    def _load(self, spec: tf.estimator.EstimatorSpec) -> None:
        config = self._estimator.config
        self._session = tf.train.SingularMonitoredSession(
            list(spec.prediction_hooks),
            spec.scaffold,
            config.master,
            config.session_config,
            checkpoint_filename_with_path=self._path,
        )
        self._held.close()
        self._raw_session, self._saver = self._session.raw_session(), spec.scaffold.saver
        self._locals = len(tf.local_variables())

    def _build_another(self, arrays: Mapping[str, np.ndarray], as_dict: bool) -> _Copy:
        inputs = next(iter(self._copies.values())).inputs
        for name in arrays.keys() - inputs.keys():
            raise UserError(f"There is no feature {name!r}.{suggest(name, inputs)}")
        for name in inputs.keys() - arrays.keys():
            raise UserError(f"Feature {name!r} is missing.")
        name = next(x for x in inputs if not inputs[x].shape.is_compatible_with(arrays[x].shape))
        misfit = (
            f"Feature {name!r} has shape {list(arrays[name].shape)}, which the model that was "
            f"loaded for examples of shape {inputs[name].shape.as_list()[1:]} cannot take:"
        )
        loaded = len(self._graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES))
        try:
            copy = self._build(arrays, as_dict)
        except ValueError as error:
            raise UserError(f"{misfit} {error}") from error
        if len(self._graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)) > loaded:
            raise UserError(f"{misfit} it would need variables of its own.")
        with reopened(self._graph):  # No checkpoint holds local variables, such as a cache.
            if new := tf.local_variables()[self._locals :]:
                self._raw_session.run(tf.variables_initializer(new))
                self._locals += len(new)
        return copy


def _shapes(named: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(each['shape'])}" for name, each in named.items())
