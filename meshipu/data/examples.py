"""Examples in memory: batches by step for training, and one ordered pass for everything else."""

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from meshipu.data.order import shuffled
from meshipu.errors import UserError, check_count

if TYPE_CHECKING:
    import tensorflow as tf

# One array with a row for each example, or several by name.
Arrays = np.ndarray | Mapping[str, np.ndarray]
Batch = tuple[Any, Any]

# Data that brings no held-out part gives up a tenth, but no more than an evaluation needs.
HELD_OUT_SHARE = 10
_MOST_HELD_OUT = 10_000


def map_arrays(function: Callable[[Any], Any], arrays: Any) -> Any:
    """Applies `function` to an array or to each array of a dict. None stays None."""
    if isinstance(arrays, Mapping):
        return {name: function(array) for name, array in sorted(arrays.items())}
    return None if arrays is None else function(arrays)


def _leaves(arrays: Any) -> list[np.ndarray]:
    leaves: list[np.ndarray] = []
    map_arrays(leaves.append, arrays)
    return leaves


def load(
    positions: "tf.data.Dataset",
    read: Callable[[int], Batch],
    like: Batch,
    rows: int | None = None,
    in_turn: bool = False,
) -> "tf.data.Dataset":
    """Calls `read` on each position, for a batch of `rows` examples such as those of `like`.

    TensorFlow may make several calls at once, unless they must come `in_turn`.
    """
    # The arrays stay out of the graph, which Estimator would write into every checkpoint.
    import tensorflow as tf

    from meshipu.runtime import refusal

    arrays = [array for part in like for array in _leaves(part)]
    structure = like[0] if like[1] is None else like

    def read_flat(position: np.ndarray) -> list[np.ndarray]:
        with refusal.passing_on("UserError: "):
            return [array for part in read(int(position)) for array in _leaves(part)]

    def load_one(position: "tf.Tensor") -> Any:
        dtypes = [tf.as_dtype(array.dtype) for array in arrays]
        tensors = tf.numpy_function(read_flat, [position], dtypes, stateful=in_turn)
        for tensor, array in zip(tensors, arrays):
            tensor.set_shape([rows, *array.shape[1:]])
        return tf.nest.pack_sequence_as(structure, tensors)

    return positions.map(load_one)


class Examples:
    """Features and, optionally, labels.

    Args:
        features: An array with a row for each example, or a dict of such arrays.
        labels: The same, or None.
        source: What error messages call this data, usually a file name.
    """

    def __init__(self, features: Arrays, labels: Arrays | None = None, source: str = "the data"):
        self.features = map_arrays(np.asarray, features)
        self.labels = map_arrays(np.asarray, labels)
        self.source = source
        lengths = [len(array) if array.ndim else 0 for array in self._arrays()]
        if len(set(lengths)) > 1:
            raise UserError(
                f"The arrays of {source} have {' and '.join(map(str, lengths))} rows. "
                "Features and labels need one row for each example."
            )
        if not any(lengths):
            raise UserError(f"There are no examples in {source}.")

    def __len__(self) -> int:
        return len(self._arrays()[0])

    def __str__(self) -> str:
        return f"{len(self):,} examples of {self.source}"

    def batch(self, seed: int, step: int, batch_size: int) -> Batch:
        """The features and labels that training reads when the global step is `step`."""
        return self._take(_rows(len(self), seed, step, batch_size))

    def split(self) -> tuple["Examples", "Examples"]:
        """Sets a held-out part aside. The choice is scattered, and the same under every seed."""
        if len(self) < 2:
            raise UserError(
                f"There is one example in {self.source}. Training needs another to hold out."
            )
        count = _held_out_count(len(self))
        order = shuffled(len(self), 0, 0, len(self))
        train, held_out = np.sort(order[count:]), np.sort(order[:count])
        return (
            Examples(*self._take(train), self.source),
            Examples(*self._take(held_out), self.source),
        )

    def training_dataset(self, seed: int, batch_size: int, step: int = 0) -> "tf.data.Dataset":
        """The endless series of `batch` results, starting at `step`."""
        import tensorflow as tf

        check_count("batch_size", batch_size)
        steps = tf.data.Dataset.counter(step)
        like = self.features, self.labels
        return load(steps, lambda at: self.batch(seed, at, batch_size), like, batch_size).prefetch(
            2
        )

    def ordered_dataset(self, batch_size: int) -> "tf.data.Dataset":
        """Every example once, in order. The last batch may be short."""
        import tensorflow as tf

        check_count("batch_size", batch_size)
        starts = tf.data.Dataset.range(0, len(self), batch_size)
        like = self.features, self.labels
        return load(starts, lambda at: self._take(slice(at, at + batch_size)), like).prefetch(2)

    def _arrays(self) -> list[np.ndarray]:
        return _leaves(self.features) + _leaves(self.labels)

    def _take(self, rows: np.ndarray | slice) -> Batch:
        features, labels = (
            map_arrays(lambda array: array[rows], part) for part in (self.features, self.labels)
        )
        return features, labels


class Text(Examples):
    """A token sequence, cut into windows whose labels are the tokens that come next.

    Training windows start anywhere. The ordered pass reads windows that do not overlap, and leaves
    out the tail that is too short for one.

    Args:
        tokens: A string, which is read as UTF-8 bytes, or a vector of integers.
        length: The number of tokens in a window.
        source: What error messages call this data, usually a file name.
    """

    def __init__(self, tokens: str | np.ndarray, length: int, source: str = "the text"):
        if isinstance(tokens, str):
            tokens = np.frombuffer(tokens.encode(), np.uint8)
        tokens = np.asarray(tokens)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise UserError(
                f"The tokens of {source} are {tokens.dtype}{list(tokens.shape)}. Give a string, or "
                "a vector of integers."
            )
        check_count("length", length)
        self._unit = "bytes" if tokens.dtype == np.uint8 else "tokens"
        self.tokens, self.length, self.source = tokens, length, source
        self._require(length + 1, f"One window of {length}")
        self._windows = sliding_window_view(tokens, length + 1)
        super().__init__(self._windows[::length, :-1], self._windows[::length, 1:], source)

    def batch(self, seed: int, step: int, batch_size: int) -> Batch:
        windows = self._windows[_rows(len(self._windows), seed, step, batch_size)]
        return windows[:, :-1], windows[:, 1:]

    def split(self) -> tuple["Text", "Text"]:
        """Holds out the end, since scattered windows would overlap the training windows."""
        self._require(2 * (self.length + 1), f"Training on windows of {self.length}")
        cut = len(self.tokens) - _held_out_count(len(self)) * self.length - 1
        return (
            Text(self.tokens[:cut], self.length, self.source),
            Text(self.tokens[cut:], self.length, self.source),
        )

    def _require(self, count: int, purpose: str) -> None:
        if len(self.tokens) < count:
            raise UserError(
                f"There are only {len(self.tokens)} {self._unit} in {self.source}. {purpose} "
                f"needs at least {count}. Give more text, or use a shorter length."
            )


# What a loader returns: training and held-out examples, or examples that are still to be split.
Data = Examples | tuple[Examples, Examples]


def fingerprint(examples: Examples) -> str:
    """A digest of the contents, which tells moved data from changed data. Checkpoints store it."""
    digest = hashlib.sha256()
    for array in [examples.tokens] if isinstance(examples, Text) else examples._arrays():
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _rows(size: int, seed: int, step: int, batch_size: int) -> np.ndarray:
    check_count("step", step, least=0)
    check_count("batch_size", batch_size)
    return shuffled(size, seed, step * batch_size, batch_size)


def _held_out_count(examples: int) -> int:
    return min(max(examples // HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
