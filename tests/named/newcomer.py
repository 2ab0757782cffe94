"""A first transformer, as text in which a test makes one mistake at a time."""

SOURCE = """\
import numpy as np
import tensorflow as tf
from meshipu import mtf

def model(mesh, features, labels):
    batch, length = mtf.Dimension("batch", 4), mtf.Dimension("length", 5)
    memory, vocab = mtf.Dimension("memory", 5), mtf.Dimension("vocab", 11)
    embed, hidden = mtf.Dimension("embed", 6), mtf.Dimension("hidden", 7)
    heads, key = mtf.Dimension("heads", 2), mtf.Dimension("key", 3)
    ids = mtf.import_tf_tensor(mesh, features, [batch, length])
    x = mtf.gather(mtf.get_variable(mesh, "table", [vocab, embed]), ids, vocab)
    x += mtf.get_variable(mesh, "positions", [length, embed])
    for layer in range(2):
        w = [mtf.get_variable(mesh, f"{n}{layer}", [embed, heads, key]) for n in "qkvo"]
        h = mtf.layers.layer_norm(x, embed, name=f"norm{layer}")
        q, k, v = (mtf.einsum([h, y], reduced_dims=[embed]) for y in w[:3])
        k, v = (mtf.rename_dimension(y, "length", "memory") for y in (k, v))
        scores = mtf.einsum([q, k], [batch, heads, length, memory]) / 3**0.5
        seen = mtf.less_equal(mtf.range(mesh, memory, tf.int32), mtf.range(mesh, length, tf.int32))
        weights = mtf.softmax(mtf.where(seen, scores, -np.inf), memory)
        mixed = mtf.einsum([weights, v], reduced_dims=[memory])
        out = mtf.einsum([mixed, w[3]], reduced_dims=[heads, key])
        x = x + out
        h = mtf.layers.dense(x, hidden, reduced_dims=[embed], name=f"up{layer}")
        x += mtf.layers.dense(mtf.relu(h), embed, reduced_dims=[hidden], name=f"down{layer}")
    logits = mtf.layers.dense(x, vocab, reduced_dims=[embed], name="logits")
    targets = mtf.import_tf_tensor(mesh, labels, [batch, length])
    return mtf.layers.softmax_cross_entropy_with_logits(logits, targets, vocab)
"""


def edited(*changes):
    """The source, in which each pair of arguments replaces a text by another."""
    source = SOURCE
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def model_of(source):
    members = {"__name__": "net"}
    exec(compile(source, "net.py", "exec"), members)
    return members["model"]


def line_of(text):
    """The place of the only line of the source that has `text`."""
    (number,) = (n for n, line in enumerate(SOURCE.splitlines(), 1) if text in line)
    return f"net.py, line {number}"
