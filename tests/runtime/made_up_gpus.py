"""Two GPUs that do not exist. Graphs are built for them, and then looked at or run on CPUs."""

import os
import re
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

from meshipu.runtime import devices


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(devices, "_count", {"GPU": 2, "CPU": 1}.get)
    tf.config.experimental.enable_tensor_float_32_execution(True)  # The xla back end clears it too.
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        yield


def as_a_session_sees(graph):
    graph._session_run_lock()
    return graph.as_graph_def()


def places(definition, op_type, name=""):
    """The devices that the ops of a type ask for, if their names hold `name`."""
    nodes = [x for x in definition.node if x.op == op_type and name in x.name and x.device]
    return {x.device.rpartition("device:")[2] for x in nodes}


def on_cpus(definition):
    """A session in which CPU:10 stands for GPU:0, and so on. Fetch from it by name."""
    with tf.Graph().as_default() as graph:
        for node in definition.node:
            node.device = re.sub("GPU:", "CPU:1", node.device)
        tf.import_graph_def(definition, name="")
    return tf.Session(graph=graph, config=tf.ConfigProto(device_count={"CPU": 12}))
