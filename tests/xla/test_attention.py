"""Attention is recognised, and its ops give NumPy's results under every layout."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from jax._src.cudnn import fused_attention_stablehlo as library
from numpy.testing import assert_allclose

from meshipu import mtf
from meshipu.backends.tensorflow.passes import bands
from meshipu.backends.xla import arrays, running, tracing
from meshipu.backends.xla.attention import kernels, sizes
from meshipu.backends.xla.step import Step
from meshipu.ir import ops
from meshipu.ir.interpreter import interpret
from meshipu.ir.layout import Layout
from meshipu.ir.program import every_instruction, needed
from meshipu.ir.types import DType
from meshipu.ir.verifier import verify
from meshipu.models import gpt
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.named.weightless import weightless
from meshipu.nn import Tokens
from meshipu.passes import compile_program
from meshipu.passes.attention import masks
from meshipu.passes.attention.recognition import fuse_attention
from meshipu.passes.options import Context, Options

SIZES = {"batch": 5, "heads": 3, "group": 2, "length": 7, "memory": 7, "key": 4, "value": 6}
LETTERS = dict(zip(SIZES, "bhglmkv"))
SCORES = "batch heads group length memory"


class Case:
    """An attention on variables, and a step that writes its gradients to them.

    `kind` makes the logits from the scores, with the operations of either `Mtf` or `NumPy`.
    """

    def __init__(self, kind, keys="batch memory heads", dtype=tf.float64, **sizes):
        self.sizes, self.kind, self.rng = SIZES | sizes, kind, np.random.default_rng(0)
        self.names = {
            "q": "length key batch group heads",
            "k": f"{keys} key",
            "v": f"value {keys}",
            "slope": "batch length heads group value",
            "bias": "memory batch length",
        }
        self.arrays = {
            name: self.rng.normal(size=[self.sizes[x] for x in dims.split()])
            .astype(dtype.as_numpy_dtype)
            .astype(float)
            for name, dims in self.names.items()
        }
        self.arrays["bias"][:, 1, 2] = -9  # This query sees nothing that has a threshold.
        with weightless():
            self.mesh = mtf.Mesh(mtf.Graph(), "mesh")
            self._build(dtype)

    def shape(self, names):
        return mtf.Shape([mtf.Dimension(x, self.sizes[x]) for x in names.split()])

    def _build(self, dtype):
        q, k, v, slope, bias = (
            mtf.get_variable(self.mesh, name, self.shape(dims), dtype=mtf.VariableDType(dtype))
            for name, dims in self.names.items()
        )
        (memory,), (length,) = self.shape("memory"), self.shape("length")
        scores = mtf.einsum([k, q], self.shape("memory heads batch length group"))
        scores, bias = (
            mtf.cast(x, tf.float32 if dtype.size == 2 else dtype) for x in (scores, bias)
        )
        later = mtf.range(self.mesh, memory, tf.int32) - mtf.range(self.mesh, length, tf.int32)
        weights = mtf.softmax(self.kind(Mtf, scores, mtf.cast(later, scores.dtype), bias), memory)
        mixed = mtf.einsum([mtf.cast(weights, dtype), v], slope.shape)
        gradients = mtf.gradients([mixed], [q, k, v], [slope])
        for x, gradient in zip((q, k, v, slope), (*gradients, mixed)):
            mtf.assign(x, gradient)
        graph = self.mesh.graph
        whole = Translation(graph, graph.operations, None, TABLE).finish([weights])
        self.program = whole.program
        self.symbols = {symbol: self.arrays[x.name] for x, symbol in whole.variables.items()}

    def expected(self):
        """The new value of each variable. A gradient of the logits comes from their linearity."""
        letters = {x: "".join(map(LETTERS.get, dims.split())) for x, dims in self.names.items()}
        q, k, v, slope, bias = self.arrays.values()
        scores = np.einsum("{q},{k}->bhglm".format(**letters), q, k)
        later = np.arange(self.sizes["memory"]) - np.arange(self.sizes["length"])[:, None]
        rest = later.astype(float), bias.transpose(1, 2, 0)[:, None, None]
        logits = self.kind(NumPy, scores, *rest)
        with np.errstate(invalid="ignore"):
            powers = np.nan_to_num(np.exp(logits - logits.max(-1, keepdims=True)))
            weights = np.nan_to_num(powers / powers.sum(-1, keepdims=True))
        spread = np.einsum("{slope},{v}->bhglm".format(**letters), slope, v)
        by_score = weights * (spread - (weights * spread).sum(-1, keepdims=True))
        by_score *= self.kind(NumPy, scores + 1j, *rest).imag
        return weights, {
            "q": np.einsum("bhglm,{k}->{q}".format(**letters), by_score, k),
            "k": np.einsum("bhglm,{q}->{k}".format(**letters), by_score, q),
            "v": np.einsum("bhglm,{slope}->{v}".format(**letters), weights, slope),
            "slope": np.einsum("bhglm,{v}->{slope}".format(**letters), weights, v),
        }

    def check(self, outcome, tolerance=1e-9):
        found = {symbol.name: x.astype(float) for symbol, x in outcome.written.items()}
        for name, expected in self.expected()[1].items():
            assert_allclose(found[name], expected, atol=tolerance * abs(expected).max(), rtol=0)


class Mtf:
    where, greater = staticmethod(mtf.where), staticmethod(mtf.greater)
    either = staticmethod(mtf.logical_or)

    @staticmethod
    def hidden(condition, like, number):
        return mtf.cast(condition, like.dtype) * number


class NumPy:
    where, greater = np.where, np.greater
    either = np.logical_or

    @staticmethod
    def hidden(condition, like, number):
        return condition * number


def unmasked(x, scores, later, bias):
    return scores * 0.5


def added(x, scores, later, bias):
    return (scores * 2.0 + x.hidden(x.greater(later, 0), scores, -1e9)) * 0.25


def selected(x, scores, later, bias):
    return x.where(x.greater(later, 0), -np.inf, scores * 0.5)


def one_ahead(x, scores, later, bias):
    return scores + x.hidden(x.greater(later, 1), scores, -1e9)


def leaky(x, scores, later, bias):
    return scores - x.hidden(x.greater(later, 0), scores, 3.0)


def biased(x, scores, later, bias):
    return (bias + scores * 0.5) * 1.5 - later


def padded(x, scores, later, bias):
    return scores + x.hidden(x.greater(-1, bias), scores, -1e30)


def ruled_out(x, scores, later, bias):
    return scores + x.where(x.greater(-1, bias), -np.inf, bias)


def filled(x, scores, later, bias):
    return x.where(x.greater(bias, -1), scores * 0.5, -2.0) + bias


def packed(x, scores, later, bias):
    return scores * 0.5 + x.where(x.either(x.greater(-1, bias), x.greater(later, 0)), -np.inf, bias)


def packed_finitely(x, scores, later, bias):
    return scores + x.where(x.either(x.greater(-1, bias), x.greater(later, 0)), -1e30, bias)


def packed_one_ahead(x, scores, later, bias):
    return scores + x.where(x.either(x.greater(-1, bias), x.greater(later, 1)), -np.inf, bias)


def compiled(program, mesh_shape=None, layout=None, results=None, **options):
    """The local program of the writes, and the attentions in it."""
    context = Context(Layout.parse(mesh_shape, layout), Options(**options))
    program = fuse_attention(program, context)
    verify(program)
    results = results or [x for x in program.results if x.dtype == DType.TOKEN]
    local = compile_program(program.with_results(results), context)
    fused = [x for x in every_instruction(local.instructions) if isinstance(x.op, ops.Attending)]
    return local, fused


def holds_scores(program, *names):
    values = (x for y in every_instruction(program.instructions) for x in y.outputs)
    return any({dim.name for dim in x.dims} >= set(names) for x in values)


@pytest.mark.parametrize(
    "kind",
    [
        *(unmasked, added, selected, one_ahead, leaky, biased, padded, ruled_out, filled),
        *(packed, packed_finitely, packed_one_ahead),
    ],
)
def test_every_kind_of_mask_gives_numpys_results(kind, monkeypatch):
    monkeypatch.setattr(masks, "_STRIP", 21)
    case = Case(kind)
    local, fused = compiled(case.program)
    assert [(x.op.name, x.op.causal) for x in fused] == [
        (name, kind in (added, selected, packed)) for name in ("attention", "attention_gradient")
    ]
    assert not holds_scores(local, "heads", "length", "memory")
    plain = needed(case.program.instructions, case.program.written)
    assert sum(x.flops for x in fused) == sum(x.flops for x in plain)
    case.check(interpret(local, case.symbols))
    case.check(running.run(local, case.symbols))


@pytest.mark.parametrize("kind", [added, selected, packed])
@pytest.mark.parametrize(
    ("mesh_shape", "layout", "micro_batches"),
    [(None, None, 1), ("a:2,b:2", "batch:a,heads:b", 1), ("a:2", "group:a", 3)],
)
def test_bands_skip_later_keys_on_the_tensorflow_back_end(
    kind, mesh_shape, layout, micro_batches, monkeypatch
):
    monkeypatch.setattr(bands, "_ROWS", 3)
    monkeypatch.setattr(bands, "_SHORTEST", 7)
    case, context = Case(kind), Context(Layout.parse(mesh_shape, layout), Options(micro_batches))
    program = bands.band_attention(case.program, context)
    verify(program)
    before, after = (
        sum(x.flops for x in needed(y.instructions, y.written)) for y in (case.program, program)
    )
    assert after / before == pytest.approx((3 * 3 + 3 * 6 + 1 * 7) / 7**2)
    writes = [x for x in program.results if x.dtype == DType.TOKEN]
    case.check(interpret(compile_program(program.with_results(writes), context), case.symbols))


@pytest.mark.parametrize(("kind", "layout"), [(one_ahead, ""), (added, "length:a")])
def test_other_attention_gets_no_bands(kind, layout, monkeypatch):
    monkeypatch.setattr(bands, "_SHORTEST", 7)
    program = Case(kind).program
    assert bands.band_attention(program, Context(Layout.parse("a:2", layout))) is program


def test_blocks_cut_the_mask_of_packed_documents():
    case = Case(packed, batch=2, heads=1, group=1, length=150, memory=150)
    assert sizes.block_rows(150, causal=True, on_cpu=True) < 150
    case.check(running.run(compiled(case.program)[0], case.symbols))


@pytest.mark.parametrize("kind", [added, filled])
@pytest.mark.parametrize(
    ("mesh_shape", "layout", "options"),
    [
        ("a:2,b:2", "batch:a,heads:b", {}),
        ("a:2,b:3", "heads:a,length:b", {}),
        ("a:2,b:3", "heads:a,length:b+a", {}),
        ("a:2", "heads:a", {"micro_batches": 3}),
    ],
)
def test_layouts_agree_where_keys_lack_the_heads(kind, mesh_shape, layout, options):
    case = Case(kind, keys="memory batch")
    local, fused = compiled(case.program, mesh_shape, layout, **options)
    assert len(fused) == 2
    assert not holds_scores(local, "heads", "length", "memory")
    case.check(interpret(local, case.symbols))


@pytest.mark.parametrize(
    ("kind", "memory"), [(added, 70), pytest.param(filled, 11, marks=pytest.mark.full)]
)
def test_several_blocks_and_turns_give_numpys_results(kind, memory, monkeypatch):
    cached = 2**12 if kind is filled else 2**14
    monkeypatch.setattr("meshipu.backends.xla.attention.sizes._CACHED_SCORES", cached)
    case = Case(kind, length=memory if kind is added else 150, memory=memory, batch=9)
    local, _ = compiled(case.program, "a:2", "heads:a")
    case.check(running.run(local, case.symbols))


@pytest.mark.full
def test_bfloat16_is_close_when_folded(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    case = Case(padded, dtype=tf.bfloat16, memory=9)
    local, fused = compiled(case.program, "a:2", "batch:a")
    assert [x.inputs[0].dtype for x in fused] == [DType.BFLOAT16] * 2
    case.check(running.run(local, case.symbols), 2**-6)


def test_the_weights_can_still_be_fetched():
    case = Case(added)
    local, _ = compiled(case.program, "a:2", "heads:a", case.program.results[-1:])
    (weights,) = interpret(local, case.symbols).results
    assert_allclose(weights.transpose(2, 1, 4, 3, 0), case.expected()[0], atol=1e-12)


@pytest.mark.parametrize("layout", ["memory:a", "key:a", "value:a"])
def test_a_split_sum_is_left_alone(layout):
    assert not compiled(Case(added).program, "a:2", layout)[1]


def test_queries_and_keys_that_the_model_rounds_stay_rounded():
    case = Case(unmasked)
    with weightless():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        q, k, v = (mtf.get_variable(mesh, x, case.shape(case.names[x])) for x in "qkv")
        scores = mtf.einsum([mtf.cast(x, tf.bfloat16) for x in (q, k)], case.shape(SCORES))
        weights = mtf.softmax(mtf.cast(scores, tf.float32), *case.shape("memory"))
        mixed = mtf.einsum([weights, v], case.shape(case.names["slope"]))
        whole = Translation(mesh.graph, mesh.graph.operations, None, TABLE).finish([mixed])
    _, (fused,) = compiled(whole.program, results=whole.program.results)
    assert [x.dtype for x in fused.inputs] == [DType.BFLOAT16, DType.BFLOAT16, DType.FLOAT32]


def test_a_loop_is_handed_the_operands_of_weights_that_it_only_captured():
    case = Case(unmasked)
    with weightless():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        q, k, v = (mtf.get_variable(mesh, x, case.shape(case.names[x])) for x in "qkv")
        weights = mtf.softmax(mtf.einsum([q, k], case.shape(SCORES)), *case.shape("memory"))

        def body(count, values):
            mixed = mtf.einsum([weights, values], case.shape(case.names["slope"]))
            return count + 1, values + mtf.reduce_mean(mixed)

        _, v = mtf.while_loop(lambda n, _: mtf.less(n, 2), body, [mtf.constant(mesh, 0.0), v])
        whole = Translation(mesh.graph, mesh.graph.operations, None, TABLE).finish([v])
    symbols = {symbol: case.arrays[x.name] for x, symbol in whole.variables.items()}
    local, fused = compiled(whole.program, results=whole.program.results)
    assert len(fused) == 1
    found, expected = (interpret(x, symbols).results[0] for x in (local, whole.program))
    assert_allclose(found, expected, atol=1e-5)


def training(model, loop=False):
    """The whole program of a step, and random values for its symbols."""
    with weightless():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        tokens = mtf.import_tf_tensor(
            mesh, tf.placeholder(tf.int32, [4, 6]), [("batch", 4), ("length", 6)]
        )

        def loss_of(features):
            return mtf.reduce_mean(mtf.square(model(features["tokens"])))

        if loop:
            gradients, _ = mtf.serialize_training_step(
                {"tokens": tokens}, lambda x: {"loss": loss_of(x)}, tokens.shape[0], 2
            )
        else:
            loss = loss_of({"tokens": tokens})
            gradients = mtf.gradients([loss], [x.value for x in mesh.graph.trainable_variables])
        for variable, gradient in zip(mesh.graph.trainable_variables, gradients):
            mtf.assign(variable, gradient)
        translation = Translation(mesh.graph, mesh.graph.operations, None, TABLE)
        whole = translation.finish(list(translation.values))
    rng = np.random.default_rng(0)
    symbols = {x: rng.integers(1, 11, (4, 6)) for x in whole.symbols}
    symbols |= {x: rng.normal(0, 0.4, v.shape.to_integer_list) for v, x in whole.variables.items()}
    return whole.program, symbols


def decoder(**params):
    sizes = {"layers": 2, "width": 24, "heads": 3, "d_ff": 7, "length": 6, "vocab": 11}
    return lambda x: gpt.decoder(
        Tokens(x, training=True), gpt.PARAMS | sizes | {"dropout": 0.0} | params
    )


def transformer(packed=False, dtype=tf.float32, recompute_grads=False, **options):
    from mesh_tensorflow.transformer import transformer, transformer_layers

    def model(tokens):
        layers = [transformer_layers.SelfAttention(4, key_value_size=8, **options) for _ in "ab"]
        around = [transformer.sublayer_call_layer, transformer.sublayer_residual]
        stack = transformer.LayerStack(layers, [], around, [], recompute_grads=recompute_grads)
        network = transformer.Unitransformer(stack, 5, 11, 11, True, 6, vocab_divisor=1)
        return network.call_simple(
            tokens,
            None,
            compute_loss=False,
            sequence_id=tokens // 6 if packed else None,
            variable_dtype=mtf.VariableDType(tf.float32, tf.float32, dtype),
        )[0]

    return model


def assert_same_writes(found, expected, tolerance=1e-4):
    largest = max(abs(x).max() for x in expected.written.values())
    for symbol, x in expected.written.items():
        assert_allclose(found.written[symbol], x, atol=tolerance * largest, rtol=0)


def test_stages_send_no_scores_and_recompute_attention():
    program, symbols = training(decoder(layers=4))
    expected = interpret(program.with_results(program.results[:68]), symbols)
    assert len(expected.written) == 68
    for recompute in (False, True):
        layout = "stage:2,a:2", "heads:a"
        local, fused = compiled(program, *layout, micro_batches=2, recompute=recompute)
        names = [x.op.name for x in fused]
        assert names.count("attention_gradient") == 4
        assert (names.count("attention") > 4) == recompute
        assert not holds_scores(local, "length", "memory_length")
        assert_same_writes(interpret(local, symbols), expected)


@pytest.mark.parametrize(
    ("options", "loop", "forward", "causal"),
    [
        ({}, True, 2, True),
        ({"num_memory_heads": 2, "shared_kv": True}, False, 2, True),
        ({"num_memory_heads": 1, "packed": True}, False, 2, False),
        ({"recompute_grads": True}, False, 4, True),
        ({"dtype": tf.bfloat16}, False, 2, True),
    ],
)
def test_the_librarys_layers_are_recognised(options, loop, forward, causal):
    program, symbols = training(transformer(**options), loop)
    local, fused = compiled(program)
    dtype = options.get("dtype", tf.float32).name
    assert sorted((x.op.name, x.op.causal, x.inputs[0].dtype) for x in fused) == [
        (name, causal, dtype) for name in ["attention"] * forward + ["attention_gradient"] * 2
    ]
    tolerance = 1e-4 if dtype == "float32" else 2**-4
    assert_same_writes(interpret(local, symbols), interpret(program, symbols), tolerance)


@pytest.mark.parametrize(
    "model",
    [
        lambda: decoder(dropout=0.1),
        lambda: transformer(relative_attention_type="bias"),
        lambda: transformer(attention_kwargs={"extra_logit": 0.0}),
    ],
    ids=["dropout", "learned bias", "extra logit"],
)
def test_what_needs_the_weights_is_left_alone(model):
    program, _ = training(model())
    assert fuse_attention(program, Context()) is program


@pytest.fixture
def as_on_gpus(monkeypatch):
    """Kernels are chosen as for a GPU. Returns the list of warnings."""

    def attend(instruction, op, site, *operands):
        return kernels.attend(instruction, op, replace(site, platform="gpu"), *operands)

    warnings = []
    monkeypatch.setattr(tracing, "attend", attend)
    monkeypatch.setattr(kernels._LOG, "warning", lambda text, *xs: warnings.append(text % xs))
    kernels._cudnn_works.cache_clear()
    yield warnings
    kernels._cudnn_works.cache_clear()


def cudnn_calls(local):
    """How often a lowering for CUDA has each kernel: forward and back, then both with a bias."""
    text = ""
    for function in Step(local, running.local_sites(local.mesh), {}).functions:
        sharding = arrays.sharding_of(function.site)
        with jax.enable_x64():
            traced = function._jitted(sharding).trace(*function._types(sharding))
            text += traced.lower(lowering_platforms=("cuda",)).as_text()
    names = "Softmax", "SoftmaxBackward", "ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"
    return [text.count(f"custom_call @__cudnn$fmha{name}(") for name in names]


@pytest.mark.parametrize(
    ("model", "layout", "expected"),
    [
        (lambda: decoder(precision="bfloat16"), ("stage:2,a:2", "heads:a"), [2, 2, 0, 0]),
        (lambda: transformer(True, tf.bfloat16, num_memory_heads=2), (), [0, 0, 2, 2]),
        (lambda: decoder(layers=1), (), [0, 0, 0, 0]),
    ],
    ids=["causal", "bias", "float32"],
)
def test_a_gpu_gets_one_call_of_cudnn_each_way(model, layout, expected, as_on_gpus, monkeypatch):
    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91000)
    local, _ = compiled(training(model())[0], *layout, micro_batches=2)
    assert cudnn_calls(local) == expected


def test_without_cudnn_a_gpu_gets_plain_operations_and_one_warning(as_on_gpus):
    local, _ = compiled(training(decoder(precision="bfloat16"))[0])
    assert cudnn_calls(local) == [0, 0, 0, 0]
    (message,) = as_on_gpus
    assert "without cuDNN's fused kernel" in message
    assert "cuDNN is not detected" in message


@pytest.mark.full
def test_an_export_from_a_gpu_has_only_standard_operations(monkeypatch):
    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91000)
    local, _ = compiled(Case(added, dtype=tf.bfloat16, key=8, value=8).program)
    sites = [replace(x, platform="gpu") for x in running.local_sites(local.mesh)]
    (function,) = Step(local, sites, {}).functions
    with jax.enable_x64():
        assert "__cudnn$" not in function.exported("cuda").mlir_module()


def imitate_cudnn(monkeypatch, error):
    """JAX's plain attention, which takes the same layout, stands in for the two primitives."""

    def attend(q, k, v, bias, options):
        return jax.nn.dot_product_attention(
            *(x.astype("float32") for x in (q, k, v)),
            bias.astype("float32") if bias.size else None,
            scale=options["scale"],
            is_causal=options["mask_type"] == library.MaskType.CAUSAL,
            return_residual=True,
        )

    def forward(q, k, v, bias, *_, **options):
        mixed, log_totals = attend(q, k, v, bias, options)
        return mixed.astype(q.dtype), log_totals.swapaxes(1, 2)

    def backward(q, k, v, bias, *others, **options):
        _, pull = jax.vjp(lambda *xs: attend(*xs, bias, options)[0], q, k, v)
        return pull(others[-1].astype("float32") * (1 + error))

    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(library._dot_product_attention_fwd_p_wrapper, "bind", forward)
    monkeypatch.setattr(library._dot_product_attention_bwd_p_wrapper, "bind", backward)
    monkeypatch.setattr(kernels, "_has_gpu", lambda: True)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "error"), [(ruled_out, 0), (added, 0), (biased, 0), (added, 0.2)])
def test_cudnn_gets_its_layout_and_is_dropped_if_it_is_wrong(kind, error, as_on_gpus, monkeypatch):
    imitate_cudnn(monkeypatch, error)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    case = Case(kind, dtype=tf.bfloat16, key=8, value=8, length=6, memory=6)
    local, _ = compiled(case.program, "a:2", "batch:a")
    case.check(running.run(local, case.symbols), 2**-5)
    assert ["results differ" in x for x in as_on_gpus] == [True] * bool(error)
