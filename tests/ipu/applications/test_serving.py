"""Exports and embedded applications give what NumPy does, once the training graph is gone."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.compat.internals.graphs import eagerly
from meshipu.errors import UserError
from meshipu.ipu import embedded_runtime, serving
from meshipu.ipu.application_compile_op import experimental_application_compile_op as compile_op
from tests.activation.commands import python
from tests.ipu.running import configure, infeed_of

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=[2, 3]).astype(np.float32), RNG.normal(size=[3, 5]).astype(np.float32)
SPEC = (tf.TensorSpec([2, 3]),)


def product(x):
    with ipu.scopes.ipu_scope("/device:IPU:0"), ipu.scopes.ipu_shard(0):
        return x @ tf.get_variable("w", [3, 5])


def restore(session):
    session.run(tf.global_variables()[0].assign(W))


def served(folder, **inputs):
    """The outputs by name, from TensorFlow's own loader in a new graph."""
    with tf.Graph().as_default(), tf.Session() as session:
        meta = tf.saved_model.load(session, ["serve"], str(folder))
        signature = meta.signature_def["serving_default"]
        assert not any(node.device for node in meta.graph_def.node)
        fetches = {key: x.name for key, x in signature.outputs.items()}
        return session.run(fetches, {signature.inputs[key].name: x for key, x in inputs.items()})


def test_a_step_is_exported_with_its_weights_and_the_steps_around_it(tmp_path):
    function = serving.export_single_step(
        product,
        tmp_path / "model/1",
        iterations=4,
        variable_initializer=restore,
        output_names=["best", "all"],
        preprocessing_step=lambda text, unused: tf.strings.to_number(text),
        preprocessing_step_signature=[tf.TensorSpec([2, 3], tf.string), tf.TensorSpec([])],
        postprocessing_step=lambda y: (tf.argmax(y, 1), y),
    )
    text = X.astype(str).tolist()
    for results in (
        served(tmp_path / "model/1", text=text, unused=0),
        tf.Session().run(function(text, 0.0)),
    ):
        np.testing.assert_allclose(results["all"], X @ W, atol=1e-6)
        np.testing.assert_array_equal(results["best"], (X @ W).argmax(1))


def test_a_pipeline_is_exported_with_its_inputs_and_a_loop_that_reads_weights(tmp_path):
    def last(y, scale):
        w = tf.get_variable("w", [3, 5])
        return scale * tf.while_loop(lambda k, _: k < 2, lambda k, z: (k + 1, z + w[k]), (0, y))[1]

    tf.get_variable_scope().set_use_resource(True)
    data = tf.data.Dataset.from_tensors(X).map(
        lambda x: tf.ensure_shape(tf.py_func(abs, [x], x.dtype), [2, 3])
    )
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        function = serving.export_pipeline(
            [lambda scale, x: (product(x), scale), last],
            tmp_path,
            4,
            inputs=[3.0],
            device_mapping=[0, 1],
            input_dataset=data,
            variable_initializer=restore,
        )
    for y in served(tmp_path, x=X)["output_0"], *tf.Session().run(function(X)):
        np.testing.assert_allclose(y, 3 * (X @ W + W[0] + W[1]), atol=1e-5)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()


def test_an_eager_function_and_a_keras_model_are_exported(tmp_path):
    with eagerly():
        w = tf.Variable(W)
        step = tf.function(lambda x: {"y": x @ w}, input_signature=SPEC)
        function = serving.export_single_step(step, tmp_path / "1", 1)
        layers = [
            tf.keras.layers.Dropout(0.5, input_shape=[3]),
            tf.keras.layers.Dense(5, use_bias=False),
        ]
        (model := tf.keras.Sequential(layers)).set_weights([W])
        (z,) = serving.export_keras(model, tmp_path / "2", batch_size=2)(X)
        w.assign(0 * W)
        results = [function(X)["y"].numpy(), z.numpy()]
    np.testing.assert_allclose([*results, served(tmp_path / "1", x=X)["y"]], [X @ W] * 3, atol=1e-6)


@pytest.mark.full
def test_an_export_loads_without_meshipu(tmp_path):
    serving.export_single_step(product, tmp_path, 1, SPEC, variable_initializer=restore)
    code = (
        "import sys, tensorflow as tf\n"
        "step = tf.saved_model.load(sys.argv[1]).signatures['serving_default']\n"
        "print(step(x=tf.ones([2, 3]))['output_0'].numpy().sum())"
    )
    assert float(python("-c", code, tmp_path).stdout) == pytest.approx(2 * W.sum(), rel=1e-5)


def test_an_old_export_is_purged_only_on_request_and_once_the_new_one_is_ready(tmp_path):
    (tmp_path / "old").touch()
    with pytest.raises(UserError, match="not empty"):
        serving.export_single_step(tf.exp, tmp_path, 1, SPEC)
    with pytest.raises(UserError, match="variable_initializer"):
        serving.export_single_step(product, tmp_path, 1, SPEC, purge_export_dir=True)
    assert (tmp_path / "old").exists()
    serving.export_single_step(tf.exp, tmp_path, 1, SPEC, purge_export_dir=True)
    assert [x.name for x in tmp_path.iterdir()] == ["saved_model.pb"]


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda x: tf.py_func(abs, [x], x.dtype), {}, "calls Python"),
        (lambda x: tf.get_variable("w", [2, 3]).assign_add(x), {}, "changes a variable"),
        (ipu.rand_ops.dropout, {}, "needs a running IPU program"),
        (lambda x: x + tf.placeholder(tf.float32, name="other"), {}, r"placeholders \['other'\]"),
        (lambda x, y: x, {}, "cannot be called with"),
        (lambda x: None, {}, "must return tensors"),
        (tf.exp, {"output_names": ["a", "b"]}, "has 1 results"),
        (tf.exp, {"predict_step_signature": None}, "Give predict_step_signature"),
        (tf.exp, {"predict_step_signature": [[2, 3]]}, "tf.TensorSpec for each"),
        (tf.exp, {"postprocessing_step_signature": SPEC}, "but no postprocessing_step"),
        (
            tf.exp,
            {"preprocessing_step": tf.transpose, "preprocessing_step_signature": SPEC},
            "its signature is",
        ),
    ],
)
def test_what_cannot_be_exported_writes_nothing(tmp_path, step, options, message):
    with pytest.raises((UserError, TypeError), match=message):
        serving.export_single_step(
            step, tmp_path / "1", 1, **{"predict_step_signature": SPEC} | options
        )
    assert not any(tmp_path.iterdir())


def application(kind):
    """Gives `scale * x @ w` and `y + 1` for each element `(x, y)`."""
    infeed, outfeed = infeed_of(X[None], np.int32([0])), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body(scale, count, x, y):
        entry = {"a": scale * product(x), "b": y + (count if kind == "stateful" else 1)}
        return scale, count + 1, outfeed.enqueue(entry)

    if kind != "pipeline":
        return lambda scale: ipu.loops.repeat(4, body, [scale, 0], infeed)
    configure(2)
    stages = [lambda scale, x, y: (scale * product(x), y), lambda a, y: (a, y + 1)]
    return lambda scale: ipu.pipelining_ops.pipeline(
        stages, 4, inputs=[scale], infeed_queue=infeed, outfeed_queue=outfeed
    )


def written(kind, path, frozen):
    with tf.Graph().as_default(), tf.Session() as session:
        write = compile_op(application(kind), [0.0], path, freeze_variables=frozen)
        if frozen:
            restore(session)
        return session.run(write)


@pytest.mark.parametrize(
    ("kind", "frozen", "starts"),
    [("loop", True, [3.0]), ("pipeline", False, [3.0, W]), ("loop", False, {"w": W, "input": 3.0})],
)
def test_an_application_runs_one_element_for_each_call(tmp_path, kind, frozen, starts):
    path = written(kind, tmp_path / "application.poplar_exec", frozen)
    assert path.decode() == str(tmp_path / "application.poplar_exec")
    context = embedded_runtime.embedded_runtime_start(path, starts, "engine")
    x, session = tf.placeholder(tf.float32, [2, 3]), tf.Session()
    results = embedded_runtime.embedded_runtime_call([x, 6], context)
    for given in (X, X**2):
        a, b = session.run(results, {x: given})
        np.testing.assert_allclose(a, 3 * given @ W, atol=1e-5)
        assert b == 7
    with pytest.raises(UserError, match=r"takes element_0 as float32\(2, 3\)"):
        embedded_runtime.embedded_runtime_call([X.T, 6], context)
    with pytest.raises(UserError, match="starts with the inputs"):
        embedded_runtime.embedded_runtime_start(path, [], "engine")


def test_an_application_of_version_1_still_runs():
    """It holds the loop above, with the weights 0 to 14."""
    path = Path(__file__).with_name("application_v1.pb")
    context = embedded_runtime.embedded_runtime_start(path, [3.0], "engine")
    a, b = tf.Session().run(embedded_runtime.embedded_runtime_call([X, 6], context))
    np.testing.assert_allclose(a, 3 * X @ np.arange(15).reshape(3, 5), atol=1e-4)
    assert b == 7


def test_an_application_whose_results_depend_on_earlier_calls_is_refused():
    with pytest.raises(UserError, match="cannot be stored"):
        compile_op(application("stateful"), [0.0])
    with pytest.raises(UserError, match="reads 0 and writes 0"):
        compile_op(tf.exp, [0.0])


@pytest.mark.parametrize("contents", [b"", b"\x7fELF" + bytes(range(200))])
def test_an_executable_from_poplar_is_refused(tmp_path, contents):
    (tmp_path / "model.popef").write_bytes(contents)
    with pytest.raises(UserError, match=r"model\.popef.*needs Poplar"):
        embedded_runtime.embedded_runtime_start(tmp_path / "model.popef", [], "engine")
