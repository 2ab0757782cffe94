"""What every Estimator guarantees of its folder, whoever wired its spec."""

import json
import os
import shutil
import threading
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint, mtf
from tests.estimator import hand_wired, toy
from tests.estimator.plain import fed, numbers, steps_saved

pytestmark = pytest.mark.conformance

EVERY_STEP = {"save_checkpoints_steps": 1}


def endless():
    return numbers(1000)


def wired(folder, wiring="restore saver", warm_start_from=None, **params):
    model_fn = hand_wired.model_fn(wiring)
    return tf.estimator.Estimator(model_fn, str(folder), None, params, warm_start_from)


def test_a_hand_wired_spec_resumes_its_step_seed_and_input_without_the_state_file(tmp_path):
    wired(tmp_path / "a", dropout=True).train(toy.train_input, steps=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    wired(tmp_path / "a", dropout=True).train(toy.train_input, max_steps=6)
    for steps in (2, 3, 6):
        (tmp_path / "b/checkpoint").unlink()
        wired(tmp_path / "b", dropout=True).train(toy.train_input, max_steps=steps)
    toy.assert_same(tmp_path / "a", tmp_path / "b")
    toy.assert_same(tmp_path / "a/model.ckpt-2", tmp_path / "b/model.ckpt-2")


def test_a_hand_wired_spec_lists_every_mismatch_and_casts(trained, caplog):
    with pytest.raises(meshipu.CheckpointError, match=r"(?s)misshapen: w1.*misshapen: w2"):
        wired(trained, hidden=4).train(toy.train_input, steps=1)
    wired(trained, dtype=tf.float64).train(toy.train_input, steps=1)
    toy.assert_trained(trained, 9)
    assert "from float32 to float64" in caplog.text


def test_a_stock_program_still_finds_the_files_that_it_named(tmp_path):
    def wire():
        hook = tf.train.CheckpointSaverHook(str(tmp_path), None, 2, checkpoint_basename="net.ckpt")
        return {"training_hooks": [hook]}

    fed(tmp_path, endless, wire=wire, steps=2.5)
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "net.ckpt-3")
    with tf.Graph().as_default(), tf.Session() as session:
        saver = tf.train.import_meta_graph(str(tmp_path / "net.ckpt-3.meta"))
        saver.restore(session, str(tmp_path / "net.ckpt-3"))
        assert session.run(tf.trainable_variables()) == [0 + 1 + 2]


def test_training_that_never_moves_the_step_is_kept(tmp_path):
    def model_fn(features, mode):
        total = tf.get_variable("total", [], tf.int64, tf.zeros_initializer())
        train_op = tf.assign_add(total, features[0])
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op)

    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    assert estimator.train(lambda: numbers(5)).get_variable_value("total") == 10
    assert not (tmp_path / "damaged").exists()


def saver(**options):
    return tf.train.Saver(**{"max_to_keep": 100} | options)


def hook(folder, **options):
    return {"training_hooks": [tf.train.CheckpointSaverHook(str(folder), None, 1, **options)]}


WAYS_TO_KEEP = {
    "scaffold": lambda _: {"scaffold": tf.train.Scaffold(saver=saver())},
    "all": lambda _: {"scaffold": tf.train.Scaffold(saver=saver(max_to_keep=None))},
    "collection": lambda _: tf.add_to_collection(tf.GraphKeys.SAVERS, saver()) or {},
    "hook": lambda folder: hook(folder, saver=saver()),
    "hook's scaffold": lambda folder: hook(folder, scaffold=tf.train.Scaffold(saver=saver())),
}


@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_every_way_of_asking_to_keep_checkpoints_is_honoured_and_remembered(way, tmp_path):
    arguments = {"config": EVERY_STEP, "kind": meshipu.SafeEstimator, "steps": 7}
    fed(tmp_path, endless, wire=lambda: WAYS_TO_KEEP[way](tmp_path), **arguments)
    fed(tmp_path, endless, **arguments)
    assert steps_saved(tmp_path) == list(range(15))


@pytest.mark.parametrize(("config", "own", "kept"), [(7, 5, 7), (5, 2, 2), (3, 6, 6)])
def test_of_the_numbers_that_are_not_defaults_the_largest_holds(config, own, kept, tmp_path):
    def wire():
        return hook(tmp_path, saver=saver(max_to_keep=own))

    fed(tmp_path, endless, wire=wire, config={"keep_checkpoint_max": config}, steps=9)
    assert steps_saved(tmp_path) == list(range(10 - kept, 10))


def test_checkpoints_whose_run_recorded_no_wish_are_kept(tmp_path):
    fed(tmp_path, endless, config=EVERY_STEP, steps=2)
    for file in tmp_path.glob("*.meshipu.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"retention": None}))
    for _ in range(2):
        fed(tmp_path, endless, config=EVERY_STEP, steps=4)
    assert steps_saved(tmp_path) == [0, 1, 2, 6, 7, 8, 9, 10]


def test_a_span_of_hours_runs_on_through_a_restart(tmp_path, monkeypatch):
    config = EVERY_STEP | {"keep_checkpoint_max": 1, "keep_checkpoint_every_n_hours": 1}
    two_hours_ago = time.time() - 7200
    with monkeypatch.context() as patch:
        patch.setattr("meshipu.checkpoint.store.time.time", lambda: two_hours_ago)
        fed(tmp_path, lambda: numbers(0), config=config)
    fed(tmp_path, endless, config=EVERY_STEP, steps=3)
    assert steps_saved(tmp_path) == [0, 3]


@pytest.mark.parametrize("use", ["evaluate", "predict", "predictor", "export", "warm start"])
def test_training_does_not_delete_a_checkpoint_that_is_being_read(use, tmp_path):
    def train(steps):
        config = EVERY_STEP | {"keep_checkpoint_max": 1}
        toy.estimator(tmp_path / "run", None, None, config=config).train(
            toy.train_input, None, steps
        )

    def model(mesh, features, labels, params):
        if not overtaken:
            overtaken.append(threading.Thread(target=train, args=[2]))
            overtaken[0].start()
            overtaken[0].join()
        return toy.model(mesh, features, labels, params)

    overtaken, x = [], toy.X[: toy.BATCH]
    train(1)
    estimator = toy.estimator(tmp_path / "run", None, None, model=model)
    if use == "evaluate":
        assert estimator.evaluate(toy.every_example)["global_step"] == 1
    elif use == "export":
        export = os.fsdecode(estimator.export_saved_model(tmp_path / "export"))
        toy.assert_trained(f"{export}/variables/variables", 1)
    elif use == "warm start":
        new = toy.estimator(tmp_path / "new", None, None, warm_start_from=tmp_path / "run")
        late = tf.train.SessionRunHook()
        late.begin = lambda: train(2)
        loss = new.evaluate(toy.every_example, hooks=[late])["loss"]
        assert loss == pytest.approx(toy.loss_of(toy.trained(1)), rel=1e-5)
        return
    else:
        if use == "predict":
            rows = estimator.predict(lambda: tf.data.Dataset.from_tensors(x))
            logits = [row["logits"] for row in rows]
        else:
            logits = estimator.predictor()(x)["logits"]
        np.testing.assert_allclose(logits, toy.logits_of(toy.trained(1), x), atol=1e-4)
    assert steps_saved(tmp_path / "run") == [1, 3]
    train(1)
    assert steps_saved(tmp_path / "run")[0] > 1


@pytest.mark.timeout(120)
def test_the_newest_checkpoint_can_always_be_found_while_training_drops_them(tmp_path, caplog):
    config = EVERY_STEP | {"keep_checkpoint_max": 1, "checkpoint_save_graph_def": False}
    fed(tmp_path, endless, config=config, steps=1)
    trainer = threading.Thread(target=lambda: fed(tmp_path, endless, config=config, steps=60))
    trainer.start()
    steps = []
    while trainer.is_alive():
        steps.append(checkpoint.inspect(tmp_path).step)
        assert not any(verdict.problem for verdict in checkpoint.verify(tmp_path))
    assert steps == sorted(steps)
    assert "damaged" not in caplog.text


def weighted(initializer, hooks=()):
    def model_fn(features, mode):
        w = tf.get_variable("w", [], initializer=initializer)
        hook_list = [make(w) for make in hooks]
        return tf.estimator.EstimatorSpec(
            mode, w * tf.to_float(features), prediction_hooks=hook_list
        )

    return model_fn


def test_weights_that_nothing_has_loaded_are_not_used(tmp_path):
    def predictions(model_fn):
        return list(tf.estimator.Estimator(model_fn, str(tmp_path)).predict(lambda: numbers(3)))

    def loading(w):
        hook = tf.train.SessionRunHook()
        hook.after_create_session = lambda session, _: w.load(2.0, session)
        return hook

    with pytest.raises(meshipu.CheckpointError, match="untrained"):
        predictions(weighted(tf.random_normal_initializer()))
    with pytest.raises(meshipu.CheckpointError, match="untrained"):
        next(wired(tmp_path).predict(toy.one_pass))
    assert predictions(weighted(tf.random_normal_initializer(), [loading])) == [0, 2, 4]
    assert predictions(weighted(tf.constant_initializer(3))) == [0, 3, 6]


def table_model(layout):
    def model_fn(mode):
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        table = mtf.get_variable(mesh, "table", mtf.convert_to_shape("vocab:5,width:3"))
        moving = {"trainable": False, "initializer": tf.random_normal_initializer()}
        mtf.get_variable(mesh, "norm/moving_mean", table.shape[1:], **moving)
        loss = mtf.reduce_sum(table)
        lowering = meshipu.Lowering(graph, {mesh: meshipu.MeshImpl("all:2", layout, [""] * 2)})
        step = tf.assign_add(tf.train.get_global_step(), 1)
        loss = lowering.export_to_tf_tensor(loss)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    return lambda features, mode: model_fn(mode)


@pytest.mark.parametrize("layout", ["vocab:all", "width:all"])
def test_a_warm_start_follows_a_new_vocabulary_and_brings_statistics(layout, tmp_path):
    def train(folder, warm=None):
        estimator = tf.estimator.Estimator(table_model(layout), folder, warm_start_from=warm)
        return toy.weights(estimator.train(endless, steps=1).model_dir)

    before, after, source = (str(tmp_path / name) for name in ("before", "after", "old"))
    (tmp_path / "before").write_text("a\nb\nc\nd\ne\n")
    (tmp_path / "after").write_text("d\na\nunseen\ne\nb\n")
    old, vocabulary = train(source), {"table": tf.estimator.VocabInfo(after, 5, 0, before)}
    new = train(str(tmp_path / "new"), tf.estimator.WarmStartSettings(source, ".*", vocabulary))
    expected = np.insert(old["table"][[3, 0, 4, 1]], 2, 0, axis=0)
    np.testing.assert_array_equal(new["table"], expected)
    np.testing.assert_array_equal(new["norm/moving_mean"], old["norm/moving_mean"])


def test_a_hand_wired_export_takes_any_number_of_examples(trained, tmp_path):
    def receive():
        x = tf.placeholder(tf.float32, [None, toy.INPUTS])
        return tf.estimator.export.TensorServingInputReceiver(x, {"x": x})

    def model_fn(features, mode, params, config):
        batch = tf.reshape(features, [toy.BATCH, toy.INPUTS])
        return hand_wired.model_fn()(batch, None, mode, params, config)

    estimator = tf.estimator.Estimator(model_fn, str(trained), params={})
    export = estimator.export_saved_model(str(tmp_path / "export"), receive)
    serve = tf.saved_model.load_v2(os.fsdecode(export)).signatures["serving_default"]
    for count in (1, 8, 19):
        logits = serve(x=tf.constant(toy.X[:count]))["logits"]
        np.testing.assert_allclose(logits, toy.logits_of(toy.trained(8))[:count], atol=1e-4)
