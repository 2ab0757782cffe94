import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu.sparse import layers, optimizers, sparse, sparse_training
from tests.ipu.running import started
from tests.ipu.sparse.building import MaskedDense, move_on_host, random_layer, read_back

Momentum = optimizers.SparseOptimizer(tf.train.MomentumOptimizer)
EVERY, MOVED = 3, 4


def batch_of(step, layer):
    rng = np.random.default_rng(step)
    return [rng.normal(size=(5, size)).astype(np.float32) for size in layer.get_shape()]


class Trainer:
    """Least squares, with a new pattern after every third step."""

    def __init__(self, layer, where, method="rigl"):
        self.layer, self.where, self.method = layer, where, method
        self.inputs = [tf.placeholder(tf.float32, [5, size]) for size in layer.get_shape()]
        self.number = tf.placeholder(tf.int32, [])
        due = tf.equal(self.number % EVERY, 0)
        loss = tf.nn.l2_loss(layer(self.inputs[0], due) - self.inputs[1])
        optimizer = Momentum(0.02, 0.9, sparse_layers=[layer])
        self.train, self.gradient = optimizer.minimize(loss), optimizer.dense_gradient(layer)
        self.write = [layer.update_sparsity_op(), layer.update_slots_op()]
        if where == "graph":
            arguments = layer, MOVED, self.gradient, method, self.number
            with tf.control_dependencies([self.train]):
                move = functools.partial(sparse_training.prune_and_grow_op, *arguments)
                self.train = tf.cond(due, move, tf.no_op)
        self.saver = tf.train.Saver()

    def step(self, session, number):
        feed = {**dict(zip(self.inputs, batch_of(number, self.layer))), self.number: number}
        _, gradient = session.run([self.train, self.gradient], feed)
        assert (gradient.size > 0) == (number % EVERY == 0)
        if self.where == "host" and gradient.size:
            read_back(session, self.layer)
            rng = np.random.default_rng(number)
            move_on_host(self.layer, gradient, MOVED, grow_method=self.method, random_gen=rng)
            session.run(self.write, self.layer.feed_dict())
        read_back(session, self.layer)


@pytest.mark.parametrize("where", ["host", "graph"])
@pytest.mark.parametrize(("block", "pooling"), [(1, "NONE"), (2, "SUM"), (8, "NONE")])
def test_rigl_matches_a_masked_dense_matrix(where, block, pooling):
    layer = random_layer(7 * block, 5 * block, 0.3, block, pooling_type=pooling)
    trainer, oracle = Trainer(layer, where), MaskedDense(layer, 0.02, 0.9)
    session, first_mask = started(), oracle.mask
    session.graph.finalize()
    for number in range(1, 11):
        trainer.step(session, number)
        x, targets = batch_of(number, layer)
        gradient = x.T @ (x @ oracle.w - targets)
        oracle.step(gradient)
        if number % EVERY == 0:
            oracle.move(gradient, MOVED)
        np.testing.assert_array_equal(layer.extract_mask(), oracle.mask)
        assert oracle.mask.sum() == 11 * block**2
        (slot,) = layer.extract_slot_triplets().values()
        velocity = sparse.dense_from_triplets(layer.weights.spec, *slot)
        np.testing.assert_allclose(layer.extract_dense(), oracle.w, atol=1e-4)
        np.testing.assert_allclose(velocity, oracle.velocity, atol=1e-3)
    assert (first_mask != oracle.mask).any()


@pytest.mark.parametrize("where", ["host", "graph"])
@pytest.mark.parametrize("method", ["rigl", "random"])
def test_a_run_resumed_between_updates_equals_an_undisturbed_one(tmp_path, where, method):
    def run(first, last, seed):
        with tf.Graph().as_default(), tf.Session() as session:
            trainer = Trainer(random_layer(seed=seed), where, method)
            session.run(tf.global_variables_initializer())
            if first > 1:
                trainer.saver.restore(session, f"{tmp_path}/{first - 1}")
            for number in range(first, last + 1):
                trainer.step(session, number)
            trainer.saver.save(session, f"{tmp_path}/{last}", write_meta_graph=False)
            return session.run(tf.global_variables())

    run(1, 4, seed=0)
    for resumed, undisturbed in zip(run(5, 10, seed=1), run(1, 10, seed=0), strict=True):
        np.testing.assert_array_equal(resumed, undisturbed)


@pytest.mark.parametrize("where", ["host", "graph"])
def test_random_growth_reaches_every_free_position_and_no_other(where):
    layer = random_layer(4, 5, 0.5)
    trainer, before = Trainer(layer, where, "random"), layer.extract_mask()
    session, reset, grown = started(), tf.global_variables_initializer(), 0
    for number in range(EVERY, 50 * EVERY, EVERY):
        session.run(reset)
        trainer.step(session, number)
        new = layer.extract_mask() > before
        assert (new.sum(), layer.extract_mask().sum()) == (MOVED, 10)
        assert not layer.extract_dense()[new].any()
        grown += new
    assert (grown[before == 0] > 8).all()


@pytest.mark.parametrize("where", ["host", "graph"])
def test_no_more_move_than_there_are_free_positions(where):
    layer = random_layer(4, 5, 0.9)
    trainer, before = Trainer(layer, where), layer.extract_mask()
    trainer.step(started(), EVERY)
    assert layer.extract_mask()[before == 0].tolist() == [1, 1]
    assert layer.extract_mask().sum() == 18


def test_values_read_without_a_restored_pattern_are_not_written_back():
    layer = random_layer()
    trainer, session = Trainer(layer, "host"), started()
    restored = random_layer(seed=1).weights.metainfo()
    session.run(layer.get_metainfo_var().assign(restored))
    layer.sync_internal_representation({"v": session.run(layer.get_values_var())}, {}, {"m": None})
    for op in trainer.write:
        with pytest.raises(tf.errors.InvalidArgumentError, match="host has not seen"):
            session.run(op, layer.feed_dict())
    np.testing.assert_array_equal(session.run(layer.get_metainfo_var()), restored)


def test_nor_are_they_after_going_back_to_a_pattern_that_the_host_once_had(tmp_path):
    layer = random_layer()
    trainer, session, other = Trainer(layer, "host"), started(), started()
    saved, matrix = trainer.saver.save(session, str(tmp_path / "early")), layer.extract_dense()

    def read_values():
        layer.sync_internal_representation({"v": session.run(layer.get_values_var())}, {})

    move_on_host(layer, np.ones(layer.get_shape()), MOVED)
    session.run(trainer.write, layer.feed_dict())
    read_values()
    # A session that is merely behind was not the source of the values, so it may catch up.
    other.run(trainer.write, layer.feed_dict())
    trainer.saver.restore(session, saved)
    read_values()
    with pytest.raises(tf.errors.InvalidArgumentError, match="host has not seen"):
        session.run(trainer.write, layer.feed_dict())
    read_back(session, layer)
    session.run(trainer.write, layer.feed_dict())
    np.testing.assert_array_equal(layer.extract_dense(), matrix)


def test_a_checkpoint_of_format_1_restores_into_its_own_shape_only():
    def restored_matrix(shape):
        with tf.Graph().as_default(), tf.Session() as session:
            rows = layers.SparseFcLayer.from_triplets(
                shape[1], [None, shape[0]], [0, 1], [0, 0], np.zeros((2, 2, 2)), {}, "fc"
            )(np.eye(shape[0], dtype=np.float32))
            tf.train.Saver().restore(session, str(Path(__file__).with_name("version_1") / "layer"))
            return session.run(rows).tolist()

    expected = [[0, 0, 0, 0, 1, 2], [0, 0, 0, 0, 3, 4], [5, 6, 0, 0, 0, 0], [7, 8, 0, 0, 0, 0]]
    assert restored_matrix((4, 6)) == expected
    with pytest.raises(tf.errors.InvalidArgumentError, match="not that of a 6x4 layer"):
        restored_matrix((6, 4))


def test_slots_follow_their_weights_unasked():
    layer = layers.SparseFcLayer.from_triplets(3, [5, 2], [0, 1], [2, 0], [1.0, 2.0], {}, "fc")
    optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
    optimizer.minimize(layer(tf.ones([5, 2])))
    slot = layer.record_slot_var("momentum", optimizer)
    layer.sync_internal_representation({"v": [1, 2]}, {slot.name: [10, 20]})
    layer.update_triplets(sparse.Triplets([1, 1], [1, 0], [0, 2]))
    assert np.array_equal(layer.extract_slot_triplets()[slot.name], [[1, 1], [0, 1], [20, 0]])
    with pytest.raises(UserError, match=r"no slot 'm'.*\['momentum'\]"):
        layer.record_slot_var("m", optimizer)


def test_a_layer_that_cannot_be_updated_stays_as_it_is():
    layer = random_layer(disable_updating=True)
    y, before = layer(np.eye(12, dtype=np.float32)), layer.extract_dense()
    write, session = layer.update_sparsity_op(), started()
    move_on_host(layer, np.ones((12, 8)), 3)
    assert layer.feed_dict() == {}
    session.run(write)
    np.testing.assert_array_equal(session.run(y), before)


def test_the_steps_one_by_one():
    triplets = sparse.Triplets([1, 0, 1], [1, 0, 2], [-3.0, 0.5, 2.0])
    kept, slots = sparse_training.prune_bottom_k_weights(*triplets, {"m": [7, 8, 9]}, 2, "fc")
    assert (np.transpose(kept).tolist(), slots["m"].tolist()) == ([[1, 1, -3]], [7])
    gradient = [[100, 1, -2], [-5, 100, 100]]
    zeros = sparse_training.zero_values_generator
    new = sparse_training.regrow_rigl(triplets, gradient, zeros, 2, True, "fc")
    joined, slots = sparse_training.join_triplets(kept, new, slots, 2)
    assert np.transpose(joined).tolist() == [[1, 1, -3], [1, 0, 0], [0, 2, 0]]
    assert np.transpose(slots["m"]).tolist() == [[1, 1, 7], [1, 0, 0], [0, 2, 0]]


def test_the_schedule_decides_how_many_move():
    options = {"zero_steps": 10, "phase_delay": 0, "period": 0.5}
    shares = [sparse_training.cosine_prune_function(t, 70, options) for t in (9, 10, 30, 40, 70)]
    assert shares == pytest.approx([0, 1, 0.75, 0.5, 0])
    layer = random_layer()

    def moved(share):
        arguments = layer.get_triplets(), (12, 8), layer.weights.spec, 29, {}
        return sparse_training.prune_and_grow(
            "fc", *arguments, lambda max_pruned: share * max_pruned, 0.4, np.ones((12, 8))
        )

    assert moved(0) is None
    assert [len(moved(0.5)[key].values) for key in ("gt", "nt", "rt")] == [29, 6, 23]


@pytest.mark.parametrize(
    ("gradient", "count", "method", "message"),
    [
        (np.zeros((0, 0)), 1, "rigl", "compute_dense_grad_w is true"),
        (np.ones((2, 12, 8)), 1, "rigl", "mean over replicas"),
        (np.full((12, 8), np.nan), 1, "rigl", "holds NaN"),
        (np.ones((12, 8)), 30, "rigl", "Cannot prune 30 of the 29"),
        (np.ones((12, 8)), 1, "RigL", "'rigl' or 'random'"),
    ],
)
def test_mistakes(gradient, count, method, message):
    with pytest.raises(UserError, match=message):
        move_on_host(random_layer(), gradient, count, grow_method=method)


def test_mistakes_with_the_optimizer():
    with pytest.raises(ValueError, match="a prune_and_grow_outfeed queue must be provided"):
        Momentum(0.1, 0.9, dense_gradient_condition=True)
    with pytest.raises(TypeError, match="takes a subclass"):
        optimizers.SparseOptimizer(tf.train.AdamOptimizer())
    layer = random_layer()
    adagrad = optimizers.SparseOptimizer(tf.train.AdagradOptimizer)(0.1, sparse_layers=[layer])
    adagrad.minimize(layer(tf.ones([5, 12])))
    with pytest.raises(UserError, match="compute_dense_grad_w is false"):
        sparse_training.prune_and_grow_op(layer, 1, adagrad.dense_gradient(layer))
    gradient = layer.get_dense_grad_w(layer(tf.ones([5, 12]), tf.constant(False)))
    move = sparse_training.prune_and_grow_op(layer, 1, gradient)
    with pytest.raises(tf.errors.InvalidArgumentError, match="compute_dense_grad_w is false"):
        started().run(move)


@pytest.mark.parametrize("where", ["host", "step"])
def test_adagrad_trains_a_grown_weight_as_it_would_a_new_one(where):
    layer = random_layer()
    adagrad = optimizers.SparseOptimizer(tf.train.AdagradOptimizer)(0.1, 0.3, sparse_layers=[layer])
    x = tf.placeholder(tf.float32, [5, 12])
    train = adagrad.minimize(layer(x))
    before, pull = layer.extract_mask(), np.random.default_rng(0).normal(size=(12, 8))
    in_step = sparse_training.prune_and_grow_op(layer, MOVED, pull)
    from_host = [layer.update_sparsity_op(), layer.update_slots_op()]
    with started() as session:
        if where == "host":
            read_back(session, layer)
            move_on_host(layer, pull, MOVED)
        session.run(*((from_host, layer.feed_dict()) if where == "host" else (in_step,)))
        for value in (0, 1):
            session.run(train, {x: np.full((5, 12), value)})
        read_back(session, layer)
    grown = layer.extract_dense()[layer.extract_mask() > before]
    np.testing.assert_allclose(grown, [-0.1 * 5 / np.sqrt(0.3 + 5**2)] * MOVED, rtol=1e-5)


def test_a_move_in_the_step_takes_along_slots_that_were_not_recorded():
    layer, optimizer = random_layer(), tf.train.MomentumOptimizer(0.1, 0.9)
    with tf.variable_scope("training"):
        optimizer.minimize(layer(tf.ones([5, 12])))
    values = layer.get_values_var()
    slot = optimizer.get_slot(values, "momentum")
    pull = np.random.default_rng(0).normal(size=(12, 8))
    move = sparse_training.prune_and_grow_op(layer, MOVED, pull)
    with started() as session:
        session.run(slot.assign(2 * values))
        session.run(move)
        np.testing.assert_array_equal(session.run(slot), 2 * session.run(values))


def test_a_move_in_the_step_checks_its_gradient():
    layer, optimizer = random_layer(), tf.train.MomentumOptimizer(0.1, 0.9)
    with tf.variable_scope("training"):
        optimizer.minimize(layer(tf.ones([5, 12])))
    layer.record_slot_var("momentum", optimizer)
    sparse_training.prune_and_grow_op(layer, 1, [tf.ones([12, 8])])
    with pytest.raises(UserError, match=r"shape \[12, 8\].* \[8, 12\]"):
        sparse_training.prune_and_grow_op(layer, 1, tf.ones([8, 12]))
    unknown = tf.placeholder(tf.float32)
    move = sparse_training.prune_and_grow_op(layer, 1, unknown)
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs a grad_w"):
        started().run(move, {unknown: np.ones([8, 12])})
