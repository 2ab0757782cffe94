"""Random nests of loops, branches, shards, writes and meetings, against a NumPy interpreter."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.cross_replica_ops import cross_replica_sum
from tests.ipu.running import compiled, configure, infeed_of, started

PRIME, VARIABLES = 10007, 4
SIMPLE = ["mix", "mix", "mix", "sum", "send"]
NESTED = ["if", "repeat", "fed", "while", "shard"]


def random_block(rng, depth):
    kinds = SIMPLE + NESTED * bool(depth)
    return [
        (kind, *rng.integers(VARIABLES, size=3).tolist(), blocks)
        for kind in rng.choice(kinds, rng.integers(1, 5))
        for blocks in [[random_block(rng, depth - 1) for _ in range(2)] if kind in NESTED else []]
    ]


def meets(blocks):
    return any(s[0] in ("sum", "send", "fed") or meets(s[4]) for block in blocks for s in block)


def interpret(block, state, active, data, sent):
    """`state` is [variable, replica]. Only the `active` replicas are in this block."""

    def write(target, value):
        state[target] = np.where(active, value % PRIME, state[target])

    for statement in block:
        kind, a, b, c, blocks = statement
        chosen = np.full_like(state[a], state[a].sum()) if meets(blocks) else state[a].copy()
        if kind == "mix":
            write(a, 3 * state[b] + state[c] + 1)
        elif kind == "sum":
            write(a, state[b].sum())
        elif kind == "send" and active.any():
            sent.setdefault(id(statement), []).append(state[a].copy())
        elif kind == "if":
            for inner, taken in zip(blocks, (chosen % 2 == 0, chosen % 2 == 1)):
                interpret(inner, state, active & taken, data, sent)
        elif kind == "shard":
            interpret(blocks[0], state, active, data, sent)
        elif kind in NESTED:
            for index in range(2):
                inside = active & (index < chosen % 3)
                if kind == "fed" and active.any():
                    inside = active
                    write(b, state[b] + np.array([next(data) for _ in active]))
                interpret(blocks[0], state, inside, data, sent)


def build(block, variables, infeed, queues):
    """Returns the block's ops, with no control dependency between them."""

    def inner(block):
        return tf.group(build(block, variables, infeed, queues))

    def one(statement):
        kind, a, b, c, blocks = statement
        a, b, shard, c = variables[a], variables[b], c % 2, variables[c]
        if kind == "mix":
            return a.assign((3 * b + c + 1) % PRIME)
        if kind == "sum":
            return a.assign(cross_replica_sum(b) % PRIME)
        if kind == "send":
            return queues.setdefault(
                id(statement), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            ).enqueue(a)
        if kind == "shard":
            with ipu.scopes.ipu_shard(shard):
                return inner(blocks[0])
        if kind == "fed":
            return ipu.loops.repeat(
                2, lambda x: [b.assign((b + x) % PRIME).op, inner(blocks[0])], [], infeed
            )
        chosen = cross_replica_sum(a) if meets(blocks) else a + 0
        if kind == "if":
            return tf.cond(
                tf.equal(chosen % 2, 0), lambda: inner(blocks[0]), lambda: inner(blocks[1])
            )
        if kind == "repeat":
            return ipu.loops.repeat(chosen % 3, lambda: inner(blocks[0]))

        def body(index):
            with tf.control_dependencies([inner(blocks[0])]):
                return index + 1

        return tf.while_loop(lambda index: index < chosen % 3, body, [0])

    return [tf.group(one(statement)) for statement in block]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.full) for n in range(8, 40))]
)
def test_a_random_program_does_what_it_says(seed):
    rng = np.random.default_rng(seed)
    block, replicas, queues = random_block(rng, 3), int(rng.integers(1, 4)), {}
    data = rng.integers(PRIME, size=2000, dtype=np.int32)
    infeed, final = infeed_of(data), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    variables = [
        tf.get_variable(f"v{i}", initializer=i, use_resource=True) for i in range(VARIABLES)
    ]

    def program():
        with ipu.scopes.ipu_shard(1):
            start = variables[0].assign_add(ipu.replication_ops.replication_index())
        return [start.op, *build(block, variables, infeed, queues), final.enqueue(variables)]

    op = compiled(program)
    configure(2 * replicas)
    state = np.arange(VARIABLES)[:, None].repeat(replicas, 1)
    elements, sent = iter(data), {}
    with started(infeed) as session:
        for _ in range(2):
            state[0] += np.arange(replicas)
            interpret(block, state, np.ones(replicas, bool), elements, sent)
            session.run(op)
            np.testing.assert_array_equal(
                np.reshape(session.run(final.dequeue()), state.shape), state
            )
        got = session.run({key: queue.dequeue() for key, queue in queues.items()})
    for key, entries in got.items():
        np.testing.assert_array_equal(entries.ravel(), np.ravel(sent.get(key, [])))
