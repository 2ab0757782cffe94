"""`meshipu launch --processes`: the same losses, no open port and no process left behind."""

import json
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from meshipu.cli.main import main
from tests.cli.runs import losses, rows, weights
from tests.cluster.running import (
    DEADLINE,
    ENDLESS,
    GRID,
    REPLICAS,
    STEPS,
    TRAIN,
    Command,
    assert_same_curve,
    finished,
    is_running,
    network_of,
)

pytestmark = [pytest.mark.usefixtures("namespaces"), pytest.mark.timeout(900)]


def launch(processes, *flags):
    return "launch", f"--processes={processes}", *flags, "--"


def test_two_processes_follow_one_in_a_network_of_their_own(one_process, tmp_path):
    with Command(*launch(2), *TRAIN, *REPLICAS, f"--model_dir={tmp_path}") as command:
        command.until(lambda: len(command.workers) == 2 and len(command.children) == 3)
        children = command.children
        for pid in children:
            assert network_of(pid) != network_of("self")
            routes = Path(f"/proc/{pid}/net/route").read_text().splitlines()[1:]
            assert all(route.startswith("lo") for route in routes)
        first, second = map(os.sched_getaffinity, command.workers)
        assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1
        assert "Running on worker 0's CPU:0, worker 1's CPU:0, with" in command.finish()
        assert json.loads(command.out)["step"] == STEPS
    assert not any(map(is_running, children))
    assert_same_curve(tmp_path, one_process)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["tensorflow", "xla"])
def test_workers_evaluate_while_they_train(tmp_path, backend):
    train = *TRAIN, "--train_steps=4", "--eval_every=2", "--eval_batches=2"
    assert main([*train, f"--model_dir={tmp_path / 'one'}"]) == 0
    flags = "--shard_state=weights", f"--backend={backend}", f"--model_dir={tmp_path / 'two'}"
    finished(*launch(2), *train, *REPLICAS, *flags)
    assert "eval_loss" in rows(tmp_path / "two")[1]
    assert rows(tmp_path / "two") == [pytest.approx(x, abs=1e-4) for x in rows(tmp_path / "one")]


@pytest.mark.full
def test_four_processes_follow_one_and_the_run_resumes_on_fewer(one_process, tmp_path):
    folder = f"--model_dir={tmp_path}"
    assert "worker 3's CPU:0" in finished(*launch(4), *TRAIN, *GRID, folder, "--train_steps=8")
    assert_same_curve(tmp_path, one_process, steps=8)
    log = finished(*launch(2), "train", folder, "--log_every=1", f"--train_steps={STEPS}")
    assert "from step 8" in log
    assert "worker 1's CPU:1" in log
    assert_same_curve(tmp_path, one_process)


@pytest.mark.full
def test_what_runs_where_on_four_workers():
    words = "run", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/cluster/on_workers.py"
    with Command(*launch(4), *words) as command:
        command.finish()
        assert re.search(r"\d+ passed", command.out)


@pytest.mark.full
def test_a_program_finds_its_neighbours_and_keeps_its_status(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    (tmp_path / "script.py").write_text("import neighbour; raise SystemExit(neighbour.STATUS)")
    log = finished(*launch(1, "--max_restarts=1"), "run", tmp_path / "script.py", status=7)
    assert "Restart" not in log


@pytest.mark.full
def test_a_killed_worker_costs_a_restart_and_nothing_else(tmp_path):
    train = *TRAIN, *REPLICAS, "--train_steps=150", "--save_every=20"
    calm, hit = tmp_path / "calm", tmp_path / "hit"
    finished(*launch(2), *train, f"--model_dir={calm}")
    with Command(*launch(2, "--max_restarts=1"), *train, f"--model_dir={hit}") as command:
        command.until_step(hit, 30)
        children = command.children
        os.kill(command.workers[1], signal.SIGKILL)
        command.until(lambda: len(command.workers) == 4 and len(command.children) == 3)
        children += command.children
        log = command.finish()
    assert re.search(r"Worker 1 at \S+ was killed by SIGKILL\. Restart 1 of 1\.", log)
    assert 20 <= int(re.search(r"Resuming gpt from step (\d+)", log)[1]) < 150
    assert not any(map(is_running, children))
    assert losses(hit) == losses(calm)
    np.testing.assert_equal(weights(hit), weights(calm))


@pytest.mark.full
def test_a_broken_connection_is_a_fault_though_a_monitored_session_would_hide_it(tmp_path):
    words = "run", "tests/cluster/broken_connection.py", tmp_path / "started"
    with Command(*launch(1, "--max_restarts=1"), *words) as command:
        log = command.finish()
        assert command.out == "[1, 2, 3]\n"
    assert "Each worker answers, but a connection has broken. Restart 1 of 1." in log


@pytest.mark.full
def test_a_stopped_worker_ends_the_run_in_time(tmp_path):
    with Command(*launch(2), *TRAIN, *REPLICAS, ENDLESS, f"--model_dir={tmp_path}") as command:
        command.until_step(tmp_path, 2)
        children = command.children
        os.kill(command.workers[1], signal.SIGSTOP)
        log = command.finish(os.EX_TEMPFAIL, DEADLINE)
    assert re.search(r"meshipu: error: Worker 1 at \S+ is hung or unreachable", log)
    assert "Worker 0" not in log.partition("meshipu: error")[2]
    assert not any(map(is_running, children))


@pytest.mark.full
def test_ctrl_c_saves_before_the_workers_go(tmp_path):
    words = *launch(2, "--max_restarts=3"), *TRAIN, *REPLICAS, ENDLESS, f"--model_dir={tmp_path}"
    with Command(*words) as command:
        command.until_step(tmp_path, 2)
        children = command.children
        os.killpg(command.process.pid, signal.SIGINT)
        assert "Restart" not in command.finish(128 + signal.SIGINT)
    assert weights(tmp_path)["global_step"] == losses(tmp_path)[-1][0]
    assert not any(map(is_running, children))


def test_nothing_outlives_a_killed_launcher(tmp_path):
    with Command(*launch(2), *TRAIN, f"--model_dir={tmp_path}") as command:
        command.until(lambda: len(command.workers) == 2 and len(command.children) == 3)
        children = command.children
        os.kill(command.workers[0], signal.SIGSTOP)
    deadline = time.monotonic() + DEADLINE
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_restarts_run_out(tmp_path):
    with Command(*launch(1), *TRAIN, "--max_restarts=1", f"--model_dir={tmp_path}") as command:
        for count in (1, 2):
            command.until(lambda: len(command.workers) == count)  # noqa: B023
            os.kill(command.workers[-1], signal.SIGKILL)
        log = command.finish(os.EX_TEMPFAIL, DEADLINE)
    assert re.search(r"error: Worker 0 at \S+ was killed by SIGKILL. --max_restarts=1 is used", log)


def test_without_a_namespace_nothing_starts():
    # The limits belong to a user namespace of the test's own, whose network is private too.
    forbid = "for x in net user; do echo 0 > /proc/sys/user/max_${x}_namespaces || exit 9; done"
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{forbid}; exec "$@"', "sh"]
    with Command(*launch(2), *TRAIN, prefix=prefix) as command:
        if command.process.wait(DEADLINE) == 9:
            pytest.skip("A namespace's limits cannot be set here.")
        log = command.finish(2)
    assert "Cannot make a private network namespace" in log
    assert "--open_port" in log
    assert "is process" not in log
