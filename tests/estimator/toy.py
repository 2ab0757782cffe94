"""A two-layer classifier, its data, and the same model in NumPy to hold it to."""

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf

MESH, RULES = "rows:2,cols:2", "batch:rows,hidden:cols"
BATCH, INPUTS, HIDDEN, CLASSES, RATE = 8, 5, 6, 3, 0.3

_rng = np.random.default_rng(0)
X = _rng.normal(size=(43, INPUTS)).astype(np.float32)
Y = _rng.integers(CLASSES, size=43).astype(np.int32)
INITIAL = {
    "w1": _rng.normal(size=(INPUTS, HIDDEN)).astype(np.float32),
    "w2": _rng.normal(size=(HIDDEN, CLASSES)).astype(np.float32),
}


def forward(mesh, features, params):
    batch = mtf.Dimension("batch", params.get("fixed_batch", int(features.shape[0])))
    inputs, classes = mtf.Dimension("inputs", INPUTS), mtf.Dimension("classes", CLASSES)
    hidden = mtf.Dimension("hidden", params.get("hidden", HIDDEN))
    dtype = mtf.VariableDType(params.get("dtype", tf.float32), activation_dtype=tf.float32)

    def weight(name, shape):
        value = np.resize(INITIAL[name], [dimension.size for dimension in shape])
        initializer = tf.constant_initializer(value)
        return mtf.get_variable(
            mesh, params.get("prefix", "") + name, shape, dtype, initializer=initializer
        )

    x = mtf.import_tf_tensor(mesh, features, [batch, inputs])
    h = mtf.tanh(mtf.einsum([x, weight("w1", [inputs, hidden])], [batch, hidden]))
    if params.get("dropout"):
        h = mtf.dropout(h, True, keep_prob=0.7)
    if params.get("mix"):
        h -= mtf.reduce_mean(h, reduced_dim=batch)
    return mtf.einsum([h, weight("w2", [hidden, classes])], [batch, classes])


def cross_entropy(logits, labels):
    batch, classes = logits.shape
    targets = mtf.one_hot(mtf.import_tf_tensor(logits.mesh, labels, [batch]), classes)
    return mtf.layers.softmax_cross_entropy_with_logits(logits, targets, classes)


def model(mesh, features, labels, params):
    logits = forward(mesh, features, params)
    if labels is None:
        return meshipu.ModelOutput(predictions={"logits": logits})
    loss = cross_entropy(logits, labels)
    optimizer = {
        "sgd": lambda: mtf.optimize.SgdOptimizer(params.get("rate", RATE)),
        "adam": lambda: mtf.optimize.AdamWeightDecayOptimizer(0.01),
        "default": lambda: None,
    }[params.get("optimizer", "sgd")]()
    return meshipu.ModelOutput(
        loss=mtf.reduce_mean(loss) if params.get("scalar") else loss,
        metrics={"mean_logit": logits},
        optimizer=optimizer,
    )


def train_input(params=None):
    return one_pass().repeat()


def one_pass():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH, drop_remainder=True)


def every_example(params=None):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)


def estimator(folder, mesh=MESH, rules=RULES, *, config=None, model=model, **arguments):
    config = meshipu.run_config(mesh, **(config or {}))
    return meshipu.Estimator(model, mesh, rules, folder, config=config, **arguments)


def weights(path):
    reader = tf.train.load_checkpoint(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def logits_of(w, x=X):
    return np.tanh(x.astype(np.float64) @ w["w1"]) @ w["w2"]


def loss_of(w, x=X, y=Y):
    logits = logits_of(w, x)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])


def rows_of(step):
    start = step % (len(X) // BATCH) * BATCH
    return slice(start, start + BATCH)


def trained(steps, rows=rows_of):
    """Plain gradient descent, by hand."""
    w1, w2 = (INITIAL[name].astype(np.float64) for name in ("w1", "w2"))
    for step in range(steps):
        x, y = X[rows(step)], Y[rows(step)]
        h = np.tanh(x @ w1)
        p = np.exp(h @ w2)
        error = (p / p.sum(1, keepdims=True) - np.eye(CLASSES)[y]) / len(y)
        w1, w2 = w1 - RATE * x.T @ (error @ w2.T * (1 - h * h)), w2 - RATE * h.T @ error
    return {"w1": w1, "w2": w2}


def assert_trained(folder, steps, rows=rows_of):
    found = weights(folder)
    assert found["global_step"] == steps
    for name, value in trained(steps, rows).items():
        np.testing.assert_allclose(found[name], value, atol=2e-5)


def assert_same(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    for name, value in first.items():
        np.testing.assert_array_equal(second[name], value, err_msg=name)
