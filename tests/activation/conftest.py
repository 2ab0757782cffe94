import pytest
import tensorflow.compat.v1 as tf

import meshipu


@pytest.fixture
def active():
    with meshipu.activate():
        yield


@pytest.fixture
def graph(active):
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(0)
        yield graph
