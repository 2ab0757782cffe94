"""Turns a `tf.function` into a program, once for each kind of arguments, and runs it.

The function is traced as TensorFlow always does. A call of it is then the whole template of a
program in a private graph, whose translation runs as one eager function on all its devices.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.internals import eager
from meshipu.compat.internals.kernels import compute_exactly
from meshipu.ipu._core import randomness, system
from meshipu.ipu._core.markers import Region
from meshipu.ipu._core.placement import Placement
from meshipu.ipu._core.program import Program
from meshipu.ipu._tracing import binding, tracing
from meshipu.ipu.eager._copies import EagerVariables, Exchange
from meshipu.ir.layout import Mesh
from meshipu.runtime import gpus
from meshipu.runtime.devices import assign_devices
from meshipu.runtime.functions import Tensor
from meshipu.runtime.random import key_from

_ADVICE = "For a device each, configure that many logical devices."
# Programs share variables, and a device runs one program at a time.
_turns: dict[int, Any] = {}


class Arguments:
    """A call's arguments. Tensors are a program's inputs, and the rest is built into it.

    Attributes:
        key: Equal for calls that one program can serve.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._nest = (tuple(args), kwargs)
        self._leaves = [
            tf.convert_to_tensor(x) if isinstance(x, np.ndarray | np.generic) else x
            for x in tf.nest.flatten(self._nest)
        ]
        self._fed = [i for i, x in enumerate(self._leaves) if _is_fed(x)]
        self.tensors = tf.nest.flatten([self._leaves[i] for i in self._fed], expand_composites=True)
        form = repr(tf.nest.map_structure(lambda _: None, self._nest))
        self.key: Hashable = (form, *map(_key_of, self._leaves))

    def given(self, tensors: Sequence[Tensor]) -> Any:
        """The positional and the keyword arguments, with other tensors."""
        fed = [self._leaves[i] for i in self._fed]
        swaps = dict(zip(self._fed, tf.nest.pack_sequence_as(fed, tensors, expand_composites=True)))
        leaves = [swaps.get(i, x) for i, x in enumerate(self._leaves)]
        return tf.nest.pack_sequence_as(self._nest, leaves)


def _is_fed(x: Any) -> bool:
    return isinstance(x, tf.Tensor) or (
        isinstance(x, eager.CompositeTensor) and not isinstance(x, tf.Variable)
    )


def _key_of(x: Any) -> Any:
    if isinstance(x, tf.Tensor):
        return x.dtype, x.shape.rank, *(x.shape if x.shape.rank else ())
    if isinstance(x, tf.Variable):
        return x.ref()
    return tf.type_spec_from_value(x) if _is_fed(x) else (type(x), eager.trace_type_of(x))


class Runner:
    """One program on its devices.

    Args:
        function: Takes the arguments.
        arguments: Those of the first call.
        ordinal: The n of `/device:IPU:n`.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments, ordinal: int) -> None:
        self._ordinal, self._runs = ordinal, itertools.count()
        self._traced = _trace(function, arguments)
        self._captures = list(self._traced.captured_inputs)
        self._turn = _turns.setdefault(ordinal, threading.RLock())
        ipus = _devices(ordinal)
        with tf.Graph().as_default() as graph:
            fed = [tf.placeholder(x.dtype, x.shape) for x in arguments.tensors]
            captured = [eager.placeholder_like(x) for x in self._captures]
            keys, start, region = tf.placeholder(tf.uint64), tf.no_op("ipu_program"), Region()
            results = eager.call_with(self._traced, [*fed, *captured])
            calls = [op for op in graph.get_operations() if op in region]
            region.close()
            program = Program(region, start, results, calls, (), keys=keys)
            self.placement = Placement.of(program.shards, ipus)
            variables = EagerVariables(list(zip(captured, self._captures)))
            outputs = binding.emit(program, self.placement, variables)
            if any(map(gpus.is_gpu, ipus)):
                compute_exactly()
                gpus.move_to_hosts(graph.get_operations(), ipus)
        self._seed = randomness.seed_of(program) if keys.consumers() else None
        self._handles = [handle for _, handle in variables.added]
        inputs = [*fed, *captured, *(x for x, _ in variables.added)]
        self.function = eager.GraphFunction(inputs + [keys] * (self._seed is not None), outputs)
        self._exchange = Exchange(variables.placed)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if tf.executing_eagerly():
            return eager.pack_results(self._traced, self._run([*tensors, *self._captures]))
        specs = self._traced.outputs
        results = tf.py_function(
            lambda *inputs: [*self._run(inputs), True],
            [*tensors, *self._captures],
            [*(x.dtype for x in specs), tf.bool],
        )
        return eager.pack_results(
            self._traced, [tf.ensure_shape(x, like.shape) for x, like in zip(results, specs)]
        )

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._turn, self._exchange:
            keys = [] if self._seed is None else [tf.constant(self._keys())]
            return self.function([*tensors, *self._handles, *keys])[:-1]

    def _keys(self) -> Any:
        """After `tf.random.set_seed`, TensorFlow hands out the same seeds again."""
        seeds = tf.random.get_seed(None)
        run = key_from(self._seed, next(self._runs)) if seeds[0] is None else key_from(*seeds)
        return randomness.next_keys(run, self._ordinal, self.placement.replicas)


def _trace(function: Callable[..., Any], arguments: Arguments) -> Any:
    def program(*tensors: Tensor) -> Any:
        args, kwargs = arguments.given(tensors)
        with tracing.within_program():
            return function(*args, **kwargs)

    _refuse_float64(arguments.tensors, "argument")
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in arguments.tensors]
    traced = tf.function(program, autograph=False).get_concrete_function(*specs)
    _refuse_float64(traced.outputs, "result")
    return traced


def _refuse_float64(tensors: Sequence[Tensor], role: str) -> None:
    for x in tensors:
        if x.dtype == tf.float64:
            raise TypeError(
                f"Unsupported data type for an IPU program: a float64 {role} of shape {x.shape}. "
                "Cast it to float32."
            )


def _devices(ordinal: int) -> list[str]:
    """The device that stands for each IPU of `/device:IPU:n`."""
    configured = system.current()
    span, count, config = configured.span(ordinal), sum(configured.ipus), None
    if count > 1 and not tf.config.get_visible_devices("GPU"):
        config = tf.ConfigProto(device_count={"CPU": eager.cpu_devices()})
    ipus = assign_devices(Mesh((("ipu", count),)), None, config, _ADVICE)
    return [ipus[i] for i in span]
