"""The xla back end on workers, whose JAX processes meet through `jax.distributed`."""

import contextlib
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from meshipu.cli.main import main
from tests.cli.runs import losses, weights
from tests.cluster.running import (
    DEADLINE,
    ENDLESS,
    GRID,
    REPLICAS,
    TRAIN,
    Command,
    assert_same_curve,
    finished,
    is_running,
    network_of,
    two_hosts,
)

pytestmark = [pytest.mark.usefixtures("namespaces"), pytest.mark.timeout(900)]

XLA = *TRAIN, "--backend=xla"
STAGES = ["--mesh_shape=stage:2", "--micro_batches=3"]


def hosts_of(workers):
    """The JAX process of each worker."""
    children = (x for pid in workers for x in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(pid) for path in children for pid in path.read_text().split()]


@pytest.mark.parametrize(
    ("mesh", "share"),
    [(STAGES, 0.004), pytest.param([*GRID, "--shard_state=weights"], 0.3, marks=pytest.mark.full)],
    ids=["stages", "sharded"],
)
def test_two_processes_follow_one_and_each_saves_its_own_slices(one_process, tmp_path, mesh, share):
    folder = f"--model_dir={tmp_path}"
    with Command(*XLA, *mesh, "--processes=2", folder, "--train_steps=8") as command:
        command.until_step(tmp_path, 1)
        hosts = hosts_of(command.workers)
        assert {network_of(x) for x in hosts} == {network_of(command.workers[0])}
        assert re.search(r"worker 1's CPU:\d, with the xla back end", command.finish())
        assert command.out.startswith('{"step": 8')
    assert len(hosts) == 2
    # The controller writes the step. With one layer, the second stage has only the final norm.
    _, less, more = sorted(x.stat().st_size for x in tmp_path.glob("model.ckpt-8.data-*"))
    assert less > share * (less + more)
    assert tf.train.load_variable(str(tmp_path), "embedding").shape == (256, 24)
    assert main(["train", folder, "--log_every=1", "--train_steps=12", "--mesh_shape=all:1"]) == 0
    assert_same_curve(tmp_path, one_process)
    assert not any(map(is_running, hosts))


@pytest.mark.full
def test_a_lost_worker_or_host_costs_a_restart_and_nothing_else(tmp_path):
    train = *XLA, *REPLICAS, "--processes=2", "--train_steps=200", "--save_every=20"
    calm, hit = tmp_path / "calm", tmp_path / "hit"
    finished(*train, f"--model_dir={calm}")
    with Command(*train, "--max_restarts=2", f"--model_dir={hit}") as command:
        command.until_step(hit, 30)
        hosts = hosts_of(command.workers)
        os.kill(command.workers[1], signal.SIGKILL)
        command.until_step(hit, 90)
        hosts += hosts_of(command.workers[2:])
        os.kill(hosts[-1], signal.SIGKILL)
        log = command.finish()
    assert re.search(r"Worker 1 at \S+ was killed by SIGKILL\. Restart 1 of 2\.", log)
    assert "Restart 2 of 2" in log
    assert not any(map(is_running, hosts))
    assert losses(hit) == losses(calm)
    np.testing.assert_equal(weights(hit), weights(calm))


@pytest.mark.full
def test_workers_on_two_hosts_outlast_a_failed_run(one_process, tmp_path):
    words = *XLA, *REPLICAS, "--workers=192.0.2.1:2222,192.0.2.2:2222", "--open_port"
    with two_hosts() as hosts, contextlib.ExitStack() as stack:

        def serve(host):
            worker = Command("worker", "--open_port", "--port=2222", prefix=host.enter)
            stack.enter_context(worker).until(lambda: "Serving" in worker.err)
            return worker

        first, second = map(serve, hosts)
        failed = tmp_path / "failed"
        with Command(*words, ENDLESS, f"--model_dir={failed}", prefix=hosts[0].enter) as command:
            command.until_step(failed, 2)
            second.process.kill()
            assert "Worker 1 at 192.0.2.2:2222 has died" in command.finish(os.EX_TEMPFAIL, DEADLINE)
        first.until(lambda: not hosts_of([first.process.pid]))
        serve(hosts[1])
        finished(*words, f"--model_dir={tmp_path / 'next'}", prefix=hosts[0].enter)
    assert_same_curve(tmp_path / "next", one_process)
