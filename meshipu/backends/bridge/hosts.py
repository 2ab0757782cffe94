"""The XLA hosts of this process's meshes: its own, or else one beside each worker."""

import functools
import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.cluster import health
from meshipu.cluster.addresses import LOOPBACK, Address
from meshipu.compat.internals.servers import offer_python_op
from meshipu.ir.layout import Part
from meshipu.runtime import servers
from meshipu.runtime.functions import Tensor

# How an error's text begins if a host's process has ended, or cannot reach another.
LOST = "XLA's process on a worker has ended"
_IN_GRAPH, _DIRECT = "meshipu_xla_variable", "meshipu_xla_call"
_METHODS = ("put", "get", "has")
_PROBE_SECONDS = 1

# Numbers sessions, variables and steps alike.
new_number = itertools.count(1).__next__
# What the workers' hosts have yet to be told to forget.
_forgotten: list[int] = []
# Hosts that took two steps in different orders would wait for each other.
_turn = threading.Lock()


def call(method: str, *arguments: Any) -> list[Any]:
    """Calls a method of every host, and returns their answers."""
    if not servers.workers():
        return [_own_host()(method, *arguments)]
    return call_each(method, [arguments] * len(servers.workers()))


def call_each(method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
    """The same with arguments of their own, for as many workers as there are arguments."""
    with _turn:
        pending = [_pool().submit(x, method, own) for x, own in zip(_lines(), arguments)]
        # The others may wait forever for one that has failed.
        for done in futures.wait(pending, return_when=futures.FIRST_EXCEPTION).done:
            done.result()
    return [each.result() for each in pending]


def forget(number: int) -> None:
    """It may be called while garbage is collected, so workers hear of it only in `make_room`."""
    if servers.workers():
        _forgotten.append(number)
    else:
        _own_host()("forget", number)


def make_room() -> None:
    """Call it before each run."""
    if _forgotten:
        with _turn:
            numbers = [_forgotten.pop() for _ in range(len(_forgotten))]
        call("forget", *numbers)


def variable_op(
    method: str, device: str, session: Tensor, number: int, part: Part = (), *entries: Tensor
) -> Tensor:
    """An op that calls `put`, `get` or `has` on the host beside a device. It gives bytes."""
    with tf.device(device):
        request = tf.constant([_METHODS.index(method), number, *part], tf.int64)
        inputs = [session, request, *entries]
        return tf.raw_ops.PyFunc(input=inputs, token=_IN_GRAPH, Tout=[tf.uint8], name=method)[0]


def from_bytes(data: Tensor, shape: Sequence[int], dtype: Any) -> Tensor:
    if dtype.size == 1:
        data = tf.reshape(data, shape)
        return tf.cast(data, dtype) if dtype == tf.bool else tf.bitcast(data, dtype)
    return tf.bitcast(tf.reshape(data, [*shape, dtype.size]), dtype)


def serve() -> None:
    """Has this worker answer a controller's calls, from a new process for each run."""
    child: _Child | None = None

    def host(method: str, *arguments: Any) -> Any:
        nonlocal child
        if method == "start":
            if child:
                child.end()
            child = _Child()
            threading.Thread(target=child.end_with, args=arguments, daemon=True).start()
            return child("free_port")
        assert child, "A controller starts the hosts first."
        return child(method, *arguments)

    def answer(request: np.ndarray) -> np.ndarray:
        return np.frombuffer(pickle.dumps(host(*pickle.loads(request.data))), np.uint8)

    offer_python_op(_DIRECT, answer)
    offer_python_op(_IN_GRAPH, functools.partial(_on_variable, host))


def join(cpu_devices: int) -> list[Any]:
    """Starts a host beside each worker, and has them meet. Returns what `Host.devices` does."""
    workers = servers.workers()
    port, *_ = call("start", servers.controller())
    first = workers[0].address._replace(port=port)
    # The first worker has opened a port on every interface already, unless it is a local one.
    listen = str(first) if first.host == LOOPBACK else f"[::]:{port}"
    hosts = [worker.address.host for worker in workers]
    arguments = [(str(first), listen, hosts, i, cpu_devices) for i in range(len(workers))]
    return call_each("join", arguments)


@functools.cache
def _own_host() -> Callable[..., Any]:
    from meshipu.backends.xla.host import Host

    own = Host()

    def host(method: str, *arguments: Any) -> Any:
        return getattr(own, method)(*arguments)

    offer_python_op(_IN_GRAPH, functools.partial(_on_variable, host))
    return host


def _on_variable(
    host: Callable[..., Any], session: np.ndarray, request: np.ndarray, *entries: np.ndarray
) -> np.ndarray:
    code, number, *part = request.tolist()
    method = _METHODS[code]
    details = () if method == "has" else (tuple(part), *entries)
    answer = host(method, int(session), number, *details)
    return np.ravel(False if answer is None else answer).view(np.uint8)


@functools.cache
def _pool() -> futures.Executor:
    return futures.ThreadPoolExecutor(len(servers.workers()))


@functools.cache
def _lines() -> list[Callable[[str, Sequence[Any]], Any]]:
    """A session with each worker alone, which a run of the whole cluster can use from inside."""
    with tf.Graph().as_default() as graph, tf.device("CPU:0"):
        request = tf.placeholder(tf.uint8)
        (answer,) = tf.raw_ops.PyFunc(input=[request], token=_DIRECT, Tout=[tf.uint8])

    def ask(session: Any, method: str, arguments: Sequence[Any]) -> Any:
        data = np.frombuffer(pickle.dumps((method, *arguments)), np.uint8)
        return pickle.loads(session.run(answer, {request: data}).data)

    sessions = (tf.Session(f"grpc://{worker.address}", graph) for worker in servers.workers())
    return [functools.partial(ask, session) for session in sessions]


class _Child:
    """A `backends.xla.server`."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "meshipu.backends.xla.server", str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # Gloo reports each connection there.
                pass_fds=[theirs.fileno()],
                # It talks only to the cluster, and a proxy would stall that.
                env={k: x for k, x in os.environ.items() if not k.lower().endswith("_proxy")},
            )
        self._connection, self._lock = Connection(ours.detach()), threading.Lock()

    def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                self._connection.send((method, arguments))
                has_worked, answer = self._connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"{LOST} with status {self._process.wait()}") from None
        if not has_worked:
            raise RuntimeError(answer)
        return answer

    def end(self) -> None:
        self._process.kill()
        self._process.wait()

    def end_with(self, controller: Address) -> None:
        """Frees its devices and its ports once the run is over. One that is suspended is not."""
        while self._process.poll() is None:
            if isinstance(health.probe(controller), ConnectionRefusedError):
                self.end()
            time.sleep(_PROBE_SECONDS)
        self._process.communicate()
