"""Makes a model's `tf.random` ops go on after a resume with the numbers that were next.

A stateful op starts its stream afresh in each session. So it is replaced by its stateless twin,
keyed by a count of runs that the checkpoint's record keeps.
"""

from collections.abc import Collection

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.compat.internals.variables import named_handle
from meshipu.runtime.host_ops import ancestors
from meshipu.runtime.random import key_from

# Each twin, the names of the op's inputs, and the attributes that the two share.
_TWINS = {
    "Multinomial": ("StatelessMultinomial", ["logits", "num_samples"], ["output_dtype"]),
    "RandomShuffle": ("StatelessShuffle", ["value"], []),
    "RandomStandardNormal": ("StatelessRandomNormal", ["shape"], ["dtype"]),
    "RandomUniform": ("StatelessRandomUniform", ["shape"], ["dtype"]),
    "RandomUniformInt": ("StatelessRandomUniformInt", ["shape", "minval", "maxval"], []),
    "TruncatedNormal": ("StatelessTruncatedNormal", ["shape"], ["dtype"]),
}
_ALGORITHM = tf.random.Algorithm.PHILOX.value


def drawing_ops() -> list[tf.Operation]:
    """The graph's stateful random ops, but for those of initializers, queues and IPU programs."""
    ops = [
        op
        for op in tf.get_default_graph().get_operations()
        if graphs.has_seeds(op) and "IPU" not in op.device and op.outputs[0].dtype != tf.resource
    ]
    if not ops:
        return []
    variables = [*tf.global_variables(), *tf.local_variables()]
    once = [x for variable in variables for x in graphs.initial_values(variable)]
    once += [op for op in tf.get_default_graph().get_operations() if op.type == "MakeIterator"]
    once += [op for x in tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS) for op in x.enqueue_ops]
    initializing = set(ancestors(once))
    return [op for op in ops if op not in initializing]


class Noise:
    """Rewrites the current graph's `drawing_ops`.

    One that has no twin, or is inside a loop or branch, moves to a stream that no earlier call of
    `train` has used.

    Args:
        unseeded: The pairs of seeds that were given to ops without a seed of their own.
        step: The step at which training starts.
    """

    def __init__(self, unseeded: Collection[tuple[int, int]], step: int) -> None:
        self._count: tf.Tensor | None = None
        ops = drawing_ops()
        replaced = [op for op in ops if op.type in _TWINS and not graphs.is_in_control_flow(op)]
        for op in set(ops).difference(replaced):
            graphs.reseed(op, step << 32)
        if not replaced:
            return
        with tf.device("/cpu:0"):
            handle = named_handle("random_draws", tf.int64)
            self._value = tf.placeholder(tf.int64, [])
            self._assign = tf.raw_ops.AssignVariableOp(resource=handle, value=self._value)
            self._count = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
            draw = tf.raw_ops.ResourceCountUpTo(resource=handle, limit=2**62, T=tf.int64)
        twins = {}
        for ordinal, op in enumerate(replaced):
            seeds = op.get_attr("seed"), op.get_attr("seed2")
            # Ops that were given the same seed draw the same numbers, as they do in TensorFlow.
            words = (op.graph.seed, "op", ordinal) if seeds in unseeded else seeds
            twins[op.outputs[0]] = _twin(op, key_from(*words) >> 1, draw)
        graphs.substitute(twins)

    def start(self, session: tf.Session, draws: int) -> None:
        if self._count is not None:
            session.run(self._assign, {self._value: draws})

    def draws(self, session: tf.Session) -> int | None:
        return None if self._count is None else int(session.run(self._count))


def _twin(op: tf.Operation, key: int, draw: tf.Tensor) -> tf.Tensor:
    twin, inputs, attributes = _TWINS[op.type]
    arguments = dict(zip(inputs, op.inputs)) | {name: op.get_attr(name) for name in attributes}
    with tf.device(op.device), tf.control_dependencies(op.control_inputs):
        seed = tf.stack([tf.constant(key, tf.int64), draw])
        if twin == "StatelessShuffle":
            key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
            arguments |= {"key": key, "counter": counter, "alg": _ALGORITHM}
        else:
            arguments["seed"] = seed
        return getattr(tf.raw_ops, twin)(**arguments)
