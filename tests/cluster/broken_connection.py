"""A program that test_launch.py runs on one worker. Its first start cuts its own connection.

The worker goes on answering, as after a firewall has dropped its table of connections.
"""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

from meshipu.runtime import servers

(worker,), started_before = servers.workers(), Path(sys.argv[1])


def cut_once():
    if not started_before.exists():
        started_before.touch()
        time.sleep(1)  # For the step to reach the worker.
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with (
                contextlib.suppress(OSError),
                socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as connection,
            ):
                peer = connection.getpeername()
                if isinstance(peer, tuple) and worker.name.endswith(f":{peer[1]}"):
                    connection.shutdown(socket.SHUT_RDWR)
    return 1


with tf.Graph().as_default():
    batch = tf.py_func(cut_once, [], tf.int64)
    with tf.device(worker.devices[0]):
        step = tf.assign_add(tf.Variable(0, dtype=tf.int64), batch)
    with tf.train.MonitoredSession() as session:
        print([int(session.run(step, feed)) for feed in ({batch: 1}, {}, {})])
