"""`meshipu worker` on two hosts, which are network namespaces joined by one link."""

import contextlib
import os
import re

import pytest

from tests.cli.runs import losses
from tests.cluster.running import (
    DEADLINE,
    ENDLESS,
    GRID,
    REPLICAS,
    TRAIN,
    Command,
    assert_same_curve,
    finished,
    network_of,
    tf_config,
    two_hosts,
)

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

WORKERS = ["192.0.2.1:2222", "192.0.2.2:2222"]


@pytest.fixture(scope="module")
def hosts(namespaces):
    with two_hosts() as pair:
        yield pair


@pytest.fixture(scope="module")
def workers(hosts):
    """One on each host. They serve every test in turn, whatever became of the run before."""
    with contextlib.ExitStack() as stack:
        started = []
        for index, host in enumerate(hosts):
            environment = tf_config(("worker", index), worker=WORKERS)
            worker = Command("worker", "--open_port", prefix=host.enter, environment=environment)
            started.append(stack.enter_context(worker))
        for worker in started:
            worker.until(lambda: "Serving on port 2222" in worker.err)  # noqa: B023
        yield started


@contextlib.contextmanager
def extra_worker(prefix, **options):
    with Command("worker", "--open_port", "--port=2223", prefix=prefix, **options) as worker:
        worker.until(lambda: "Serving" in worker.err)
        yield "--workers=192.0.2.1:2222,192.0.2.2:2223"


def test_two_hosts_follow_one_process(hosts, workers, one_process, tmp_path):
    assert len({network_of(x) for x in ("self", *(w.process.pid for w in workers))}) == 3
    environment = tf_config(("chief", 0), chief=["192.0.2.1:2000"], worker=WORKERS)
    # The workers were started in another folder.
    words = *TRAIN, *GRID, "--model_dir=run", "--open_port"
    log = finished(*words, prefix=hosts[0].enter, environment=environment, cwd=tmp_path)
    assert "worker 1's CPU:1" in log
    assert_same_curve(tmp_path / "run", one_process)


def test_a_second_run_leaves_the_workers_to_the_first(hosts, workers, tmp_path):
    words = *TRAIN, *REPLICAS, f"--workers={','.join(WORKERS)}", "--open_port"
    folder = tmp_path / "first"
    with Command(*words, ENDLESS, f"--model_dir={folder}", prefix=hosts[0].enter) as first:
        first.until_step(folder, 2)
        log = finished(*words, f"--model_dir={tmp_path / 'next'}", prefix=hosts[1].enter, status=2)
        assert "Worker 0 at 192.0.2.1:2222 serves the run whose controller is at 192.0.2.1:" in log
        first.until_step(folder, len(losses(folder)) + 20)


def test_a_link_set_down_ends_the_run_in_time_and_it_resumes_on_one_host(
    hosts, workers, one_process, tmp_path
):
    near, far = hosts
    folder = tmp_path / "run"
    words = *TRAIN, *REPLICAS, f"--model_dir={folder}", "--open_port"
    flags = f"--workers={','.join(WORKERS)}", ENDLESS, "--save_every=4"
    with Command(*words, *flags, prefix=near.enter) as command:
        command.until_step(folder, 5)
        far.ip("link set wire down")
        try:
            log = command.finish(os.EX_TEMPFAIL, DEADLINE)
        finally:
            far.ip("link set wire up")
    assert "meshipu: error: Worker 1 at 192.0.2.2:2222 is hung or unreachable" in log
    assert "Worker 0" not in log
    log = finished(*words, f"--workers={WORKERS[0]}", "--train_steps=30", prefix=near.enter)
    assert int(re.search(r"Resuming gpt from step (\d+)", log)[1]) >= 4
    assert [step for step, _ in losses(folder)] == list(range(1, 31))
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[: len(losses(one_process))]))
    assert_same_curve(tmp_path, one_process)


def test_a_break_between_two_workers_alone_ends_the_run_in_time(hosts, workers, tmp_path):
    near, far = hosts
    near.ip("address add 192.0.2.3/24 dev wire")
    flags = "--workers=192.0.2.3:2222,192.0.2.2:2222", "--controller=192.0.2.1:2001", "--open_port"
    words = *TRAIN, *REPLICAS, ENDLESS, f"--model_dir={tmp_path}", *flags
    with Command(*words, prefix=near.enter) as command:
        command.until_step(tmp_path, 2)
        far.ip("route add blackhole 192.0.2.3/32")
        log = command.finish(os.EX_TEMPFAIL, DEADLINE)
    assert "Worker 0 at 192.0.2.3:2222 is unreachable from worker 1 at 192.0.2.2:2222." in log


def test_a_worker_of_another_version_is_refused(hosts, workers, tmp_path):
    installed = tmp_path / "meshipu-9.9.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: meshipu\nVersion: 9.9\n")
    with extra_worker(hosts[1].enter, cwd=tmp_path) as flag:
        words = *TRAIN, *REPLICAS, f"--model_dir={tmp_path / 'run'}", "--open_port", flag
        log = finished(*words, "--max_restarts=2", prefix=hosts[0].enter, status=2)
    assert "Worker 1 at 192.0.2.2:2223 has meshipu 9.9, but the controller has meshipu 0." in log
    assert not (tmp_path / "run").exists()


def test_a_folder_that_a_worker_cannot_see_is_refused(hosts, workers, tmp_path):
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    with extra_worker([*hosts[1].enter, *hide]) as flag:
        words = *TRAIN, *REPLICAS, f"--model_dir={tmp_path}", "--open_port", flag
        log = finished(*words, prefix=hosts[0].enter, status=2)
    assert f"Worker 1 at 192.0.2.2:2223 cannot see what is in '{tmp_path}'" in log


def test_a_worker_that_never_comes_up_is_named(hosts, workers, tmp_path):
    flags = "--workers=192.0.2.1:2222,192.0.2.2:2999", "--open_port", "--worker_timeout=5"
    words = *TRAIN, f"--model_dir={tmp_path}", *flags
    log = finished(*words, prefix=hosts[0].enter, status=os.EX_TEMPFAIL)
    assert "Worker 1 at 192.0.2.2:2999 did not come up within 5 seconds (connection refused)" in log


def test_a_taken_port_is_refused(hosts, workers):
    log = finished("worker", "--open_port", "--port=2222", prefix=hosts[0].enter, status=2)
    assert "Cannot listen on port 2222" in log


@pytest.mark.parametrize("flags", [[], ["--open_port"]])
def test_only_the_flag_puts_a_launch_on_its_hosts_network(hosts, flags, tmp_path):
    words = "launch", "--processes=1", *flags, "--", *TRAIN, f"--model_dir={tmp_path}"
    with Command(*words, prefix=hosts[0].enter) as command:
        command.until(lambda: command.workers)
        assert (network_of(command.workers[0]) == network_of(hosts[0].pid)) == bool(flags)
