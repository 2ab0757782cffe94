"""Which GPUs each process gets. The device files are made up."""

import pytest

from meshipu import cores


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
