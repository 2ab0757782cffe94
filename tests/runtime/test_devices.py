import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.ir.layout import Mesh
from meshipu.runtime import devices

MESH = Mesh.parse("a:2,b:2")


def assigned(named=None, config=None):
    with tf.Graph().as_default():
        return [
            name.rpartition("device:")[2] for name in devices.assign_devices(MESH, named, config)
        ]


def test_the_helper_gives_a_device_each(caplog):
    config = meshipu.session_config("a:2,b:2")
    assert assigned(config=config) == assigned([""] * 4, config) == [f"CPU:{i}" for i in range(4)]
    assert "folded" not in caplog.text


@pytest.mark.parametrize(
    ("named", "config", "expected"),
    [
        (None, tf.ConfigProto(), [0, 0, 0, 0]),
        (None, tf.ConfigProto(device_count={"CPU": 3}), [0, 0, 1, 2]),
        (["cpu:0"], None, [0, 0, 0, 0]),
        (["/cpu:0", "/device:CPU:1"], None, [0, 0, 1, 1]),
    ],
)
def test_a_larger_mesh_is_folded_and_says_so(named, config, expected, caplog):
    assert assigned(named, config) == [f"CPU:{i}" for i in expected]
    assert "4 devices and is folded onto CPU:0" in caplog.text
    assert ("leave the names out" if named else "meshipu.run_config") in caplog.text


def test_visible_gpus_are_preferred(monkeypatch):
    monkeypatch.setattr(devices, "_count", {"GPU": 2, "CPU": 1}.get)
    assert assigned(config=meshipu.session_config("a:4")) == ["GPU:0", "GPU:0", "GPU:1", "GPU:1"]
    assert assigned(config=tf.ConfigProto(device_count={"GPU": 0})) == ["CPU:0"] * 4


@pytest.mark.parametrize(
    ("named", "config", "message"),
    [
        (["gpu:7"], None, "needs GPU:7, but there is only CPU:0"),
        (["cpu:0", "cpu:1"], tf.ConfigProto(), "needs CPU:1"),
        (["cpu:0"] * 5, None, "has 4 devices, but 5 are named"),
        ("cpu:0", None, "as a list of names"),
        (["first one"], None, "Cannot read the device name 'first one'"),
    ],
)
def test_wrong_devices_are_refused(named, config, message):
    with pytest.raises(meshipu.LayoutError, match=message):
        assigned(named, config)
