import pytest
import tensorflow.compat.v1 as tf


@pytest.fixture
def start():
    """Makes a new graph the default, and gives a function that opens an initialised session."""
    sessions = []

    def open_session():
        sessions.append(tf.Session())
        sessions[-1].run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        return sessions[-1]

    with tf.Graph().as_default():
        yield open_session
    for session in sessions:
        session.close()
