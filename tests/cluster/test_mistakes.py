"""What is refused before any process starts, and the small parts that need no server."""

import json
import os
import socket
import threading
import time

import pytest
import tensorflow as tf

import meshipu
from meshipu.cli.main import main
from meshipu.cluster import health
from meshipu.cluster.addresses import Address, TfConfig
from meshipu.cluster.processes import share_out
from meshipu.ir.layout import Mesh
from meshipu.models import toy
from meshipu.runtime import servers
from meshipu.runtime.devices import spread
from tests.cluster.running import tf_config

TRAIN = "train --model=toy"
PAIR = ["a:1", "b:1"]
FULL = {"chief": ["c:1"], "worker": PAIR, "evaluator": ["d:1"]}
EVALUATOR = ("evaluator", 0)


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("A launch began."))
    monkeypatch.setattr(
        "meshipu.cli.commands.worker.require_free", lambda _: pytest.fail("A port opened.")
    )


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        ("launch", {}, "Write: meshipu launch --processes=N -- train"),
        ("launch --processes=2 train", {}, "Write: meshipu launch --processes=N -- train"),
        (f"launch -- {TRAIN}", {}, "needs workers. Give --processes, --workers or TF_CONFIG"),
        (f"launch --processes=0 -- {TRAIN}", {}, "--processes=0"),
        (f"launch --proceses=2 -- {TRAIN}", {}, "Did you mean '--processes'?"),
        ("launch --processes=2 -- trian", {}, "Did you mean 'train'?"),
        ("launch --processes=2 -- train --modle=gpt", {}, "Did you mean '--model'?"),
        ("launch --processes=2 -- run absent.py", {}, "Cannot read the script"),
        ("launch --processes=2 -- worker", {}, "uses no mesh"),
        ("launch --processes=2 --max_restarts=1 -- predict", {}, "nothing to resume"),
        (f"launch --processes=2 --workers=a:1 -- {TRAIN}", {}, "drop it or --workers"),
        (f"{TRAIN} --max_restarts=1", {}, "--max_restarts needs workers"),
        (f"{TRAIN} --workers=a:1", {}, "needs --open_port. TensorFlow's server listens on every"),
        (f"{TRAIN} --workers=a", {}, "Write HOST:PORT"),
        (f"{TRAIN} --workers=a..b:1", {}, "Write HOST:PORT"),
        (f"{TRAIN} --workers=a:70000", {}, "Write HOST:PORT"),
        (f"{TRAIN} --workers=a:1,a:1", {}, "lists a:1 twice"),
        (f"{TRAIN} --workers=a:1 --controller=a:1", {}, "is a worker's address"),
        (TRAIN, tf_config(worker=PAIR), "needs --open_port"),
        (TRAIN, tf_config(worker=PAIR, ps=["c:1"]), "has the job 'ps'"),
        (TRAIN, tf_config(("worker", 1), worker=PAIR, chief=["c:1"]), "run `meshipu worker"),
        (TRAIN, tf_config(("worker", 1), worker=PAIR), "only worker 0 trains"),
        (TRAIN, tf_config(("worker", 0), worker=PAIR), "needs --open_port"),
        (TRAIN, tf_config(("chief", 0), **FULL), "needs --open_port"),
        (TRAIN, tf_config(("chief", 1), **FULL), "chief 1, and only the chief trains"),
        (TRAIN, tf_config(("chief", 0), chief=["c:1"], evaluator=["d:1"]), "job 'evaluator'"),
        (TRAIN, tf_config(("ps", 0), worker=PAIR), "has the type 'ps'"),
        (TRAIN, tf_config(("Worker", 0), worker=PAIR), "Did you mean 'worker'?"),
        (TRAIN, {"TF_CONFIG": '{"task": {"index": 1}}'}, "an index and no type"),
        ("eval --open_port", tf_config(("worker", 0), **FULL), "run `meshipu worker"),
        (f"{TRAIN} --processes=2", tf_config(("worker", 0), **FULL), "run `meshipu worker"),
        (f"{TRAIN} --open_port", tf_config(EVALUATOR, worker=PAIR), "run `meshipu eval` here"),
        (f"{TRAIN} --processes=2", tf_config(EVALUATOR, **FULL), "run `meshipu eval` here"),
        (TRAIN, tf_config(EVALUATOR, chief=["c:1"]), "run `meshipu eval` here"),
        ("launch --open_port -- run -m this", tf_config(EVALUATOR, **FULL), "only the chief"),
        ("worker", tf_config(EVALUATOR, **FULL), "Give --port"),
        (TRAIN, tf_config(worker="a:1"), "each job needs a list"),
        (TRAIN, {"TF_CONFIG": "{cluster"}, "Cannot read TF_CONFIG"),
        (TRAIN, {"TF_CONFIG": "[]"}, "Cannot read TF_CONFIG"),
        ("worker", {}, "Give --port"),
        ("worker --port=2222", {}, "opens port 2222, so it needs --open_port"),
        ("worker", tf_config(("worker", 1), worker=["a:1", "b:7"]), "opens port 7"),
        ("worker", tf_config(("worker", 2), worker=PAIR), "lists 2 workers"),
    ],
)
def test_a_mistake_is_explained(words, environment, message, monkeypatch, capsys):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_a_plain_program_does_not_ignore_tf_config(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config(worker=PAIR)["TF_CONFIG"])
    with pytest.raises(meshipu.UserError, match="meshipu launch"):
        meshipu.run_config("replica:2")


def test_an_evaluator_evaluates_alone_and_never_trains(monkeypatch, capsys, tmp_path):
    folder = f"--model_dir={tmp_path}"
    assert main([*TRAIN.split(), folder, "--train_steps=2"]) == 0
    expected = capsys.readouterr().out
    monkeypatch.setenv("TF_CONFIG", tf_config(EVALUATOR, **FULL)["TF_CONFIG"])
    estimator = meshipu.Estimator(toy.model, model_dir=tmp_path)
    held_out = toy.load(None, toy.PARAMS).split()[1]
    loss = estimator.evaluate(lambda: held_out.ordered_dataset(64).rebatch(40, True))["loss"]
    assert loss == pytest.approx(json.loads(expected)["loss"])
    with pytest.raises(meshipu.UserError, match="evaluator 0, and only the chief trains"):
        estimator.train(lambda: held_out.training_dataset(0, 8), steps=1)
    assert main(["eval", folder]) == 0
    assert capsys.readouterr().out == expected


def test_tf_config_may_have_ipv6_addresses_and_a_master(monkeypatch):
    config = tf_config(("master", 0), master=["a:1"], worker=["[2001:db8::1]:2"], ps=[])
    monkeypatch.setenv("TF_CONFIG", config["TF_CONFIG"])
    assert TfConfig.read() == ((("2001:db8::1", 2),), ("a", 1), None)
    assert str(TfConfig.read().workers[0]) == "[2001:db8::1]:2"


def test_workers_get_equal_shares_of_the_cores():
    assert share_out([0, 4, 1, 5, 2, 6, 3], 3) == [[0, 4], [1, 5], [2, 6]]
    assert share_out([3, 5], 3) == [[3], [5], [3]]


@pytest.mark.parametrize(
    ("mesh_shape", "sizes", "expected"),
    [
        ("a:5", (9, 9), ["0/0", "0/1", "1/0", "1/1", "1/2"]),
        ("a:4", (1, 2), ["0/0", "0/0", "1/0", "1/1"]),
        ("a:2", (9, 9, 9), ["0/0", "1/0"]),
        ("a:2,stage:2", (9, 9), ["0/0", "1/0", "0/1", "1/1"]),
    ],
)
def test_a_mesh_is_dealt_out_evenly(mesh_shape, sizes, expected, monkeypatch):
    workers = [
        servers.Worker("", None, "", [f"{index}/{i}" for i in range(size)])
        for index, size in enumerate(sizes)
    ]
    monkeypatch.setattr(servers, "workers", lambda: workers)
    with tf.Graph().as_default():
        assert spread(Mesh.parse(mesh_shape)) == expected


def test_another_kind_of_server_is_no_worker():
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(64)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer).start()
        assert "not a meshipu worker" in str(health.probe(Address(*listener.getsockname())))


def test_a_closed_port_means_death_only_after_an_answer(monkeypatch):
    outcomes = [ConnectionRefusedError(), None, TimeoutError(), ConnectionRefusedError()]
    monkeypatch.setattr(health, "probe", lambda _: outcomes.pop(0))
    watch = health.Watch(Address("a", 1), timeout=300, startup=300)
    while watch.problem is None:
        time.sleep(0.05)
    assert not outcomes
    assert "has died" in watch.problem
