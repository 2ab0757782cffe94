"""Weights and gradients travel while other layers compute."""

import numpy as np
import pytest

from meshipu.ir import ops
from meshipu.ir.instruction import Phase
from meshipu.ir.program import descendants, makers_of, needed
from meshipu.models import gpt
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice

LAYERS = 4


@pytest.fixture(scope="module")
def step():
    tokens = np.zeros((8, 16), np.int32)
    sizes = {"layers": LAYERS, "width": 32, "d_ff": 64, "length": 16, "dropout": 0.0}
    return Explainer(gpt.model, (tokens, tokens), sizes)


def flops(instructions):
    return sum(x.flops for x in instructions)


@pytest.mark.parametrize("shard_state", [None, "optimizer", "weights", "weights:b"])
def test_a_layers_gradients_leave_before_the_next_layer_is_computed(step, shard_state):
    program = step.local_program(Choice("a:2,b:2", "batch:a+b", shard_state=shard_state))
    order, makers = program.instructions, makers_of(program.instructions)
    backward = flops(x for x in order if x.origin.phase == Phase.BACKWARD)
    cover = []
    for position, x in enumerate(order):
        if isinstance(x.op, ops.AllReduce | ops.ReduceScatter) and x.inputs[0].dims:
            assert not flops(order[order.index(makers[x.inputs[0]]) + 1 : position])
            waiting = descendants(order, lambda y, x=x: y is x)
            cover.append(flops(y for y in order[position:] if waiting.isdisjoint(y.outputs)))
    assert sum(map(bool, cover)) > 0.8 * len(cover)
    # Sharded weights wait for the gradients of the group before last, which bounds their memory.
    assert max(cover) > (0.05 if shard_state == "weights" else 0.5) * backward


def test_weights_are_gathered_while_the_layer_before_computes(step):
    order = step.local_program(Choice("r:4", "batch:r", shard_state="weights")).instructions
    exposed = hidden = 0
    for position, x in enumerate(order):
        if isinstance(x.op, ops.AllGather):
            awaited = flops(needed(order, x.inputs))
            # What comes before it in the program, though it need not wait for that.
            if flops(order[:position]) > awaited:
                hidden += x.output.bytes
            else:
                exposed += x.output.bytes
    assert hidden > 3 * exposed
