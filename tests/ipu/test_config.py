import copy
import importlib
import json
import pickle

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu import utils
from meshipu.ipu._core import system
from meshipu.ipu.config import IPUConfig


@pytest.mark.parametrize("name", sorted(set(ipu.__all__) - {"outlined_function"}))
def test_every_import_path_gives_one_module(name):
    module = getattr(ipu, name)
    assert importlib.import_module(f"meshipu.ipu.{name}") is module
    parent, _, leaf = module.__name__.rpartition(".")
    assert getattr(importlib.import_module(parent), leaf) is module


@pytest.mark.parametrize(
    ("option", "value", "ipus"),
    [
        ("auto_select_ipus", np.int64(4), (4,)),
        ("auto_select_ipus", [2, 1], (2, 1)),
        ("auto_select_ipus", [], (1,)),
        ("select_ipus", [8, 0, 3], (1, 1, 1)),
        ("select_ipus", 0, (1,)),
    ],
)
def test_both_generations_select_the_same_devices(option, value, ipus):
    config = IPUConfig()
    setattr(config, option, value)
    config.allow_recompute = True
    config.configure_ipu_system()
    assert system.current() == system.System(ipus, allow_recompute=True)
    options = getattr(utils, option)(utils.create_ipu_config(profiling=True), value)
    for setter in (name for name in utils.__all__ if name.startswith("set_")):
        assert getattr(utils, setter)(options) is options
    utils.configure_ipu_system(options)
    assert system.current() == system.System(ipus, allow_recompute=True, legacy=True)
    assert utils.get_num_of_ipus_in_device(f"/device:IPU:{len(ipus) - 1}") == ipus[-1]


def test_hardware_options_are_kept_apart_and_change_nothing():
    config = IPUConfig()
    config.floating_point_behaviour.esr = True
    config.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour.from_bool(False)
    config.device_connection.type = utils.DeviceConnectionType.ON_DEMAND
    config.io_tiles.available_memory_proportion = 1
    config.convolutions.poplar_options["partialsType"] = "half"
    for duplicate in copy.deepcopy(config), pickle.loads(pickle.dumps(config)):
        assert repr(duplicate) == repr(config)
        assert ipu.config.system_of(duplicate) == system.System()
    assert config.pooling.poplar_options == IPUConfig().convolutions.poplar_options == {}


def test_only_a_different_configuration_warns(caplog):
    config = IPUConfig()
    config.configure_ipu_system()
    config.configure_ipu_system()
    assert not caplog.records
    config.auto_select_ipus = 2
    with pytest.raises(ValueError, match="already been configured"):
        utils.configure_ipu_system(config, reset_configuration=False)
    assert system.current().ipus == (1,)
    config.configure_ipu_system()
    assert "Replacing" in caplog.text
    assert system.current().ipus == (2,)
    ipu.config.reset_ipu_configuration()
    assert not system.is_configured()


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("c.auto_select_ipu = 1", ValueError, "not a valid attribute.*mean 'auto_select_ipus'"),
        ("c.matmuls.options", ValueError, "'matmuls.options' is not a valid attribute"),
        ("c.allow_recompute = 'yes'", TypeError, "but it must be of type bool"),
        ("c.auto_select_ipus = [1.5]", TypeError, "but it must be of type int"),
        ("c.norms = 1", ValueError, "is a category and cannot be assigned to"),
        ("c.auto_select_ipus = 0", ValueError, "at least 1"),
        ("c.select_ipus = [1, 1]", ValueError, "ids, not counts"),
        ("c.select_ipus = c.auto_select_ipus = 1", ValueError, "Only one of"),
        ("c.norms.experimental.distributed_batch_norm_replica_group_size = 2", ValueError, "share"),
        ("c.experimental.multi_replica_distribution.process_count = 2", ValueError, "one process"),
        ("c = u.set_norm_options(u.create_ipu_config(), False, 2)", ValueError, "share"),
        ("u.auto_select_ipus(u.select_ipus(u.create_ipu_config(), 0), 1)", ValueError, "already"),
        ("c = {}", TypeError, "must be an IpuOptions instance"),
        ("u.set_matmul_options(c)", TypeError, "must be an IpuOptions instance"),
        ("u.reset_ipu_seed(1, '/device:CPU:0')", ValueError, "not an IPU device"),
    ],
)
def test_mistakes_configure_nothing(statement, error, message):
    with pytest.raises(error, match=message):
        exec(f"{statement}\nu.configure_ipu_system(c)", {"c": IPUConfig(), "u": utils})
    assert not system.is_configured()


def test_profiling_finds_no_events():
    with tf.Session() as session:
        summary = ipu.summary_ops.ipu_compile_summary("report", [tf.no_op()])
        events, summary = session.run([ipu.gen_ipu_ops.ipu_event_trace(), summary])
    assert events.shape == (0,)
    assert utils.extract_all_strings_from_event_trace(events) == ""
    assert tf.Summary.FromString(summary).value[0].tag == "report"


@pytest.mark.parametrize(("wanted", "read"), [(3, 3), (9, 5)])
def test_the_dataset_benchmark_counts_what_it_reads(wanted, read):
    with tf.Session() as session:
        rows = {"x": np.zeros([5, 7], np.float16), "text": ["abc"] * 5}
        dataset = tf.data.Dataset.from_tensor_slices(rows)
        report = ipu.dataset_benchmark.dataset_benchmark(dataset, 2, wanted, apply_options=False)
        first, second = json.loads(session.run(report)[0])["epochs"]
    for epoch in first, second:
        assert (epoch["elements_processed"], epoch["total_bytes_processed"]) == (read, read * 17)
        assert epoch["bandwidth"] == pytest.approx(17e-9 * epoch["elements_per_second"])
