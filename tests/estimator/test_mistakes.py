"""What a newcomer gets wrong, and what they are told."""

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ModelOutput, mtf
from meshipu.estimator.model import build_model
from tests.estimator import toy


def returning(make):
    def model(mesh, features, labels):
        return make(toy.cross_entropy(toy.forward(mesh, features, {}), labels))

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mnist", "cannot be called"),
        (lambda mesh, feature: None, "Did you mean 'features'"),
        (lambda features, labels, mode: None, "does not take `mesh`"),
        (returning(lambda loss: None), "returned None"),
        (returning(lambda loss: (loss, loss)), "returned a tuple"),
        (returning(lambda loss: ModelOutput(tf.constant(1.0))), "loss is a TensorFlow tensor"),
        (returning(lambda loss: ModelOutput(predictions={"a": loss})), "no loss"),
        (returning(lambda loss: ModelOutput(loss, predictions=loss)), "Use a dict"),
        (returning(lambda loss: ModelOutput(loss, metrics={"loss": loss})), "another name"),
        (returning(lambda loss: ModelOutput(loss, optimizer="adam")), "Mesh TensorFlow optimizer"),
        (returning(lambda loss: ModelOutput(loss, updates=[loss])), "mtf.assign"),
        (returning(mtf.stop_gradient), "nothing to train"),
    ],
)
def test_a_wrong_model(model, message, tmp_path):
    with pytest.raises(meshipu.UserError, match=message):
        meshipu.Estimator(model, model_dir=tmp_path).train(toy.train_input, steps=1)
    assert not list(tmp_path.glob("model.ckpt*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh_shape": "2x2"}, "axis:size"),
        ({"mesh_shape": "a:2", "layout": "batch:b"}, "unknown mesh axis"),
        ({"mesh_shape": "a:2", "layout": "bach:a", "strict": True}, "Did you mean 'batch'"),
        ({"seed": -1}, "seed is -1"),
        ({"seed": 1, "config": tf.estimator.RunConfig(tf_random_seed=2)}, "only one"),
        ({"steps_per_run": 0}, "at least 1"),
        ({"batch_size": 8.0}, "whole number"),
        ({"batch_size": 4}, "batches of 8"),
        ({"settings": {"f": len}}, "JSON"),
        ({"warm_start_from": 3}, "Give a path"),
        ({"warm_start_from": "no/such/run"}, "no folder or checkpoint"),
    ],
)
def test_a_wrong_argument(arguments, message, tmp_path):
    with pytest.raises(meshipu.UserError, match=message):
        meshipu.Estimator(toy.model, model_dir=tmp_path, **arguments).train(toy.one_pass, steps=1)


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (toy.one_pass(), "inside a function"),
        (lambda: None, "gave None"),
        (lambda: toy.one_pass().map(lambda x, y: (x, y, y)), "3 values"),
        (lambda: toy.one_pass().map(lambda x, y: x), "no loss"),
        (lambda: toy.every_example().concatenate(toy.one_pass()).rebatch([3, 5]), "fixed batch"),
    ],
)
def test_a_wrong_input(input_fn, message, tmp_path):
    with pytest.raises(meshipu.UserError, match=message):
        meshipu.Estimator(toy.model, model_dir=tmp_path).train(input_fn, steps=1)


def test_using_labels_to_predict_gets_a_hint(trained):
    estimator = meshipu.Estimator(returning(lambda loss: loss), model_dir=trained)
    with pytest.raises(ValueError, match="`labels` is None"):
        next(estimator.predict(toy.one_pass))


def test_forgetting_to_batch_gets_a_hint(tmp_path):
    with pytest.raises(ValueError, match=r"features of shape \(5,\).*dataset.batch"):
        meshipu.Estimator(toy.model, model_dir=tmp_path).train(lambda: toy.one_pass().unbatch())


def test_float64_features_get_a_hint(tmp_path):
    batch = toy.X[:8].astype(float), toy.Y[:8]
    with pytest.raises(ValueError, match=r"astype\('float32'\)"):
        meshipu.Estimator(toy.model, model_dir=tmp_path).train(lambda: batch, steps=1)


def test_a_check_refuses_what_would_never_end_or_never_agree():
    with pytest.raises(meshipu.UserError, match=r"take\(3\)"):
        meshipu.check_layouts(toy.model, toy.one_pass().repeat())
    with pytest.raises(meshipu.UserError, match="needs a seed"):
        meshipu.check_layouts(toy.model, [(toy.X[:8], toy.Y[:8])], seed=None)


def test_an_optimizer_may_compute_the_gradients():
    class Halving(mtf.optimize.SgdOptimizer):
        def gradients(self, loss, variables):
            return [mtf.gradients([loss * 0.5], [variables[0].value])[0], None]

    model = returning(lambda loss: ModelOutput(loss, optimizer=Halving(toy.RATE)))
    with tf.Graph().as_default():
        tf.train.create_global_step()
        built = build_model(model, tf.constant(toy.X[:8]), tf.constant(toy.Y[:8]), "train")
        lowering = meshipu.Lowering(built.graph, {built.mesh: meshipu.MeshImpl([], [])})
        gradients = {name: lowering.export_to_tf_tensor(x) for name, x in built.gradients.items()}
        with tf.train.MonitoredSession() as session:
            found = session.run(gradients)
    assert list(found) == ["w1"]
    whole = (toy.INITIAL["w1"] - toy.trained(1)["w1"]) / toy.RATE
    assert found["w1"] == pytest.approx(whole / 2, abs=1e-6)
