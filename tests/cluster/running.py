"""Starts meshipu's processes, and networks for them. No server listens on the machine's own."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from tests.cli.runs import MESHIPU, SMALL_GPT, losses

ROOT = Path(__file__).parents[2]
STEPS = 12
TRAIN = ["train", *SMALL_GPT, f"--train_steps={STEPS}"]
REPLICAS = ["--mesh_shape=replica:2", "--layout=batch:replica"]
GRID = ["--mesh_shape=ipu:2,replica:2", "--layout=batch:replica,heads:ipu,d_ff:ipu,vocab:ipu"]
ENDLESS = "--train_steps=1000000"
# The promise to users, from a fault to the end of the run.
DEADLINE = 60

_NEW_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


def require_namespaces():
    try:
        subprocess.run([*_NEW_NETWORK, "ip", "link", "add", "type", "veth"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Network namespaces cannot be made here: {error}")


class Command:
    """`meshipu` in a process of its own, which is killed when the `with` block ends."""

    def __init__(self, *words, prefix=(), environment=(), cwd=ROOT):
        self._out, self._err = tempfile.NamedTemporaryFile(), tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *MESHIPU, *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            env=os.environ | dict(environment),
            cwd=cwd,
            process_group=0,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._out.close()
        self._err.close()

    @property
    def out(self):
        return Path(self._out.name).read_text()

    @property
    def err(self):
        return Path(self._err.name).read_text()

    @property
    def workers(self):
        """The process ids that it has announced."""
        return [int(pid) for pid in re.findall(r"is process (\d+)", self.err)]

    @property
    def children(self):
        pid = self.process.pid
        return [int(x) for x in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def until(self, condition):
        while not condition():
            assert self.process.poll() is None, self.err
            time.sleep(0.02)

    def until_step(self, folder, step):
        log = Path(folder, "metrics.jsonl")
        self.until(lambda: log.exists() and log.read_text().count("\n") >= step)

    def finish(self, status=0, timeout=None):
        assert self.process.wait(timeout) == status, self.out + self.err
        assert "Traceback" not in self.err
        return self.err


def finished(*words, status=0, **options):
    with Command(*words, **options) as command:
        return command.finish(status)


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def assert_same_curve(folder, reference, steps=STEPS):
    assert len(losses(folder)) == steps
    np.testing.assert_allclose(losses(folder), losses(reference)[:steps], rtol=0, atol=1e-4)


def tf_config(task=None, **jobs):
    named = {"task": dict(zip(("type", "index"), task))} if task else {}
    return {"TF_CONFIG": json.dumps({"cluster": jobs, **named})}


class Host:
    """A network namespace. It lasts as long as the process that holds it."""

    def __init__(self, stack, command, address):
        holder = subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        os.write(holder.stdin.fileno(), b"\n")
        assert holder.stdout.readline()
        self.pid, self.address = holder.pid, address
        assert network_of(self.pid) != network_of("self")
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--preserve-credentials",
            "--net",
        ]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True)


@contextlib.contextmanager
def two_hosts():
    """Two namespaces, whose interfaces `wire` are joined to each other and to nothing else."""
    with contextlib.ExitStack() as stack:
        near = Host(stack, _NEW_NETWORK, "192.0.2.1")
        far = Host(stack, [*near.enter, "unshare", "--net"], "192.0.2.2")
        near.ip(f"link add wire type veth peer name wire netns {far.pid}")
        for host in (near, far):
            host.ip(f"address add {host.address}/24 dev wire")
            host.ip("link set wire up")
        yield near, far


def network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")
