"""Each correction to the library gives the right values, and its test fails without it."""

import contextlib
import functools
import importlib
import inspect
import io
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gin
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from absl import flags

import meshipu
from meshipu import UserError, mtf
from meshipu.named.library import prompts
from meshipu.named.library.table import CORRECTIONS
from tests.engine.test_rewrites import shapes_made
from tests.library import models
from tests.library.models import ONE, attention, experts, moe, transformer
from tests.named.running import TESTS_OF_CORRECTIONS, Model, corrects, dim, lower, normal, started

attention_of = mtf.transformer.attention
FLOAT32 = mtf.VariableDType(tf.float32)


@corrects("simd_mesh_impl.FLAGS", "transformer.utils.FLAGS", "bert.tokenization.FLAGS")
def test_the_library_reads_its_own_flags_and_leaves_the_others():
    from mesh_tensorflow.bert import tokenization

    with pytest.MonkeyPatch.context() as patch:
        arguments = ["-q", "--gin_param=a=1", "--mine", "--logical_cores_per_chip", "1"]
        patch.setattr(sys, "argv", ["program", *arguments, "--preserve_unused_tokens"])
        patch.setitem(vars(flags.FLAGS), "__flags_parsed", False)
        for _ in range(2):
            assert mtf.transformer.utils.FLAGS.gin_param == ["a=1"]
        assert mtf.simd_mesh_impl.FLAGS.logical_cores_per_chip == 1
        assert tokenization.preserve_token("[unused1]", {"[unused1]": 1})
        assert not flags.FLAGS.is_parsed()


def attend(q, k, v, visible=True):
    weights = np.exp(q @ k.swapaxes(-1, -2)) * visible
    return weights / weights.sum(-1, keepdims=True) @ v


def plain_attention(context=None, layout=ONE, **options):
    q, k, v = normal(4, 3, 2), normal(4, 5, 2), normal(4, 5, 2, seed=1)
    with Model() as m:
        keys, values = (m.tensor(x, "batch memory d_kv") for x in (k, v))
        memory, width = dim(keys, "memory"), dim(keys, "d_kv")
        queries = m.tensor(q, "batch length d_kv")
        y = attention_of.attention(
            queries, keys, values, memory, width, width, context=context, **options
        )
        found, losses = m.run([y, getattr(context, "losses", [])], *layout)
    np.testing.assert_allclose(found, attend(q, k, v), atol=1e-5)
    return losses, q @ k.swapaxes(-1, -2)


def context_on(layout):
    model = SimpleNamespace(mesh_shape=layout[0], layout=layout[1])
    return transformer.Context(model, None, [], None, FLOAT32, losses=[])


@corrects("transformer.attention.attention")
def test_attention_needs_no_context_and_its_z_loss_no_mask():
    plain_attention()
    (loss,), logits = plain_attention(context_on(models.SPLIT), models.SPLIT, z_loss_coeff=0.1)
    assert loss == pytest.approx(0.1 * np.mean(np.log(np.exp(logits).sum(-1)) ** 2), rel=1e-5)
    with pytest.raises(UserError, match="needs a context"):
        plain_attention(z_loss_coeff=0.1)


@corrects("transformer.attention.maybe_reshape_attention_input_for_2d_sharding")
def test_attention_needs_no_bias_when_an_axis_is_idle():
    plain_attention(context_on(models.SPLIT), models.SPLIT)


@corrects("transformer.attention.local_attention_1d")
def test_local_attention_sees_its_window():
    arrays = [normal(256, 2, seed=seed) for seed in range(3)]
    behind = np.arange(256)[:, None] - np.arange(256)
    with Model() as m:
        q, k, v = (m.tensor(x, "length d_kv") for x in arrays)
        length, width = q.shape.dims
        y = attention_of.local_attention_1d(
            q, k, v, length, width, width, autoregressive=True, radius=5
        )
        found = m.run(y, "all:2", "length:all")
    np.testing.assert_allclose(found, attend(*arrays, (behind >= 0) & (behind < 5)), atol=1e-5)


@corrects("transformer.attention.hybrid_attention")
def test_self_attention_can_be_hybrid():
    with Model() as m:
        models.language_loss(m, models.unitransformer([attention(attention_func="hybrid")], ONE))
        assert any(v.name.endswith("doubly_coeff") for v in m.graph.all_variables)
        network = models.unitransformer([attention(attention_func="hybrid", z_loss_coeff=1)], ONE)
        with pytest.raises(UserError, match="no z-loss"):
            models.language_loss(m, network)


def gate_without_a_mask(name):
    """As with a mask that hides nothing."""
    hparams = experts(
        z_loss=0.1, ntlb_top_k=2, second_policy_train="all", switch_policy_train="argmax"
    )._hparams
    with Model() as m:
        x = m.tensor(normal(1, 2, 6, 3), "outer_batch batch group d_model")
        gate = functools.partial(
            getattr(moe, f"_{name}_gating"),
            inputs=x,
            outer_expert_dims=None,
            experts_dim=mtf.Dimension("experts", 4),
            expert_capacity_dim=mtf.Dimension("capacity", 2),
            hparams=hparams,
            train=True,
            variable_dtype=FLOAT32,
            num_microbatches=1,
            **{"group_size_dim": dim(x, "group")} if name == "expert_selection" else {},
        )
        models.assert_same(*m.run([gate(), gate(importance=mtf.ones(m.mesh, x.shape[:-1]))]))


GATINGS = ("top_2", "top_n", "switch", "switch_max", "ntlb", "expert_selection")
for gating in GATINGS:
    corrects(f"transformer.moe._{gating}_gating")(functools.partial(gate_without_a_mask, gating))


@pytest.mark.parametrize("name", GATINGS)
def test_gating_needs_no_mask(name):
    gate_without_a_mask(name)


def one_group_on_a_split_batch(module, name, num_experts):
    """The answer is that of no layout, and a stock mesh can still split every tensor."""
    hparams = moe.HParams(moe_num_layers=1, moe_heterogeneous_mask_info=None)
    moe.set_default_moe_hparams(hparams)
    vars(hparams).update(moe_num_experts=num_experts, moe_hidden_size=5)
    vars(hparams).update(moe_capacity_factor_train=0.5, moe_second_policy_train="all")
    layer = getattr(importlib.import_module(f"mesh_tensorflow.transformer.{module}"), name)
    with Model() as m:
        x = m.tensor(normal(4, 12, 3), "batch length d_model")
        outputs = [
            list(layer(x, dim(x, "d_model"), hparams, True, FLOAT32, *layout))
            for layout in (("batch:all", "all:2"), ())
        ]
        impl = mtf.placement_mesh_impl.PlacementMeshImpl("all:2", "batch:all", ["", ""])
        found, expected = m.run(outputs, "all:2", "batch:all")
        for op in m.graph.operations[: m.graph.operations.index(outputs[0][1].operation)]:
            for y in op.outputs:
                impl.slice_shape(y.shape)  # Raises on an uneven split.
    models.assert_same(found, expected)
    assert 0 < np.mean(expected[0].any(-1)) < 1  # Some tokens are dropped.


LAYERS = [
    ("moe", "transformer_moe_layer_v1", 4),
    ("moe", "transformer_moe_layer_v2", [2, 2]),
    ("heterogeneous_moe", "transformer_moe_layer_v1", 4),
]
for case in LAYERS:
    corrects("transformer.{}.{}".format(*case))(
        functools.partial(one_group_on_a_split_batch, *case)
    )


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_the_layout_does_not_decide_which_tokens_experts_drop(case):
    one_group_on_a_split_batch(*case)


@corrects("transformer.moe.MoE1D.__init__")
def test_experts_take_the_options_of_0_1_18():
    def built(**options):
        """The graph's operations, and the name of the gate."""
        with Model() as m:
            models.language_loss(m, models.unitransformer([experts(**options)], ONE))
            (gate,) = (v for v in m.graph.all_variables if "gating" in v.name)
            operations = [(type(op), [x.shape for x in op.outputs]) for op in m.graph.operations]
            return operations, gate.name.split("/")[-2]

    argmax, name = built(moe_gating="switch", switch_policy_train="argmax")
    assert name == "switch_gating"
    assert argmax != built(moe_gating="switch")[0]
    assert built(moe_gating="rand_1", rand_1_policy_train="argmax") == (argmax, "rand_1_gating")
    top_2, _ = built(moe_gating="ntlb", ntlb_top_k=2)
    try:
        gin.parse_config(["MoE1D.moe_gating = 'switch'", "MoE1D.switch_top_k = 2"])
        assert built() == (top_2, "switch_gating")
        assert "rand_1" not in gin.operative_config_str()
        with pytest.raises(ValueError, match="rand_2_jitter"):
            gin.parse_config("MoE1D.rand_2_jitter = 0")
    finally:
        gin.clear_config()


@corrects("transformer.utils.infer_model")
def test_inference_takes_its_files_as_in_0_1_18():
    def decoded(*args, **kwargs):
        seen = []
        name = "decode_fn" if "decode_fn" in kwargs else "decode_from_file_fn"
        kwargs[name] = lambda estimator, **given: seen.append(given)
        mtf.transformer.utils.infer_model(*range(7), *args, **kwargs)
        (given,) = seen
        return [given.get(x) for x in ("input_filename", "output_filename", "checkpoint_path")]

    assert decoded("in", "out", ["saved"]) == ["in", "out", "saved"]
    assert decoded(["saved"], decode_fn=...) == [None, None, "saved"]
    try:
        gin.parse_config("infer_model.input_filename = 'bound'")
        assert decoded(checkpoint_paths=["saved"], output_filename="out")[:2] == ["bound", "out"]
    finally:
        gin.clear_config()


def assert_decodes_as_it_scores(parts):
    """Each token after the prompt is the likeliest one after those before it."""
    with Model() as m:
        network = models.unitransformer(parts, ONE)
        ids = models.sampled(m, network, stop_at_token=-1)
        inputs = transformer.autoregressive_inputs(ids)
        logits, _ = network.call_simple(inputs, None, compute_loss=False, mode="eval")
        ids, logits = m.run([ids, logits])
    np.testing.assert_array_equal(ids[:, 2:], logits.argmax(-1)[:, 2:])


def sample_long_texts(prompt, layout=ONE, change=lambda network: None):
    """Checks a sample against the scores, and returns the lengths of the first pass's products."""
    text = np.random.default_rng(0).integers(2, models.VOCAB, (3, 36))
    sizes = np.array([[2], [prompt], [5]])
    with Model() as m:
        parts = [attention(relative_attention_type="bias"), models.dense(), attention()]
        network = models.unitransformer(parts, layout, max_length=36)
        change(network)
        given = m.tensor(text * (np.arange(36) < sizes), "batch length")
        ids = network.sample_autoregressive(given, stop_at_token=-1, max_steps=36 - prompt)
        ids = mtf.transpose(ids, given.shape)
        inputs = mtf.shift(ids, 1, dim(ids, "length"), wrap=False)
        logits, _ = network.call_simple(inputs, None, False, mode=tf.estimator.ModeKeys.EVAL)
        logits = mtf.transpose(logits, [*given.shape.dims, dim(logits, "vocab")])
        lowering, config = lower(m.mesh, *layout)
        exported = lowering.export_to_tf_tensor(ids)
        with started(config) as session:
            ids, logits = session.run([exported, lowering.export_to_tf_tensor(logits)])
            made = shapes_made(session, exported)
    drawn = (np.arange(36) >= sizes) & (np.arange(36) < sizes + 36 - prompt)
    np.testing.assert_array_equal(ids[drawn], logits.argmax(-1)[drawn])
    return {shape[-2] for kind, shape in made if "Relu" in kind and len(shape) == 3}


@corrects("transformer.transformer.Unitransformer.sample_autoregressive")
def test_short_prompts_spare_the_later_positions():
    assert sample_long_texts(9) == {9}


@pytest.mark.parametrize("layout", [ONE, models.SPLIT])
def test_one_long_prompt_needs_them_all(layout):
    assert sample_long_texts(10, layout) == {9, 36}


def with_previous(x, stack, context):
    """A sublayer that adds to each position the one before it."""
    if context.mode == "incremental":
        (previous,) = context.get_states(1)
        context.record_new_states([x])
        return x + previous
    if context.mode == "first_part":
        context.record_new_states([mtf.gather(x, context.initial_position - 1, context.length_dim)])
    return x + mtf.shift(x, 1, context.length_dim, wrap=False)


class SmoothedLogits(transformer.Unitransformer):
    def _call_internal(self, context, *args):
        return with_previous(super()._call_internal(context, *args), None, context)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.layer_stack._sublayers_initial.append(with_previous),
        lambda network: setattr(network, "__class__", SmoothedLogits),
    ],
    ids=["sublayer", "subclass"],
)
def test_a_users_own_states_are_made_of_the_whole_text(change):
    assert sample_long_texts(9, change=change) <= {36}


def test_a_translation_has_its_encoders_keys_however_long_the_prompts_are(monkeypatch):
    def translation(m, layout):
        network = models.bitransformer(layout)
        network.decoder.max_length_dim = mtf.Dimension("max_length", 32)
        ids = network.decode(m.tensor(models.tokens(), "batch length"), max_decode_length=32)
        return mtf.transpose(ids, [dim(ids, "batch"), dim(ids, "length")])

    found = models.decode(translation, ONE)
    monkeypatch.setattr(prompts, "_SHORTEST", 33)
    np.testing.assert_array_equal(found, models.decode(translation, ONE))
    assert len(np.unique(found)) > 1


def recomputing(kind):
    parts = models.stack([attention(), models.dense()]).layers
    return kind(parts, dropout_rate=0.0, norm_epsilon=1e-6, recompute_grads=True)


@corrects("transformer.transformer.LayerStack.call")
def test_a_stack_that_recomputes_decodes():
    assert_decodes_as_it_scores(recomputing(transformer.LayerStack))


@corrects("transformer.transformer.ReversibleLayerStack.call")
def test_a_reversible_stack_decodes():
    assert_decodes_as_it_scores(recomputing(transformer.ReversibleLayerStack))


@corrects("transformer.vocabulary.Vocabulary.decode_tf")
def test_a_vocabulary_has_decode_tf_only_if_it_defines_it():
    class InGraph(mtf.transformer.vocabulary.Vocabulary):
        def decode_tf(self, ids):
            return ids

    assert not hasattr(mtf.transformer.vocabulary.TFDSVocabulary(None), "decode_tf")
    assert InGraph().decode_tf([2]) == [2]


@corrects("transformer.utils.tpu_estimator_model_fn")
def test_text_is_scored_off_a_tpu_with_a_vocabulary_that_decodes_in_the_graph():
    utils = mtf.transformer.utils

    class Digits(mtf.transformer.vocabulary.Vocabulary):
        vocab_size = 10

        def encode(self, text):
            return list(map(int, text))

        def decode(self, ids):
            return "".join(str(x) for x in ids if x > 1)

        def decode_tf(self, ids):
            return tf.strings.reduce_join(tf.strings.as_string(ids), -1)

    def estimator():
        given = {"model_type": "bitransformer", "vocabulary": Digits(), "model_dir": folder}
        given |= {"mesh_shape": mtf.Shape([]), "layout_rules": "", "batch_size": 3}
        given |= {"sequence_length": lengths, "learning_rate_schedule": 0.0}
        given |= {"optimizer": mtf.optimize.SgdOptimizer, "score_in_predict_mode": True}
        given |= dict.fromkeys(("iterations_per_loop", "save_checkpoints_steps"), 1)
        required = inspect.signature(utils.get_estimator).parameters.values()
        return utils.get_estimator(**{x.name: None for x in required} | given)

    def data(params):
        rows = np.int32([[2, 3, 1, 0], [4, 5, 6, 1], [7, 1, 0, 0]])
        return tf.data.Dataset.from_tensors({"inputs": rows[::-1], "targets": rows})

    lengths = {"inputs": 4, "targets": 4}
    with tempfile.TemporaryDirectory() as folder, meshipu.activate(tf1=True):
        try:
            gin.parse_config_file(str(Path(utils.__file__).with_name("gin") / "defaults.gin"))
            gin.parse_config([f"{x} = 2" for x in ("d_model", "d_ff", "d_kv", "num_heads")])
            gin.parse_config(["num_layers = 1", "get_variable_dtype.activation_dtype = 'float32'"])
            per_token = estimator().train(data, steps=1).evaluate(data)["neg_log_perplexity"]
            scores, targets = utils.score_with_estimator(estimator(), data, 1, folder, Digits())
        finally:
            gin.clear_config()
    assert targets == ["23", "456", "7"]
    assert sum(scores) == pytest.approx(9 * per_token, rel=1e-4)


@corrects("auto_mtf.api._mesh_shape_iterator")
def test_meshes_are_listed_for_any_number_of_machines():
    shapes = mtf.auto_mtf.api._mesh_shape_iterator
    with pytest.raises(UserError, match="at least 1"):  # First, as stock would hang on the others.
        next(shapes(0))
    assert list(shapes(12)) == [[12], [6, 2], [4, 3], [3, 2, 2]]
    assert list(shapes(12, 2)) == [[12], [6, 2], [4, 3]]
    assert list(shapes(7)) == [[7]]


@corrects("auto_mtf.print_cp_model_solution.print_solution")
def test_a_solution_prints_from_a_model_that_is_no_protocol_buffer():
    from ortools.sat.python import cp_model

    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    model.Minimize(3 * model.NewIntVar(2, 5, "x"))
    solver.Solve(model)
    for given in (model, SimpleNamespace(Proto=lambda: str(model.Proto()))):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            mtf.auto_mtf.print_cp_model_solution.print_solution(given, solver)
        assert printed.getvalue().startswith("  x = 2\nMinimize: 3 * x\n")


@pytest.mark.parametrize("lazy", CORRECTIONS, ids=lambda lazy: lazy.target)
def test_a_test_fails_without_the_correction(lazy):
    test = TESTS_OF_CORRECTIONS[lazy.target]
    importlib.import_module(lazy.module)
    lazy.loaded.install(lazy.loaded.original)
    try:
        with pytest.raises((Exception, pytest.fail.Exception)):
            test()
    finally:
        lazy.apply()
