"""Trains one model twice: as an IPU program, and in plain TensorFlow on one device."""

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import ipu
from tests.ipu.running import compiled, configure, infeed_of


def ipu_session(ipus):
    configure(ipus)
    return tf.Session()


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def initialize(session):
    """Gives the weights values that depend only on their shapes and order."""
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    for n, variable in enumerate(tf.trainable_variables()):
        variable.load(0.3 * normal(n + 1, *variable.shape)[n], session)


def state(session):
    return session.run({variable.op.name: variable for variable in tf.global_variables()})


def train_in_loop(ipus, body, batches, carried=(), iterations=None):
    """Runs `body` once over `batches`, arrays whose rows are batches. Returns results and state."""
    with ipu_session(ipus) as session:
        queue = infeed_of(*batches)
        count = iterations or len(batches[0]) // ipus
        program = compiled(lambda: ipu.loops.repeat(count, body, list(carried), queue))
        session.run(queue.initializer)
        initialize(session)
        return session.run(program), state(session)


def train_plainly(step, batches):
    """Runs `step` on each batch in turn, without meshipu. Returns each result, and the state."""
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = [tf.placeholder(array.dtype, array.shape[1:]) for array in batches]
        with tf.variable_scope("", use_resource=True):
            fetches = step(*inputs)
        initialize(session)
        return [session.run(fetches, dict(zip(inputs, row))) for row in zip(*batches)], state(
            session
        )


def joined(batches, count):
    """Makes one large batch of each `count` batches."""
    return tuple(x.reshape(-1, count * x.shape[1], *x.shape[2:]) for x in batches)


def assert_same_state(actual, expected):
    assert expected
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-5, err_msg=name)
