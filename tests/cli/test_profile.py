import collections
import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.cli.runs import MESHIPU, losses, weights
from tests.cluster.running import require_namespaces

# Four layers that are alike, so that their stages would share functions.
LAYERS = """
import numpy as np
import meshipu
from meshipu import mtf

def load(path, params):
    x = np.random.RandomState(0).normal(size=(200, 6)).astype(np.float32)
    return meshipu.data.Examples(x, x[:, 0])

@meshipu.recipe(data=load, batch_size=12)
def model(mesh, features, labels):
    batch, width = map(mtf.Dimension, ("batch", "width"), features.shape.as_list())
    hidden = mtf.Dimension("hidden", 10)
    x = mtf.import_tf_tensor(mesh, features, [batch, width])
    for layer in range(4):
        up, down = (mtf.get_variable(mesh, f"{n}_{layer}", [width, hidden]) for n in "uv")
        y = mtf.tanh(mtf.einsum([x, up], [batch, hidden], name=f"up_{layer}"))
        x = mtf.einsum([y, down], [batch, width], name=f"down_{layer}")
    target = mtf.import_tf_tensor(mesh, labels, [batch])
    return mtf.reduce_mean(mtf.square(mtf.reduce_sum(x, reduced_dim=width) - target))
"""
TRAIN = ["train", "--model=layers.py:model", "--seed=0", "--log_every=1"]
IPU_PIPELINE = """
import numpy as np
import tensorflow.compat.v1 as tf
import meshipu
from meshipu import ipu

def load(path, params):
    x = np.random.RandomState(0).normal(size=(200, 3)).astype(np.float32)
    return meshipu.data.Examples(x, x[:, :1])

@meshipu.recipe(data=load, batch_size=12)
def model(mode, params):
    def first(x, y):
        return tf.matmul(x, tf.get_variable("u", [3, 5]), name="up"), y

    def second(x, y):
        x = tf.matmul(x, tf.get_variable("v", [5, 1]), name="down")
        return tf.reduce_mean(tf.square(x - y))

    def optimize(loss):
        optimizer = tf.train.GradientDescentOptimizer(0.01)
        return ipu.ops.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    count = params["micro_batches"]
    spec = ipu.ipu_pipeline_estimator.IPUPipelineEstimatorSpec
    if mode == "train":
        return spec(mode, [first, second], count, optimizer_function=optimize)
    return spec(mode, [first, second], count, eval_metrics_fn=lambda loss: {"loss": loss})
"""


@pytest.fixture(autouse=True)
def layers(cli):
    Path("layers.py").write_text(LAYERS)


def by_device(path):
    """Each device's events. Perfetto drops those that overlap in one row, so none may."""
    records = json.loads(Path(path).read_text())["traceEvents"]
    names = {x["pid"]: x["args"]["name"] for x in records if x["name"] == "process_name"}
    devices, rows = collections.defaultdict(list), collections.defaultdict(list)
    for event in sorted((x for x in records if x["ph"] == "X"), key=lambda x: (x["ts"], x["dur"])):
        devices[names[event["pid"]]].append(event)
        rows[event["tid"]].append(event)
    for row in rows.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(row))
    return devices


def names(events, category):
    return [event["name"] for event in events if event["cat"] == category]


def products(events):
    return [x["name"] for x in events if "MatMul" in x["args"].get("kernel", "")]


def test_each_device_shows_each_layer_by_its_own_name_and_the_run_ends_the_same(cli):
    # The traced steps are not logged, so they measure no gradient norm.
    words = [*TRAIN, "--mesh_shape=a:2", "--layout=hidden:a", "--train_steps=7", "--log_every=5"]
    assert (
        "steps 3 and 4 to traced/trace-3.json" in cli(*words, "--model_dir=traced", "--profile").err
    )
    devices = by_device("traced/trace-3.json")
    assert sorted(devices) == ["CPU:0", "CPU:1"]
    forward = [f"{name}_{layer}" for layer in range(4) for name in ("up", "down")]
    for events in devices.values():
        assert [
            x.partition("/")[0] for x in products(events) if "gradients" not in x
        ] == forward * 2
    explained = cli("explain", *words[1:], "--json").json["collectives"]
    expected = [f"{x['kind']} {x['operation']}" for x in explained]
    assert sorted(names(devices["CPU:0"], "collective")) == sorted(expected * 2) != []

    cli(*words, "--model_dir=plain")
    assert losses("traced") == losses("plain")
    np.testing.assert_equal(weights("traced"), weights("plain"))
    assert "writes no trace" in cli(*words, "--model_dir=plain", "--profile").err


def test_a_pipeline_shows_its_passes_in_the_timetables_order(cli):
    words = ["--mesh_shape=stage:2", "--micro_batches=3", "--train_steps=1", "--model_dir=run"]
    cli(*TRAIN, *words, "--profile")
    devices = by_device("run/trace-1.json")
    assert names(devices["CPU:0"], "pass") == ["F0", "F1", "B0", "F2", "B1", "B2"]
    assert [x for x in names(devices["CPU:1"], "pass") if x[0] == "F"] == ["F0", "F1", "F2"]
    passes = [(x["ts"], x["ts"] + x["dur"]) for x in devices["CPU:0"] if x["cat"] == "pass"]
    for event in devices["CPU:0"]:
        if products([event]):
            assert sum(start <= event["ts"] <= end for start, end in passes) == 1


@pytest.mark.full
def test_each_worker_has_its_own_track():
    require_namespaces()
    words = ["--mesh_shape=a:2", "--layout=batch:a", "--train_steps=1", "--model_dir=run"]
    subprocess.run([*MESHIPU, *TRAIN, *words, "--processes=2", "--profile"], check=True)
    devices = by_device("run/trace-1.json")
    for worker in range(2):
        assert products(devices[f"worker {worker}'s CPU:0"])[0].startswith("up_0")


def test_an_ipu_pipeline_shows_its_own_op_names_on_each_shard(cli):
    Path("pipe.py").write_text(IPU_PIPELINE)
    words = ["--mesh_shape=ipu:2", "--micro_batches=4", "--train_steps=4", "--model_dir=run"]
    cli("train", "--model=pipe.py:model", *words, "--seed=0", "--profile")
    devices = by_device("run/trace-3.json")
    for device, name in (("CPU:0", "up"), ("CPU:1", "down")):
        forward = [x for x in products(devices[device]) if "grad" not in x]
        assert [x.rpartition("/")[2] for x in forward] == [name] * 8
        assert names(devices[device], "pass").count("F3") == 2
