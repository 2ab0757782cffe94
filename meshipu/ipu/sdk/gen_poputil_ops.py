"""The raw ops that programs call to write optimizers of their own."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.errors import UserError
from meshipu.ipu._estimation import accumulation
from meshipu.ipu._tracing import tracing
from meshipu.ipu.ops import internal_ops, replication_ops
from meshipu.runtime.functions import Tensor

# The rate, gradient and momentum with which the update changes nothing, by their positions.
_MOMENTUM_AT_REST = {2: 0, 3: 0, 4: 1}

ipu_fifo = internal_ops.fifo
ipu_remap = ipu_remap_deduce = internal_ops.remap
ipu_replication_index = replication_ops.replication_index


def ipu_print_tensor(input: Any, tensor_name: str = "", name: str | None = None) -> Any:
    return tf.group(internal_ops.print_tensor(input, tensor_name), name=name)


def ipu_replication_factor(name: str | None = None) -> Tensor:
    """The number of replicas, as an int32 scalar."""
    return tracing.on_device(lambda: tf.identity(tracing.given("replicas", tf.int32), name))


def ipu_replication_normalise(input: Any, name: str | None = None) -> Tensor:
    """`input` divided by the number of replicas."""
    x = tf.convert_to_tensor(input)
    return tf.div(x, tf.cast(ipu_replication_factor(), x.dtype), name)


def ipu_stateful_gradient_accumulate(
    input: Any, num_mini_batches: int, verify_usage: bool = True, name: str | None = None
) -> Tensor:
    """In every `num_mini_batches`-th iteration, the sum of their inputs. Zeros in the others.

    As on an IPU, a momentum update that takes the result rests in between. Gradient descent needs
    no such care, and any other update is refused if `verify_usage` is true.
    """
    accumulation.check(num_mini_batches, "num_mini_batches")
    if (loop := tracing.innermost_loop()) is None:
        raise UserError(accumulation.needs_loop(num_mini_batches))
    with tf.name_scope(name, "gradient_accumulate"):
        x = tf.convert_to_tensor(input)
        is_last = tf.equal(accumulation.position(loop, num_mini_batches), num_mini_batches - 1)
        state = loop.carry(x.shape, x.dtype)
        total, zero = state.value + x, tf.zeros([], x.dtype)
        state.set(tf.where_v2(is_last, zero, total))
        result = tf.where_v2(is_last, total, zero)
    loop.last_touches.append(lambda: _rest_between_updates(result, is_last, verify_usage))
    return result


def _rest_between_updates(gradient: Tensor, is_last: Tensor, verify_usage: bool) -> None:
    for op in _updates_with(gradient):
        if op.type == "ResourceApplyMomentum":
            for position, at_rest in _MOMENTUM_AT_REST.items():
                x = op.inputs[position]
                graphs.replace_input(
                    op, position, tf.where_v2(is_last, x, tf.cast(at_rest, x.dtype))
                )
        elif verify_usage and op.type != "ResourceApplyGradientDescent":
            raise UserError(
                "ipu_stateful_gradient_accumulate supports only gradient descent and momentum, "
                f"but {op.name!r} is {op.type}. Use GradientAccumulationOptimizerV2."
            )


def _updates_with(gradient: Tensor) -> list[Any]:
    found, pending = dict[Any, None](), gradient.consumers()
    while pending:
        if (op := pending.pop()) not in found:
            found[op] = None
            pending += [user for x in op.outputs for user in x.consumers()]
    return [op for op in found if op.type.startswith("ResourceApply")]
