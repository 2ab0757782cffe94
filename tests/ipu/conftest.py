import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.ipu._core import system


@pytest.fixture(autouse=True)
def graph():
    """Each test gets a graph of its own, activated sessions and no configuration."""
    system.configure(None)
    with meshipu.activate(), tf.Graph().as_default() as own:
        yield own
    system.configure(None)
