"""Which GPUs each process gets. The device files are made up."""

import os
from unittest import mock

import pytest

from meshipu import accelerators, cores
from meshipu.cluster import supervisor
from meshipu.compat.process import prepare_process


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(numbers, visible=None):
        for name in ("ctl", "-uvm", *numbers):
            (tmp_path / f"nvidia{name}").touch()
        monkeypatch.setattr(cores, "_DEVICE_FILES", tmp_path)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return make


@pytest.mark.parametrize(
    ("numbers", "visible", "expected"),
    [
        ([], None, []),
        ([], "0,1", []),
        ([4, 11], None, ["0", "1"]),  # A container numbers its own from 0.
        ([0, 1, 2], "2, 0", ["2", "0"]),
        ([0, 1, 2], "", []),
        ([0, 1, 2], "1,-1,2", ["1"]),
        ([0, 1], "1,5", ["1"]),
        ([0], "MIG-aa,MIG-bb", ["MIG-aa", "MIG-bb"]),
    ],
)
def test_gpus_are_counted_as_cuda_does(machine, numbers, visible, expected):
    machine(numbers, visible)
    assert cores.gpus() == expected


@pytest.mark.parametrize(
    ("numbers", "visible", "expected"),
    [
        (range(5), None, ["0,1", "2,3"]),
        (range(4), "3,1", ["3", "1"]),
        (range(1), None, ["0", "0"]),
        ([], None, [None, None]),
    ],
)
def test_workers_share_out_the_gpus_and_the_controller_has_none(
    machine, numbers, visible, expected, monkeypatch, capsys
):
    machine(numbers, visible)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    start = mock.Mock(**{"return_value.poll.return_value": 0})
    monkeypatch.setattr(supervisor.processes, "start", start)
    monkeypatch.setattr(supervisor.health, "Watch", mock.Mock())
    monkeypatch.setattr(supervisor, "free_ports", lambda count: range(1, count + 1))
    launch = supervisor.Launch(["train"], 2, [], None, False, 0, 30)
    assert supervisor._Supervisor(launch)._attempt() == 0
    given = [call.kwargs["env"].get("CUDA_VISIBLE_DEVICES") for call in start.call_args_list]
    assert given == [*expected, ""]
    assert ("2 workers share 1 GPU." in capsys.readouterr().err) == (len(numbers) == 1)
    monkeypatch.setattr(accelerators, "_DRIVERS", {"gpu": "jax"})
    with mock.patch.dict(os.environ, start.call_args_list[0].kwargs["env"]):
        assert accelerators.usable() == ("gpu" if len(numbers) > 1 else None)


def test_a_prepared_process_takes_gpu_memory_as_needed_unless_told_otherwise():
    with mock.patch.dict(os.environ, TF_CUDNN_DETERMINISTIC="0"):
        del os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]
        prepare_process()
        assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
        assert os.environ["TF_CUDNN_DETERMINISTIC"] == "0"
