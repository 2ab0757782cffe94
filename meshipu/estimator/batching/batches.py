"""Fits batches of any size to a model, whose batch dimension has one fixed size."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.runtime import refusal


class Rows(NamedTuple):
    """A model's results for one batch, each with a row for every example.

    Attributes:
        independent: No row depends on another example, so padding changes no real row.
    """

    values: Mapping[str, tf.Tensor]
    independent: bool


def static_size(inputs: Any) -> int | None:
    """Returns the batch size, or None if it is known only at run time."""
    if _varying(inputs):
        return None
    sizes = [x.shape.as_list()[0] for x in tf.nest.flatten(inputs) if _is_batch(x)]
    return sizes[0] if sizes else 1


def count(inputs: Any) -> tf.Tensor:
    """Returns the run-time size of a batch that has no static one."""
    return tf.shape(_varying(inputs)[0])[0]


def pad(inputs: Any, size: int) -> Any:
    """Fills a short batch with its own rows again, so the model meets only values it can take."""
    real = count(inputs)
    fits = require(real <= size, real, f"the model is built for {size}. Pass a larger batch_size.")
    with tf.control_dependencies([fits]):
        return _take(inputs, tf.range(size) % real, size)


def require(condition: tf.Tensor, examples: tf.Tensor, complaint: str) -> tf.Operation:
    """Fails the step unless `condition` holds. `refusals` turns that into a UserError."""
    return refusal.require(condition, "A batch has ", examples, f" examples, but {complaint}")


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Turns a refused batch, or an index out of range, into a UserError."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if complaint := refusal.complaint_in(error):
            raise UserError(complaint) from None
        raise


def is_bad_batch(error: tf.errors.OpError) -> bool:
    """Whether the input failed or was refused, as opposed to running out."""
    in_input = bool(refusal.complaint_in(error)) or "IteratorGetNext" in error.message
    return in_input and not isinstance(error, tf.errors.OutOfRangeError)


def every_example(
    build: Callable[[Any], Rows], inputs: Any, size: int, *, any_size: bool
) -> Mapping[str, tf.Tensor]:
    """Returns one row of results for each example, untouched by any padding.

    Independent rows are computed in padded batches. Otherwise only full batches go through the
    model together, and each example left over goes through a second copy by itself.

    Args:
        build: Builds the model on a batch of static size. Later calls share its variables.
        inputs: A nest of tensors, batch first.
        size: The batch size to build the model for.
        any_size: Whether a batch may be larger than `size`.
    """
    scope = tf.get_variable_scope()

    def copy(batch: Any, reuse: bool | None = True) -> Rows:
        # Entering a scope object forgets its default names on exit, so each copy gets the same.
        with tf.variable_scope(scope, reuse=reuse, auxiliary_name_scope=False):
            return build(batch)

    if static_size(inputs) is not None:
        return build(inputs).values
    total = count(inputs)
    # With `any_size` this copy never runs: it makes the variables, which a loop's body cannot.
    first = copy(pad(inputs, size), reuse=None)
    together = total if first.independent else total - total % size

    def batch_at(index: tf.Tensor) -> Mapping[str, tf.Tensor]:
        rows = index * size + tf.range(size) % tf.minimum(size, total - index * size)
        return copy(_take(inputs, rows, size)).values

    def example_at(index: tf.Tensor) -> Mapping[str, tf.Tensor]:
        try:
            return copy(_take(inputs, [together + index], 1)).values
        except ValueError:
            # The model has its batch size written in: fill a batch with one example.
            filled = copy(_take(inputs, tf.fill([size], together + index), size))
            return {name: x[:1] for name, x in filled.values.items()}

    batched = first.values
    if any_size:
        batched = _join(batch_at, (together + size - 1) // size, size, first.values)
    results = {name: x[:together] for name, x in batched.items()}
    if first.independent or size == 1:
        return results
    singles = _join(example_at, total - together, 1, first.values)
    return {name: tf.concat([x, singles[name]], axis=0) for name, x in results.items()}


def _join(
    piece_at: Callable[[tf.Tensor], Mapping[str, tf.Tensor]],
    pieces: tf.Tensor,
    size: int,
    like: Mapping[str, tf.Tensor],
) -> dict[str, tf.Tensor]:
    """Concatenates `pieces` results of `size` rows each, computed one after another."""
    shapes = {name: x.shape.as_list()[1:] for name, x in like.items()}
    arrays = {
        name: tf.TensorArray(x.dtype, pieces, element_shape=[size, *shapes[name]])
        for name, x in like.items()
    }

    def body(index: tf.Tensor, arrays: Mapping[str, tf.TensorArray]) -> tuple[tf.Tensor, Any]:
        piece = piece_at(index)
        return index + 1, {name: array.write(index, piece[name]) for name, array in arrays.items()}

    _, arrays = tf.while_loop(
        lambda index, _: index < pieces, body, (0, arrays), parallel_iterations=1
    )
    return {name: tf.reshape(x.stack(), [-1, *shapes[name]]) for name, x in arrays.items()}


def _take(inputs: Any, rows: Any, size: int) -> Any:
    varying = {x.ref() for x in _varying(inputs)}

    def take(x: Any) -> Any:
        if not _is_batch(x) or x.ref() not in varying:
            return x
        taken = tf.gather(x, rows)
        return tf.ensure_shape(taken, tf.TensorShape([size]).concatenate(x.shape[1:]))

    return tf.nest.map_structure(take, inputs)


def _is_batch(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.shape.rank != 0


def _varying(inputs: Any) -> list[tf.Tensor]:
    batches = filter(_is_batch, tf.nest.flatten(inputs))
    return [x for x in batches if x.shape.rank is None or x.shape.as_list()[0] is None]
