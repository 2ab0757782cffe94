"""Measures this machine's hardware profile, with small programs that belong to no model."""

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.collectives import Collectives
from meshipu.cores import lanes_fill, usable_cores
from meshipu.cost.hardware import Hardware, Link, assumed_hardware
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Dim, DType, Value
from meshipu.runtime.devices import session_config
from meshipu.runtime.functions import DeviceFunction, Style, Tensor

__all__ = ["measure_hardware"]

_LOG = logging.getLogger("meshipu")
_DEVICES = [f"/job:localhost/replica:0/task:0/device:CPU:{number}" for number in (0, 1)]
_SIDE = 768
_IMAGES = (32, 28, 28, 32)
# Four megabytes: more than a core's own cache, as a layer's activations are.
_ENTRIES = 2**20
# A step as a whole goes through more memory than any cache holds.
_UNCACHED = 2**24
_TERMS = 64


def measure_hardware(seconds: float = 5.0) -> Hardware:
    """Times products, convolutions, sums, calls and all-reduces on the CPU, for about `seconds`.

    The result has no link between hosts.
    """
    if tf.config.get_visible_devices("GPU"):
        _LOG.warning("This measures the CPU. For a GPU, see `meshipu hardware --like`.")
    each = functools.partial(_seconds_each, seconds / 8)
    # Rates are those of all cores. Where each kernel has one thread, they run a chain each.
    busy = functools.partial(each, chains=usable_cores() if lanes_fill(usable_cores()) else 1)
    product = busy(lambda x: _call(lambda y: tf.matmul(y, y), x), (_SIDE, _SIDE))
    convolution = busy(lambda x: _call(_convolve, x), _IMAGES)
    chain = busy(lambda x: _call(_polynomial, x, "compiled"), (_ENTRIES,))
    one_pass = busy(lambda x: _call(lambda y: y + y, x), (_UNCACHED,), repeats=2)
    call = each(lambda x: _call(tf.negative, x), (), repeats=64)
    compiled_call = each(lambda x: _call(tf.negative, x, "compiled"), (), repeats=64)
    kernels = each(lambda x: _call(_polynomial, x), (), repeats=16)
    latency, exchange = each(_all_reduce, (), repeats=32), each(_all_reduce, (_ENTRIES,))

    def beyond(total: float, fixed: float) -> float:
        """A busy machine can make the fixed part seem the larger."""
        return max(total - fixed, total / 10)

    assumed = assumed_hardware()
    return replace(
        assumed,
        name=f"{assumed.name.partition(',')[0]}, as measured",
        product_flops=2 * _SIDE**3 / product,
        convolution_flops=2 * 3 * 3 * _IMAGES[-1] * math.prod(_IMAGES) / convolution,
        element_flops=2 * _TERMS * _ENTRIES / chain,
        memory_bandwidth=2 * 4 * _UNCACHED / beyond(one_pass, call),
        kernel_latency=beyond(kernels, call) / (2 * _TERMS),
        call_latency=max(call, compiled_call),
        inside_host=Link(2 * 4 * _ENTRIES / beyond(exchange, latency), latency),
    )


def _call(body: Callable[[Tensor], Tensor], x: Tensor, style: Style = "opaque") -> Tensor:
    """Runs `body` as the back end runs a function or a fused block."""
    function = DeviceFunction(lambda y: [body(y)], [tf.TensorSpec(x.shape)], "probe", style)
    return function(_DEVICES[0], [x])[0]


def _convolve(x: Tensor) -> Tensor:
    return tf.nn.conv2d(x, tf.zeros([3, 3, _IMAGES[-1], _IMAGES[-1]]), 1, "SAME")


def _polynomial(x: Tensor) -> Tensor:
    return functools.reduce(lambda y, _: y * x + x, range(_TERMS), x)


def _all_reduce(x: Tensor) -> Tensor:
    """The first device's result, as the second receives it."""
    value = Value(tuple(Dim("entries", size) for size in x.shape), DType.FLOAT32)
    op = ops.AllReduce(("x",), ops.Reduction.SUM)
    instruction = Instruction(op, (value,), (value.twin(),))
    ((_, total),) = Collectives(Mesh((("x", 2),)), _DEVICES).emit(instruction, op, [[x, x]])
    with tf.device(_DEVICES[1]):
        return tf.identity(total)


def _seconds_each(
    budget: float,
    step: Callable[[Tensor], Tensor],
    shape: Sequence[int],
    repeats: int = 8,
    chains: int = 1,
) -> float:
    """The least time for each step of some `chains`, in which each waits for the one before."""
    with tf.Graph().as_default(), tf.Session(config=session_config("x:2")) as session:
        xs = [tf.Variable(tf.zeros(shape), use_resource=True).read_value() for _ in range(chains)]
        for _ in range(repeats):
            xs = [tf.ensure_shape(step(x), shape) for x in xs]
        session.run(tf.global_variables_initializer())
        run = session.make_callable(tf.group(xs))
        run()
        times: list[float] = []
        while len(times) < 3 or sum(times) < budget:
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
    return min(times) / (repeats * chains)
