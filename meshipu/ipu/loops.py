"""Loops that run on the device, many iterations for one `Session.run`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu._core.markers import Loop
from meshipu.ipu._tracing import arguments, tracing
from meshipu.ipu.ipu_infeed_queue import IPUInfeedQueue
from meshipu.runtime.functions import Tensor

__all__ = ["repeat", "while_loop"]


def repeat(
    n: Any,
    body: Callable[..., Any],
    inputs: Any = None,
    infeed_queue: IPUInfeedQueue | None = None,
    use_while_v1: bool = True,
) -> Any:
    """Runs `body` `n` times. Iterations never overlap.

    Args:
        n: A number or a scalar tensor.
        body: Is called once, with the carried values and then one element of the infeed. It returns
            the next carried values, followed by any operations to run in each iteration.
        inputs: The first carried values: a list, a tuple, or one value.
        infeed_queue: Gives each replica an element of its own in each iteration.
        use_while_v1: Chooses between the IPU's two loop implementations. It changes nothing.

    Returns:
        The last carried values: a list, one bare tensor, or an operation if there are none.
    """
    return tracing.on_device(
        lambda: _loop(arguments.count(n, "n", 0), None, body, inputs, infeed_queue)
    )


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    inputs: Any = None,
    infeed_queue: IPUInfeedQueue | None = None,
    maximum_iterations: Any = None,
    use_while_v1: bool = True,
) -> Any:
    """Like `repeat`, for as long as `condition`, a function of the carried values, is true."""

    def go_on(loop: Loop, carried: Sequence[Tensor]) -> Tensor:
        answer = arguments.call(condition, carried, {}, "loop condition function")
        answer = tf.reshape(tf.convert_to_tensor(answer, tf.bool), [])
        if maximum_iterations is None:
            return answer
        return answer & (loop.index < arguments.count(maximum_iterations, "maximum_iterations", 0))

    return tracing.on_device(lambda: _loop(None, go_on, body, inputs, infeed_queue))


def _loop(
    count: Tensor | None,
    condition: Callable[[Loop, Sequence[Tensor]], Tensor] | None,
    body: Callable[..., Any],
    inputs: Any,
    infeed: IPUInfeedQueue | None,
) -> Any:
    initial = [tf.convert_to_tensor(x) for x in arguments.as_list(inputs)]
    with tracing.open_loop(count) as loop:
        states = [loop.carry(x.shape, x.dtype.base_dtype, x) for x in initial]
        carried = [state.value for state in states]
        if condition:
            loop.condition = condition(loop, carried)
        positional, keywords = arguments.draw(infeed, loop)
        returned = arguments.call(body, [*carried, *positional], keywords, "loop body function")
        results, effects = tracing.split_results(returned, "IPU loop body")
        _require_same_types(carried, results)
        for state, result in zip(states, results):
            state.set(result)
        loop.effects += effects
    end = tracing.close_loop(loop, loop)
    if not states:
        return tracing.returnable(tf.group(end))
    return end.outputs[0] if len(states) == 1 else end.outputs[: len(states)]


def _require_same_types(carried: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    fits = len(carried) == len(results) and all(
        x.dtype == y.dtype.base_dtype and x.shape.is_compatible_with(y.shape)
        for x, y in zip(carried, results)
    )
    if not fits:
        before, after = (
            ", ".join(f"{x.dtype.name}{x.shape}" for x in values) for values in (carried, results)
        )
        raise TypeError(
            "Mismatch between input types and output types for loop body: it is given "
            f"[{before}] and returns [{after}]. Return one tensor like each carried value."
        )
