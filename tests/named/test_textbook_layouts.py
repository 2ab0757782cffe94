"""A transformer layer sends what it would if it were parallelized by hand, and no more."""

import collections
import functools

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.backends.choice import choosing
from meshipu.ir import ops
from meshipu.models import gpt
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Choice
from tests.library import models

BATCH, LENGTH, WIDTH, HEADS, HIDDEN = 16, 48, 4096, 8, 11264
TOKENS = (tf.TensorSpec([BATCH, LENGTH], tf.int32),) * 2
TENSOR = "heads:t,d_ff:t,vocab:t"

# The entries of the residual stream.
STREAM = BATCH * LENGTH * WIDTH
# Query, key, value, output, and the two of the feed-forward block.
MATRICES = 4 * WIDTH * WIDTH + 2 * WIDTH * HIDDEN
# The biases of query, key, value and the hidden layer, and those of the two outputs.
INNER_BIASES, OUTER_BIASES = 3 * WIDTH + HIDDEN, 2 * WIDTH
# Two scales and two offsets. Norms compute in float32, so these always take 4 bytes.
NORMS = 4 * WIDTH


def by_hand(name, size):
    """The tensors and bytes that a device offers, if an activation's entry takes `size` bytes."""
    layer = size * (MATRICES + INNER_BIASES + OUTER_BIASES) + 4 * NORMS
    # Going back, each product needs its matrix again, and each norm its scale.
    again = size * MATRICES + 4 * NORMS // 2
    return {
        "data": {"all_reduce d": (16, layer)},
        # The weights are stored in float32, so their updates travel in that.
        "sharded optimizer": {
            "reduce_scatter d": (16, layer),
            "all_gather d": (16, 4 * (MATRICES + INNER_BIASES + OUTER_BIASES + NORMS) // 4),
        },
        "sharded weights": {
            "reduce_scatter d": (16, layer),
            "all_gather d": (16 + 8, (layer + again) // 4),
        },
        "sharded weights, two axes": {
            "reduce_scatter a+b": (16, layer),
            "all_gather a+b": (16 + 8, (layer + again) // 8),
        },
        "hybrid": {
            "reduce_scatter b": (16, layer),
            "all_reduce a": (16, layer // 4),
            "all_gather b": (16 + 8, (layer + again) // 4),
        },
        # One for each of the two blocks going forward, and one going back.
        "tensor": {"all_reduce t": (4, 4 * size * STREAM)},
        # Each of those falls into its halves. What lies between the blocks sees only some
        # positions, so the gradients of its six vectors are summed.
        "tensor and sequence": {
            "reduce_scatter t": (4, 4 * size * STREAM),
            "all_gather t": (4, 4 * size * STREAM // 2),
            "all_reduce t": (6, size * OUTER_BIASES + 4 * NORMS),
        },
        "data and tensor": {
            "all_reduce t": (4, 4 * size * STREAM // 4),
            "all_reduce d": (
                16,
                size * ((MATRICES + INNER_BIASES) // 2 + OUTER_BIASES) + 4 * NORMS,
            ),
        },
    }[name]


CHOICES = {
    "data": Choice("d:4", "batch:d"),
    "sharded optimizer": Choice("d:4", "batch:d", shard_state="optimizer"),
    "sharded weights": Choice("d:4", "batch:d", shard_state="weights"),
    "sharded weights, two axes": Choice("a:2,b:4", "batch:a+b", shard_state="weights"),
    "hybrid": Choice("a:2,b:4", "batch:a+b", shard_state="weights:b"),
    "tensor": Choice("t:2", TENSOR),
    "tensor and sequence": Choice("t:2", f"length:t,{TENSOR}"),
    "data and tensor": Choice("d:4,t:2", f"batch:d,{TENSOR}"),
}


@functools.cache
def decoder(layers, precision, backend="tensorflow", dropout=0.1):
    sizes = {"width": WIDTH, "heads": HEADS, "d_ff": HIDDEN, "length": LENGTH}
    params = {"layers": layers, "precision": precision, "dropout": dropout, **sizes}
    with choosing(backend):
        return Explainer(gpt.model, TOKENS, params)


@functools.cache
def unitransformer(layers, precision, mesh_shape="", layout=""):
    def model(mesh, features, labels):
        ids = mtf.import_tf_tensor(mesh, features, [("batch", BATCH), ("length", LENGTH)])
        attention = functools.partial(models.attention, relative_attention_type="bias")
        parts = [part() for _ in range(layers) for part in (attention, models.dense)]
        network = models.unitransformer(
            parts, (mesh_shape, layout), d_model=WIDTH, max_length=LENGTH
        )
        dtypes = mtf.VariableDType(tf.float32, tf.float32, tf.as_dtype(precision))
        _, loss = network.call_simple(ids, ids, True, variable_dtype=dtypes, sequence_id=ids)
        return meshipu.ModelOutput(loss, optimizer=mtf.optimize.SgdOptimizer(0.1))

    return Explainer(model, TOKENS)


def collectives(explainer, choice):
    instructions = explainer.local_program(choice).instructions
    return [x for x in instructions if isinstance(x.op, ops.Collective)]


def of_one_layer(build, choice):
    """What a model of two layers sends beyond one of a single layer."""
    tensors, sizes = collections.Counter(), collections.Counter()
    for layers, sign in ((2, 1), (1, -1)):
        for x in collectives(build(layers), choice):
            key = f"{x.op.name} {'+'.join(x.op.axes)}"
            tensors[key] += sign * len(x.inputs)
            sizes[key] += sign * sum(value.bytes for value in x.inputs)
    return {key: (tensors[key], sizes[key]) for key in tensors if tensors[key] or sizes[key]}


@pytest.mark.parametrize(("precision", "size"), [("float32", 4), ("bfloat16", 2)])
@pytest.mark.parametrize("name", CHOICES)
def test_a_layer_sends_what_was_worked_out_by_hand(name, precision, size):
    found = of_one_layer(lambda layers: decoder(layers, precision), CHOICES[name])
    assert found == by_hand(name, size)


@pytest.mark.parametrize("name", ["hybrid", "tensor", "tensor and sequence"])
def test_so_does_one_whose_attention_is_fused_and_causal(name):
    build = functools.partial(decoder, precision="bfloat16", backend="xla", dropout=0.0)
    assert of_one_layer(build, CHOICES[name]) == by_hand(name, 2)
    instructions = build(1).local_program(CHOICES[name]).instructions
    assert [x.op.causal for x in instructions if isinstance(x.op, ops.Attending)] == [True, True]


def test_float16_sums_are_added_first_too_but_travel_in_float32():
    found = of_one_layer(lambda layers: decoder(layers, "float16"), CHOICES["tensor"])
    assert found == by_hand("tensor", 4)


def test_with_micro_batches_hybrid_sharding_crosses_the_outer_axis_once():
    choice = Choice("a:2,b:4", "batch:a+b", 2, shard_state="weights:b")
    sent = collections.Counter()
    for layers, sign in ((2, 1), (1, -1)):
        for x in decoder(layers, "bfloat16").explain(choice).collectives:
            sent[f"{x.kind} {'+'.join(x.axes)}"] += sign * x.bytes * x.times
    once = {key: size for key, (_, size) in by_hand("hybrid", 2).items()}
    assert sent["all_reduce a"] == once["all_reduce a"]
    assert sent["reduce_scatter b"] == 2 * once["reduce_scatter b"]


def test_the_librarys_transformer_meets_only_at_the_borders_of_its_blocks():
    """Its keys and values come from a renamed copy of the input, and its norms have no offsets."""
    choice = CHOICES["tensor and sequence"]
    found = of_one_layer(
        lambda layers: unitransformer(layers, "bfloat16", choice.mesh_shape, choice.layout), choice
    )
    assert found == by_hand("tensor and sequence", 2) | {"all_reduce t": (2, 2 * 2 * WIDTH)}


def test_a_bias_for_relative_positions_is_summed_before_it_is_sent():
    sent = collectives(unitransformer(1, "bfloat16"), CHOICES["data"])
    assert not any(dim.name == "memory_length" for x in sent for dim in x.output.dims)


def test_sequence_parallelism_adds_nothing_for_masks_labels_or_the_softmax():
    sent = collectives(decoder(1, "float32"), CHOICES["tensor and sequence"])
    shapes = collections.Counter(
        (x.op.name, " ".join(dim.name for dim in x.output.dims)) for x in sent
    )
    assert shapes == {
        # Beside the layer's four, the embedding and the logits have a border each, both ways.
        ("all_gather", "batch length embed"): 6,
        ("reduce_scatter", "batch length embed"): 6,
        # The softmax's maximum and sum, and the label's logit.
        ("all_reduce", "batch length"): 3,
        # The layer's six vectors, and the final norm's two.
        ("all_reduce", "embed"): 8,
    }
