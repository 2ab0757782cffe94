import contextlib
import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import UserError, mtf, nn
from meshipu.models import gpt, llama
from meshipu.nn.sampling import chunk
from tests.models.test_gpt import gpt2
from tests.nn import oracle

SMALL = {"width": 12, "heads": 6, "kv_heads": 2, "d_head": 4, "d_ff": 7, "vocab": 11, "length": 13}
UNUSUAL = {
    "kv_heads": 1,
    "window": 3,
    "tie_embedding": False,
    "qkv_bias": True,
    "output_bias": True,
    "mlp_bias": True,
    "norm_epsilon": 0.1,
    "rope_theta": 20.0,
    "d_head": 6,
    "rope_scaling": "llama3",
    "rope_factor": 8.0,
    "rope_context": 30,
}
HEADS = mtf.Dimension("heads", 2)
TENSOR = "heads:b,d_ff:b,vocab:b"
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 13), np.int32)


@contextlib.contextmanager
def predicting(model, params, example, mesh_shape="", rules=""):
    """Yields a function from features to logits, and the random weights that it uses."""
    rng, config = np.random.default_rng(1), meshipu.session_config(mesh_shape)
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        inputs = {name: tf.placeholder(tf.int32, np.shape(x)) for name, x in example.items()}
        logits = model(mesh, inputs, None, "infer", params).predictions["logits"]
        impl = meshipu.MeshImpl(mesh_shape, rules, session_config=config)
        result = meshipu.Lowering(mesh.graph, {mesh: impl}).export_to_tf_tensor(logits)
        variables = {variable.op.name: variable for variable in tf.trainable_variables()}
        weights = {name: rng.normal(0, 0.4, v.shape.as_list()) for name, v in variables.items()}
        session.run(tf.local_variables_initializer())
        session.run([v.assign(weights[name].astype(np.float32)) for name, v in variables.items()])
        yield lambda x: session.run(result, {inputs[name]: x[name] for name in x}), weights


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("changes", "mesh_shape", "rules"),
    [
        ({}, "b:3", TENSOR),
        (UNUSUAL, "a:2,b:2", "length:a,group:b,vocab:b"),
        ({"kv_heads": 0, "d_head": 0, "rope_scaling": "linear", "rope_factor": 3.0}, "", ""),
    ],
)
def test_packed_documents_get_the_logits_that_they_have_alone(changes, mesh_shape, rules):
    params, edges = llama.PARAMS | SMALL | changes, [[0, 5, 6, 13], [0, 13]]
    documents = [[row[a:b] for a, b in itertools.pairwise(x)] for row, x in zip(TOKENS, edges)]
    positions = [[place for x in row for place in range(len(x))] for row in documents]
    features = {"tokens": TOKENS, "positions": positions}
    with predicting(llama.model, params, features, mesh_shape, rules) as (predict, weights):
        expected = [
            np.concatenate([oracle.llama(weights, x, params) for x in r]) for r in documents
        ]
        np.testing.assert_allclose(predict(features), expected, atol=2e-5)


def test_gpt_keeps_packed_documents_apart_too():
    params = {"width": 12, "heads": 3, "d_ff": 7, "vocab": 11, "length": 13}
    features = {"tokens": TOKENS[:1], "positions": [[*range(4), *range(9)]]}
    with predicting(gpt.model, params, features, "b:2", "length:b") as (predict, weights):
        expected = [gpt2(weights, x)[0] for x in (TOKENS[:1, :4], TOKENS[:1, 4:])]
        np.testing.assert_allclose(predict(features)[0], np.concatenate(expected), atol=2e-5)


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("changes", "mesh_shape", "rules"), [({}, "b:3", TENSOR), (UNUSUAL, "", "")]
)
def test_the_cache_gives_the_logits_of_the_whole_text(changes, mesh_shape, rules):
    params = llama.PARAMS | SMALL | changes
    example = chunk(TOKENS[0, :1], 0, 8, 13)
    with predicting(llama.model, params, example, mesh_shape, rules) as (predict, weights):
        expected = oracle.llama(weights, TOKENS[0], params)
        for start, stop in [(0, 8), (8, 11), (11, 12), (12, 13), (0, 1), (1, 5)]:
            (actual,) = predict(chunk(TOKENS[0, :stop], start, 8, 13))
            np.testing.assert_allclose(actual, expected[stop - 1], atol=2e-5)


def test_the_pad_token_gets_no_gradient_from_its_lookups(tmp_path):
    params = SMALL | {"layers": 1, "tie_embedding": False, "pad_token": 3, "weight_decay": 0.0}
    estimator = meshipu.Estimator(llama.model, model_dir=tmp_path, params=params)
    estimator.train(lambda: tf.data.Dataset.from_tensors((TOKENS, TOKENS[::-1])), steps=1)
    moved = estimator.get_variable_value("embedding/adam_v").any(axis=1)
    assert 3 in TOKENS and set(np.flatnonzero(moved)) == set(TOKENS.flat) - {3}


def build(model, features, params=None):
    with tf.Graph().as_default():
        features = tf.nest.map_structure(tf.constant, features)
        return model(mtf.Mesh(mtf.Graph(), "mesh"), features, None, "infer", params or {})


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, text: mtf.shift(x, 1, text.length, wrap=False),
        lambda x, text: mtf.cumsum(x, text.length),
        lambda x, text: x + mtf.reduce_mean(x, reduced_dim=text.length),
        lambda x, text: x + mtf.range(text.mesh, text.length, tf.float32),
    ],
)
def test_a_decoder_that_goes_around_the_cache_cannot_generate(mix):
    @nn.language_model()
    def model(text, params):
        return mix(mtf.one_hot(text.ids, mtf.Dimension("vocab", 256)), text)

    assert build(model, TOKENS).predictions["logits"].shape.to_integer_list == [2, 13, 256]
    with pytest.raises(UserError, match=r"works along 'length'.*text\.remember"):
        build(model, chunk([5], 0, 1, 13))


def test_layers_without_scopes_of_their_own_are_refused():
    @nn.language_model()
    def model(text, params):
        x = mtf.one_hot(text.ids, mtf.Dimension("embed", 8))
        return nn.self_attention(nn.self_attention(x, text, 2), text, 2)

    with pytest.raises(UserError, match="weight 'query/kernel' already"):
        build(model, TOKENS)


def with_layer(layer):
    @nn.language_model()
    def model(text, params):
        return layer(mtf.one_hot(text.ids, mtf.Dimension("vocab", 256)), text)

    return build(model, TOKENS).predictions["logits"]


def test_layers_take_a_dimension_of_their_input_by_name():
    def layer(x, text):
        return nn.gated_feed_forward(nn.rms_norm(x, "norm", "vocab"), "vocab", HEADS)

    shapes = [x.shape.to_integer_list for x in with_layer(layer).graph.trainable_variables]
    assert shapes == [[256], [256, 2], [256, 2], [2, 256]]


def attending(own, **options):
    def layer(x, text):
        key, value = (mtf.broadcast(x, [text.batch, text.length, y, x.shape[-1]]) for y in own)
        return nn.attend(key, key, value, text, **options)

    return layer


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (lambda x, _: nn.linear(x, "y", "embed", HEADS), "embed not found"),
        (lambda x, _: nn.linear(x, "y", "vocab", "hidden"), r"Dimension\('hidden', size\)"),
        (attending([HEADS, mtf.Dimension("others", 2)]), "Values of .*others=2.* do not fit keys"),
        (attending([HEADS, HEADS], window=-3), "window is -3"),
    ],
)
def test_a_layer_refuses_what_it_cannot_mean(layer, complaint):
    with pytest.raises(UserError, match=complaint):
        with_layer(layer)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"kv_heads": 3}, "kv_heads is 3; it must be a divisor of 4 heads"),
        ({"width": 20}, "width is 20; it must be a multiple of twice the heads"),
        ({"rope_factor": 2.0}, "rope_factor is 2.0; it must be left alone"),
        ({"rope_scaling": "yarn"}, "one of none, linear, llama3"),
        ({"context": 32}, r"length is 64; it must be from 1 to context \(32\)"),
        ({"repetition_penalty": 0.0}, "must be above 0"),
        ({"end_tokens": "2+256"}, "token ids below vocab"),
    ],
)
def test_settings_out_of_range_are_refused(changes, complaint):
    with pytest.raises(UserError, match=complaint):
        build(llama.model, TOKENS, changes)
