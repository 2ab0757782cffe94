"""A program that names a TPU, where one seems to be attached. The chips are CPU devices."""

from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint
from meshipu.backends import choice
from meshipu.compat import tpu
from tests.activation.test_tpu import adder, api, estimator, numbers
from tests.buckets import new_bucket
from tests.estimator import toy

NAME = "a-made-up-name"


@pytest.fixture(autouse=True)
def stock_resolver(active, monkeypatch):
    """Takes the place of all code that could look a TPU up, or open a session on one."""
    stock = tf.Session.__init__

    def open_here(session, target="", graph=None, config=None):
        assert not target and not (config and config.HasField("cluster_def"))
        stock(session, target, graph, config)

    monkeypatch.setattr(tf.Session, "__init__", open_here)
    monkeypatch.setattr(choice, "accelerator", lambda: "tpu")
    monkeypatch.setattr(choice, "_chosen", [None])
    with mock.patch.object(tpu.Resolver, "__init__", return_value=None) as initialize:
        yield initialize


def another_resolver():
    members = tf.train.ClusterSpec({"worker": [NAME]})
    return tf.distribute.cluster_resolver.SimpleClusterResolver(members, NAME)


NAMINGS = {
    "a resolver": lambda: {"cluster": tpu.Resolver(tpu=[NAME], zone="zone")},
    "a local resolver": lambda: {"cluster": tpu.Resolver("local")},
    "another resolver": lambda: {"cluster": another_resolver()},
    "an address": lambda: {"master": NAME},
    "local": lambda: {"master": "local"},
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_xla_back_end_runs_it_and_nothing_is_looked_up(naming, stock_resolver, caplog):
    graphs = []

    def model_fn(features, labels, mode, params):
        assert params["use_tpu"]
        graphs.append(tf.get_default_graph())
        return adder(features, labels, mode, params)

    caplog.set_level("INFO", "meshipu")
    trained = estimator(new_bucket(), model_fn, **NAMINGS[naming]()).train(numbers, steps=5)
    assert trained.evaluate(numbers, steps=1)["mean"] == 15 + 1
    assert checkpoint.read_record(trained.model_dir).data_position == 5
    assert "with the xla back end" in caplog.text
    assert caplog.text.count("is not looked up") == ("local" not in naming)
    assert "CPUs run it" not in caplog.text
    assert not stock_resolver.called
    assert not [op for graph in graphs for op in graph.get_operations() if "TPU" in op.type]


def test_a_named_model_trains_with_use_tpu(tmp_path):
    resolver = tpu.Resolver(NAME)
    assert resolver and resolver.get_master() == ""
    config = api.RunConfig(api.TPUConfig(3, num_shards=4), cluster=resolver)
    model_fn = meshipu.model_fn(toy.model, toy.MESH, toy.RULES)
    trained = api.TPUEstimator(model_fn, str(tmp_path), config, train_batch_size=toy.BATCH)
    trained.train(toy.train_input, steps=7)
    toy.assert_trained(tmp_path, 7)
    assert config.cluster is resolver


def test_a_model_without_a_mesh_is_told_that_it_runs_on_the_cpus(tmp_path, caplog):
    def model_fn(features, mode, params):
        step = tf.assign_add(tf.train.get_global_step(), 1)
        return api.TPUEstimatorSpec(mode, loss=features[0], train_op=step)

    estimator(tmp_path, model_fn, master=NAME).train(numbers, steps=1)
    assert "so the CPUs run it" in caplog.text


@pytest.mark.parametrize(
    ("found", "backend", "is_taken", "reason"),
    [
        ("gpu", "xla", False, "this host has none"),
        ("tpu", "tensorflow", False, "only the xla back end"),
        ("tpu", None, True, "TensorFlow has taken it"),
    ],
)
def test_otherwise_stock_runs_it(found, backend, is_taken, reason, monkeypatch, caplog):
    monkeypatch.setattr(choice, "accelerator", lambda: found)
    monkeypatch.setattr(tpu, "is_driven_by_tensorflow", lambda: is_taken)
    config = api.RunConfig(master=NAME)
    with (
        choice.choosing(backend),
        mock.patch.object(api.TPUEstimator, "__init__", return_value=None) as initialize,
    ):
        assert type(tpu.Resolver(NAME)) is tpu.Resolver
        api.TPUEstimator(adder, config=config, train_batch_size=8)
    given = initialize.call_args.kwargs
    assert (given["model_fn"], given["config"], given["use_tpu"]) == (adder, config, True)
    assert caplog.text.count(reason) == 2


def test_xla_is_refused_where_tensorflow_has_the_chips(monkeypatch, stock_resolver):
    monkeypatch.setattr(tpu, "is_driven_by_tensorflow", lambda: True)
    with choice.choosing("xla"), pytest.raises(meshipu.UserError, match="tensorflow-tpu"):
        tpu.Resolver(NAME)
    assert not stock_resolver.called
