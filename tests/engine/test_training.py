import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.passes import fusible
from tests.engine.network import IMAGES, WEIGHTS, network, reference, session, traced

TWO_BY_TWO = ("replica:2,ipu:2", "batch:replica,hidden:ipu")


def assert_weights(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (("", ""), {}),
        (("replica:2", "batch:replica"), {}),
        (("ipu:3", "hidden:ipu"), {}),
        (("replica:3", "batch:replica"), {"transport": "ring"}),
        (TWO_BY_TWO, {}),
        (TWO_BY_TWO, {"transport": "ring"}),
        (TWO_BY_TWO, {"folded": True, "transport": "ring"}),
    ],
)
def test_losses_equal_plain_tensorflow(layout, options, compiled, monkeypatch):
    if compiled:
        monkeypatch.setattr(fusible, "LARGE", 1)
    losses, weights = reference(4)
    with network(*layout, **options) as net:
        train, (loss,) = net.lowering.train_step(net.updates, [net.loss])
        with session(net.config) as opened:
            actual = [opened.run([train, loss], net.feed(step))[1] for step in range(4)]
            np.testing.assert_allclose(actual, losses, rtol=1e-5)
            assert_weights(opened.run(net.weights), weights)
        functions = tf.get_default_graph().as_graph_def().library.function
        assert any("_XlaMustCompile" in function.attr for function in functions) == compiled


def test_each_device_multiplies_only_its_own_slices():
    with network(*TWO_BY_TWO) as net, session(net.config) as opened:
        ran = traced(opened, net.lowering.train_step(net.updates)[0], net.feed(0))
    shapes = collections.defaultdict(list)
    for device, op, node in ran:
        if "MatMul" in op:
            shapes[device].append(
                tuple(d.size for d in node.output[0].tensor_description.shape.dim)
            )
    expected = [(6, 5), (6, 9), (6, 9), (7, 9), (9, 5)]
    assert {device: sorted(found) for device, found in shapes.items()} == {
        f"CPU:{i}": expected for i in range(4)
    }


@pytest.mark.parametrize(("transport", "ring_ops"), [("auto", 0), ("ring", 1)])
def test_data_parallelism_reduces_all_gradients_in_one_bucket(transport, ring_ops):
    with network("replica:3", "batch:replica", transport=transport) as net:
        (bucket,) = net.lowering.collectives(*net.updates)
        assert bucket[:4] == ("all_reduce", ("replica",), 2, sum(w.nbytes for w in WEIGHTS))
        train, _ = net.lowering.train_step(net.updates)
        with session(net.config) as opened:
            ran = traced(opened, train, net.feed(0))
    rings = collections.Counter(device for device, op, _ in ran if op == "CollectiveReduceV2")
    assert [rings[f"CPU:{i}"] for i in range(3)] == [ring_ops] * 3
    calls = [node.node_name for _, op, node in ran if op == "StatefulPartitionedCall"]
    assert sum(name.endswith("all_reduce/sum") for name in calls) == 1 - ring_ops


def test_model_parallelism_reduces_the_logits_and_no_gradient():
    with network("ipu:2", "hidden:ipu") as net:
        assert [c[:4] for c in net.lowering.collectives(*net.updates)] == [
            ("all_reduce", ("ipu",), 1, 12 * 5 * 4)
        ]


def test_the_program_does_not_grow_with_the_mesh():
    def traced_ops(replicas):
        with network(f"replica:{replicas}", "batch:replica") as net:
            net.lowering.train_step(net.updates)
            functions = tf.get_default_graph().as_graph_def().library.function
        return sum(len(f.node_def) for f in functions if "_function_" in f.signature.name)

    assert traced_ops(6) == traced_ops(2) > 0


@pytest.mark.parametrize("transport", ["auto", "ring"])
@pytest.mark.parametrize("compiled", [False, True])
def test_any_subset_may_be_fetched(transport, compiled, monkeypatch):
    if compiled:
        monkeypatch.setattr(fusible, "LARGE", 1)
    (expected_loss,), _ = reference(1)
    hidden = np.tanh(IMAGES[0] @ WEIGHTS[0])
    with network(*TWO_BY_TWO, transport=transport) as net, session(net.config) as opened:
        net.lowering.train_step(net.updates)
        export, no_labels = net.lowering.export_to_tf_tensor, {net.images: IMAGES[0]}
        np.testing.assert_allclose(opened.run(export(net.loss), net.feed(0)), expected_loss, 1e-5)
        np.testing.assert_allclose(opened.run(export(net.hidden), no_labels), hidden, atol=1e-5)
        logits = hidden @ WEIGHTS[1]
        np.testing.assert_allclose(opened.run(export(net.logits), no_labels), logits, atol=1e-5)
        last_device = net.lowering.tensors[net.logits].tensor_list[3]
        np.testing.assert_allclose(opened.run(last_device, no_labels), logits[6:], atol=1e-5)
        for actual, initial in zip(opened.run(net.weights), WEIGHTS):
            np.testing.assert_array_equal(actual, initial)


@pytest.fixture(params=["TensorFlow 2", "TensorFlow 1"])
def behaviour(request):
    """Programs that call `tf.disable_v2_behavior` have reference variables and the old loops."""
    if request.param == "TensorFlow 1":
        tf.disable_resource_variables()
        tf.disable_control_flow_v2()
    yield
    tf.enable_resource_variables()
    tf.enable_control_flow_v2()


@pytest.mark.parametrize("transport", ["auto", "ring"])
def test_a_loop_of_steps_equals_single_steps_and_stops_with_the_input(behaviour, transport):
    (losses, after_four), (_, after_six) = reference(4), reference(6)
    with network(*TWO_BY_TWO, dataset=True, transport=transport) as net:
        train, (loss,) = net.lowering.train_step(net.updates, [net.loss], steps=4)
        with session(net.config) as opened:
            np.testing.assert_allclose(opened.run([train, loss])[1], losses[-1], rtol=1e-5)
            assert_weights(opened.run(net.weights), after_four)
            with pytest.raises(tf.errors.OutOfRangeError):
                opened.run(train)
            assert opened.run(net.step) == 6
            assert_weights(opened.run(net.weights), after_six)


def test_a_users_own_group_is_an_atomic_step_without_any_hook(behaviour):
    _, weights = reference(6)
    with network(*TWO_BY_TWO, dataset=True) as net:
        updates = [net.lowering.lowered_operation(op) for op in net.updates]
        train = tf.group([*updates, tf.assign_add(net.step, 1)])
        with session(net.config) as opened:
            for _ in range(6):
                opened.run(train)
            for _ in range(20):
                with pytest.raises(tf.errors.OutOfRangeError):
                    opened.run(train)
            assert opened.run(net.step) == 6
            assert_weights(opened.run(net.weights), weights)


def test_an_export_ignores_the_scope_that_first_asks_for_it(behaviour):
    (expected,), weights = reference(1)
    with network(*TWO_BY_TWO) as net:
        wanted = tf.placeholder(tf.bool, [])
        train = tf.cond(wanted, lambda: net.lowering.train_step(net.updates)[0], tf.no_op)
        with tf.control_dependencies([train]):
            net.lowering.export_to_tf_tensor(net.logits)
        with session(net.config) as opened:
            opened.run(train, {**net.feed(0), wanted: False})
            loss = opened.run(net.lowering.export_to_tf_tensor(net.loss), net.feed(0))
            np.testing.assert_allclose(loss, expected, rtol=1e-5)
            opened.run(train, {**net.feed(0), wanted: True})
            assert_weights(opened.run(net.weights), weights)


@pytest.mark.timeout(60)
def test_each_step_of_a_loop_draws_one_batch_through_branches_and_own_operations(behaviour):
    class Copy(mtf.Operation):
        def __init__(self, x):
            super().__init__([x], name="copy")
            self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

        def lower(self, lowering):
            lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])

    with tf.Graph().as_default():
        number = tf.data.make_one_shot_iterator(tf.data.Dataset.range(100)).get_next()
        doubles = tf.placeholder_with_default(True, [])
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        x = mtf.import_tf_tensor(mesh, tf.cond(doubles, lambda: number * 2, lambda: number))
        total = mtf.get_variable(mesh, "total", [], tf.int64, initializer=tf.zeros_initializer())
        update = mtf.assign_add(total, Copy(x).outputs[0])
        lowering = meshipu.Lowering(mesh.graph, {mesh: meshipu.MeshImpl("", "")})
        train, _ = lowering.train_step([update], steps=4)
        with session(None) as opened:
            opened.run(train)
            opened.run(train, {doubles: False})
            assert opened.run(total.operation.get_master()) == 2 * (0 + 1 + 2 + 3) + 4 + 5 + 6 + 7
