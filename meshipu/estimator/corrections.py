"""Gives every Estimator the guarantees of docs/checkpoints.md, however its spec is wired.

Each function stands in for one of Estimator's methods, and is handed the stock one.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.files import has_wildcard, is_ours_to_read
from meshipu.checkpoint.reading import hold
from meshipu.checkpoint.restoring import CheckedSaver, cast_initializers, check_restores
from meshipu.compat.internals import buckets, exporting
from meshipu.compat.internals import estimator as stock_estimator
from meshipu.compat.patching import replace
from meshipu.estimator.batching.batches import refusals
from meshipu.estimator.exporting import for_any_batch
from meshipu.estimator.loop import training
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.care import care_of
from meshipu.estimator.loop.pacing import Request
from meshipu.estimator.untrained import watched_for_weights

Method = Callable[..., Any]


def apply() -> None:
    exporting.watch()
    buckets.mend()
    for name, correction in CORRECTIONS.items():
        replace(stock_estimator.Estimator, name, _corrected(name, correction))


def _corrected(name: str, correction: Method) -> Method:
    stock = getattr(stock_estimator.Estimator, name)

    @functools.wraps(stock)
    def method(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        within_reach = not has_wildcard(estimator.model_dir) and (
            care_of(estimator).is_ours or not stock_estimator.runs_elsewhere(estimator)
        )
        chosen = functools.partial(correction, stock) if within_reach else stock
        return chosen(estimator, *args, **kwargs)

    return method


def _train(
    stock: Method,
    estimator: Any,
    input_fn: Method,
    hooks: Any = None,
    steps: float | None = None,
    max_steps: float | None = None,
    saving_listeners: Any = None,
) -> Any:
    # Programs often divide to get these, and stock stops at the first step that is no smaller.
    more, last = (None if x is None or x == math.inf else math.ceil(x) for x in (steps, max_steps))
    request = Request(input_fn, list(hooks or ()), more, last, list(saving_listeners or ()), None)
    training.train(estimator, request)
    return estimator


def _evaluate(
    stock: Method,
    estimator: Any,
    input_fn: Method,
    steps: int | None = None,
    hooks: Any = None,
    checkpoint_path: Any = None,
    name: str | None = None,
) -> Any:
    with contextlib.ExitStack() as reading, refusals():
        path = reading.enter_context(_reading(estimator, checkpoint_path))
        input_fn = _from_start(estimator, input_fn, path, reading)
        return stock(estimator, input_fn, steps, hooks, path, name)


def _predict(
    stock: Method,
    estimator: Any,
    input_fn: Method,
    predict_keys: Any = None,
    hooks: Any = None,
    checkpoint_path: Any = None,
    yield_single_examples: bool = True,
) -> Iterator[Any]:
    with contextlib.ExitStack() as reading, refusals():
        path = reading.enter_context(_reading(estimator, checkpoint_path))
        input_fn = _from_start(estimator, input_fn, path, reading)
        rows = stock(estimator, input_fn, predict_keys, hooks, path, yield_single_examples)
        with contextlib.closing(rows):
            for row in rows:
                reading.close()  # The weights are in memory, and the caller may take its time.
                yield row


def _export(
    stock: Method,
    estimator: Any,
    folder: Any,
    receivers: Mapping[str, Any],
    checkpoint_path: Any = None,
    **arguments: Any,
) -> Any:
    with contextlib.ExitStack() as reading:
        path = reading.enter_context(_reading(estimator, checkpoint_path))

        def receive(receiver: Method) -> Any:
            _claim_graph(estimator, path, reading)
            return receiver()

        receivers = {mode: x and functools.partial(receive, x) for mode, x in receivers.items()}
        with buckets.publishing():
            return stock(estimator, folder, receivers, checkpoint_path=path, **arguments)


def _call_model_fn(
    stock: Method, estimator: Any, features: Any, labels: Any, mode: str, config: Any
) -> Any:
    """Finishes a spec that is going to be restored. Training finishes its own."""
    caller, is_export = Caller.current(), exporting.in_progress.get()

    def build(features: Any) -> Any:
        return stock(estimator, features, labels, mode, config)

    if caller.estimator is not estimator or caller.position:
        return build(features)
    is_serving = is_export and mode == tf.estimator.ModeKeys.PREDICT
    spec = for_any_batch(build, features) if is_serving else build(features)
    # As in stock, an export pays no heed to the collection.
    savers = [] if is_export else tf.get_collection(tf.GraphKeys.SAVERS)
    saver = spec.scaffold.saver or (savers[0] if len(savers) == 1 else None)
    if saver or savers:
        check_restores(saver)
    else:
        saver = CheckedSaver()
    spec = spec._replace(scaffold=tf.train.Scaffold(saver=saver, copy_from_scaffold=spec.scaffold))
    cast_initializers(tf.get_default_graph())
    if caller.checkpoint_path or is_export:
        return spec
    return watched_for_weights(spec, estimator.model_dir)


def _warm_start(stock: Method, estimator: Any, checkpoint_path: str | None) -> None:
    if not checkpoint_path and (held := training.warm_start(estimator)):
        weakref.finalize(tf.get_default_graph(), held.__exit__)  # It lasts as long as the graph.


def _latest_checkpoint(stock: Method, estimator: Any) -> str | None:
    return checkpoint.latest(estimator.model_dir) or stock(estimator)


def _get_variable_names(stock: Method, estimator: Any) -> list[str]:
    return [variable.name for variable in checkpoint.inspect(estimator.model_dir).variables]


def _get_variable_value(stock: Method, estimator: Any, name: str) -> Any:
    with hold(estimator.model_dir) as held:
        return tf.train.load_variable(held.path, name)


@contextlib.contextmanager
def _reading(estimator: Any, given: Any) -> Iterator[str | None]:
    """Holds the given checkpoint, or else the folder's newest intact one, if it has any."""
    if given and not is_ours_to_read(given):
        yield given
    elif given or checkpoint.latest(estimator.model_dir):
        with hold(given or estimator.model_dir) as held:
            yield held.path
    else:
        yield None


def _claim_graph(estimator: Any, checkpoint_path: str | None, scope: contextlib.ExitStack) -> None:
    """Stock makes the graph itself, so only a function that it calls can do this."""
    scope.enter_context(Caller(estimator, checkpoint_path).building())
    care = care_of(estimator)
    # A stock program that has set no seed expects each call to sample afresh.
    if care.is_ours:
        tf.set_random_seed(care.seed_in(estimator, checkpoint_path))


def _from_start(
    estimator: Any, input_fn: Method, checkpoint_path: str | None, scope: contextlib.ExitStack
) -> Method:
    input_fn = care_of(estimator).seeking(input_fn, 0) or input_fn

    def from_start(**arguments: Any) -> Any:
        _claim_graph(estimator, checkpoint_path, scope)
        return input_fn(**arguments)

    return stock_estimator.with_signature_of(input_fn, from_start)


CORRECTIONS: Mapping[str, Method] = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "latest_checkpoint": _latest_checkpoint,
    "get_variable_names": _get_variable_names,
    "get_variable_value": _get_variable_value,
    stock_estimator.EXPORT: _export,
    stock_estimator.CALL_MODEL_FN: _call_model_fn,
    stock_estimator.WARM_START: _warm_start,
}
