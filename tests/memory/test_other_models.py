"""Both ways of saving memory leave the numbers of random graphs and of whole models as they are."""

from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.cli.main import main
from meshipu.ir.layout import Layout
from meshipu.passes.memory import rematerialization
from meshipu.passes.partition import state
from tests.cli.runs import SMALL_GPT, losses
from tests.library import models
from tests.named.operation_kinds import KINDS
from tests.named.random_graphs import error_of
from tests.named.running import Model, dim, normal
from tests.named.test_pipelined_graphs import Pipelined

pytestmark = pytest.mark.conformance

SAVING = {"shard_state": "weights", "recompute": True}


class Saving(Pipelined):
    """Any split dimension stands for the batch, and segments end anywhere."""

    def run_saving(self):
        self.pipelining |= SAVING | ({"micro_batches": 1} if self.chance(0.5) else {})
        split = [name for name, _ in Layout.parse(self.mesh_shape, self.layout).rules]
        names = tuple(self.some(split, min(1, len(split)), 2))

        def cuts(forward, saved):
            return [i for i in range(len(forward) - 1) if self.chance(0.2)]

        with (
            mock.patch.object(state, "_BATCHES", names),
            mock.patch.object(rematerialization, "choose_cuts", cuts),
        ):
            return self.run_pipelined()


@pytest.mark.parametrize(
    "seed",
    [x if x % 8 == 1 else pytest.param(x, marks=pytest.mark.full) for x in range(len(KINDS))],
)
def test_random_graphs_match_the_oracle(seed):
    case = Saving(seed)
    if case.is_random:
        twin = Saving(seed)
        expected = twin.run(twin.results, one_device=True)
    else:
        expected = [v.expected for v in case.results] + list(case.final_variables.values())
    errors = [error_of(*pair, case) for pair in zip(case.run_saving(), expected, strict=True)]
    assert max(errors) <= 1, str(case)


def pooled(model, layout):
    """Convolutions with batch norm, whose statistics are variables too, and maxima."""
    x, model.updates = model.tensor(normal(5, 16, 16, 2), "batch rows columns channels_0"), []
    for i in range(3):
        x = mtf.layers.conv2d(x, mtf.Dimension(f"channels_{i + 1}", 6), (3, 3), name=f"conv_{i}")
        x, updates = mtf.layers.batch_norm(x, True, 0.9, name=f"norm_{i}")
        x, model.updates = mtf.layers.max_pool2d(mtf.tanh(x)), model.updates + list(updates)
    return mtf.reduce_mean(mtf.square(x - 0.5))


def experts(model, layout):
    parts = [models.attention(), models.experts()]
    return models.language_loss(model, models.unitransformer(parts, layout))


@pytest.mark.full
@pytest.mark.parametrize(
    ("loss_of", "layout"), [(pooled, ("r:2", "batch:r")), (experts, models.EXPERTS_SPLIT)]
)
def test_library_models_train_alike(loss_of, layout):
    results = []
    for options in ({}, SAVING):
        with Model() as model:
            tf.train.get_or_create_global_step()
            loss = loss_of(model, layout)
            updates = model.minimize(loss, mtf.optimize.MomentumOptimizer(0.1, 0.5))
            updates = [*updates, *getattr(model, "updates", ())]
            results.append(model.train(updates, 3, [loss], *layout, **options))
    models.assert_same(*results)


@pytest.mark.parametrize("level", ["optimizer", "weights"])
def test_gradients_from_a_loop_are_sharded_too(level):
    def loss_of(features):
        w = mtf.get_variable(model.mesh, "w", [dim(x, "in"), mtf.Dimension("out", 4)])
        return {"loss": mtf.reduce_sum(mtf.tanh(mtf.matmul(features["x"], w)))}

    results = []
    for layout, options in [((), {}), (("r:2", "batch:r"), {"shard_state": level})]:
        with Model() as model:
            x = model.tensor(normal(8, 3), "batch in")
            grads, _ = mtf.serialize_training_step({"x": x}, loss_of, dim(x, "batch"), 2)
            optimizer = mtf.optimize.MomentumOptimizer(0.1, 0.5)
            updates = optimizer.apply_grads(grads, model.graph.trainable_variables)
            results.append(model.train(updates, 2, (), *layout, **options))
            (slot,) = tf.global_variables("w_momentum")
    assert slot.storage.shape == [3, 2]
    models.assert_same(*results)


@pytest.mark.full
def test_the_flags_keep_the_curve_and_stay_with_the_run(tmp_path):
    def train(folder, steps, *flags):
        words = [*SMALL_GPT, f"--train_steps={steps}", f"--model_dir={tmp_path / folder}", *flags]
        assert main(["train", *words]) == 0

    train("plain", 8)
    flags = "--mesh_shape=r:2", "--layout=batch:r", "--shard_state=weights", "--recompute"
    train("saving", 4, *flags)
    spy = mock.patch("meshipu.passes.partition.shard_state", wraps=state.shard_state)
    with spy as sharded:
        train("saving", 6)
        assert sharded.call_args.kwargs == {"weights": True}
        sharded.reset_mock()
        train("saving", 8, "--shard_state=none")
        sharded.assert_not_called()
    np.testing.assert_allclose(losses(tmp_path / "saving"), losses(tmp_path / "plain"), atol=1e-4)
