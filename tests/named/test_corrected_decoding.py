"""Beam search, greedy decoding and learning rates by name."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf
from tests.named.running import Model, corrects, dim

pytestmark = pytest.mark.conformance

# The chances of the next token after each. A sequence starts at 0 and ends with 1. The likeliest
# sequence begins with the third likeliest token.
CHAIN = np.full((6, 6), 1 / 6)
CHAIN[0] = [0.001, 0.001, 0.36, 0.33, 0.307, 0.001]
CHAIN[2] = [0.02, 0.2, 0.02, 0.02, 0.02, 0.72]
CHAIN[4] = CHAIN[5] = [0.002, 0.99, 0.002, 0.002, 0.002, 0.002]


def chain_logits(m):
    table = m.tensor(np.log(CHAIN), "before vocab")

    def logits(step, ids, states):
        last = mtf.gather(ids, step - 1, dim(ids, "length"))
        shape = [*last.shape.dims, dim(table, "vocab")]
        return mtf.gather(table, last, dim(table, "before"), shape), []

    return logits


@corrects("beam_search.beam_search")
def test_beam_search_finds_the_likeliest_sequence_whatever_the_layout():
    for mesh_shape, layout in (("all:1", ""), ("all:2", "vocab:all")):
        with Model() as m:
            start = m.tensor(np.zeros((1, 3, 4), int), "batch beam length")
            found = mtf.beam_search.beam_search(
                chain_logits(m), start, 0.0, [], layout=layout, mesh_shape=mesh_shape
            )
            ids, scores = m.run(list(found), mesh_shape, layout)
        assert ids[0, 0].tolist() == [4, 1, 0, 0]
        assert scores[0, 0] == pytest.approx(np.log(0.307 * 0.99), abs=1e-5)


@corrects("beam_search.greedy_decode")
def test_greedy_decoding_needs_no_states():
    with Model() as m:
        start = m.tensor(np.zeros((1, 4), int), "batch length")
        ids = m.run(mtf.beam_search.greedy_decode(chain_logits(m), start))
    assert ids.tolist() == [[2, 5, 1, 0]]


def steps_by_name(kind, schedules, **options):
    with Model() as m:
        tf.train.get_or_create_global_step()
        loss = sum(m.variable(name, 0.0, "") for name in ("a", "ab", "c", "d"))
        optimizer = kind(["a", "b", "c"], schedules, learning_rate=0.5, **options)
        _, after = m.train(m.minimize(loss, optimizer), 1)
    return [-after[name] for name in ("a", "ab", "c", "d")]


@corrects("optimize.AdamWithMultiLRSchedule.apply_grad")
def test_adam_gives_each_pattern_its_schedule():
    kind = mtf.optimize.AdamWithMultiLRSchedule
    steps = steps_by_name(kind, [[0.1], [0.2], None], beta_1=0.0, beta_2=0.0)
    np.testing.assert_allclose(steps, [0.1, 0.2, 0.5, 0.5], rtol=1e-5)
    with pytest.raises(UserError, match="3 patterns but alt_lr_schedules has 1"):
        steps_by_name(kind, [[0.1]])


@corrects("optimize.AdafactorWithMultiLRSchedule.apply_grad")
def test_adafactor_gives_each_pattern_its_schedule():
    kind = mtf.optimize.AdafactorWithMultiLRSchedule
    steps = steps_by_name(kind, [[0.1], [0.2], [0.3]], multiply_by_parameter_scale=False)
    np.testing.assert_allclose(steps, [0.1, 0.2, 0.3, 0.5], rtol=1e-5)
