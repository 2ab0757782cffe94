"""The steps of a random graph. Each takes the case and a value, and returns a new value."""

import math

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checked_indices, mtf
from meshipu.named.corrections.indices import unchecked

KINDS = []


def kind(accepts):
    def register(step):
        step.accepts = accepts
        KINDS.append(step)
        return step

    return register


on_floats = kind(lambda dtype: dtype.is_floating)
on_numbers = kind(lambda dtype: dtype != tf.bool)
on_anything = kind(lambda dtype: True)


def contract(operands, names):
    equation = ",".join("".join(v.names) for v in operands) + "->" + "".join(names)
    product = tf.einsum(equation, *(tf.cast(v.expected, tf.float64) for v in operands))
    return tf.cast(product, operands[0].expected.dtype)


# Element-wise steps.

SMOOTH = {
    "sin": (mtf.sin, tf.sin),
    "cos": (mtf.cos, tf.cos),
    "tanh": (mtf.tanh, tf.tanh),
    "sigmoid": (mtf.sigmoid, tf.sigmoid),
    "softplus": (mtf.softplus, tf.nn.softplus),
    "elu": (mtf.elu, tf.nn.elu),
    "swish": (mtf.swish, lambda x: x * tf.sigmoid(x)),
    "gelu": (mtf.gelu, lambda x: x * tf.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "exp": (lambda x: mtf.exp(x / 2), lambda x: tf.exp(x / 2)),
    "log": (lambda x: mtf.log(x * x + 1), lambda x: tf.log(x * x + 1)),
    "sqrt": (lambda x: mtf.sqrt(mtf.square(x) + 1), lambda x: tf.sqrt(x * x + 1)),
    "rsqrt": (lambda x: mtf.rsqrt(x * x + 1), lambda x: (x * x + 1) ** -0.5),
    "reciprocal": (lambda x: 1 / (x * x + 1), lambda x: 1 / (x * x + 1)),
    "pow": (lambda x: mtf.pow(x / 2, 3.0), lambda x: x * x * x / 8),
    "affine": (lambda x: 1.5 - x * 0.75, lambda x: 1.5 - x * 0.75),
}
KINKED = {
    "relu": (mtf.relu, tf.nn.relu),
    "leaky_relu": (lambda x: mtf.leaky_relu(x, 0.25), lambda x: tf.where_v2(x > 0, x, x / 4)),
    "abs": (mtf.abs, tf.abs),
    "sign": (mtf.sign, tf.sign),
}


@on_floats
def smooth(case, x):
    name = case.choice(list(SMOOTH))
    return case.apply(name, SMOOTH[name][0], SMOOTH[name][1](x.expected), x.names, x)


@on_floats
def kinked(case, x):
    name, x = case.choice(list(KINKED)), case.decisive(x)
    return case.apply(name, KINKED[name][0], KINKED[name][1](x.expected), x.names, x)


@on_floats
def poisoned_padding(case, x):
    """Divides by, or takes the logarithm of, positive inputs: padding of zeros turns infinite."""
    y = case.leaf(x.sizes, values=case.rng.integers(16, 33, list(x.sizes.values())) / 16)
    if case.chance(0.5):
        return case.binary("divide", mtf.divide, tf.divide, x, y)
    return case.binary("log", lambda a, b: a + mtf.log(b), lambda a, b: a + tf.log(b), x, y)


@on_numbers
def arithmetic(case, x):
    name = case.choice(["add", "sub", "multiply"])
    reference = tf.subtract if name == "sub" else getattr(tf, name)
    return case.binary(name, getattr(mtf, name), reference, x, case.partner(x))


@on_numbers
def min_max(case, x):
    name, reference = case.choice([("maximum", tf.maximum), ("minimum", tf.minimum)])
    x, y = case.decisive(x), case.decisive(case.partner(x))
    return case.binary(name, getattr(mtf, name), reference, x, y, exact=True)


@on_numbers
def compare(case, x):
    name = case.choice(["less", "greater_equal", "equal", "not_equal"])
    x, y = case.decisive(x), case.decisive(case.partner(x))
    return case.binary(name, getattr(mtf, name), getattr(tf, name), x, y)


@kind(lambda dtype: dtype.is_integer)
def integer_division(case, x):
    """Padding must not be divided by: TensorFlow raises on an integer zero."""
    y = case.leaf(x.sizes, x.dtype, case.rng.integers(1, 4, list(x.sizes.values())))
    name = case.choice(["floordiv", "mod"])
    return case.binary(name, getattr(mtf, name), getattr(tf, name), x, y)


@on_anything
def where(case, x):
    mask, y = case.partner(x, tf.bool, new=0), case.partner(x)
    names = x.names + y.without(*x.names)
    expected = tf.where_v2(*(v.along(names) for v in (mask, x, y)))
    return case.apply(f"where {mask.label}", mtf.where, expected, names, mask, x, y, exact=True)


@on_anything
def cast(case, x):
    if x.dtype.is_floating:
        through = tf.float64 if x.dtype == tf.float32 or x.dtype == tf.float64 else tf.float32
        return case.apply(
            "cast and back",
            lambda t: mtf.cast(mtf.cast(t, through), t.dtype),
            x.expected,
            x.names,
            x,
        )
    expected = tf.cast(x.expected, tf.float64)
    return case.apply("cast", lambda t: mtf.cast(t, case.float), expected, x.names, x, exact=True)


# Reductions and products.


@on_numbers
def reduce(case, x):
    name = case.choice(["sum", "mean", "max", "min"])
    picks = name in ("max", "min")
    x = case.decisive(x) if picks else x
    kept = case.some(x.names, 0, len(x.names) - 1)
    ordered, axes = x.along(kept + x.without(*kept)), list(range(len(kept), len(x.names)))
    function, shape = getattr(tf, f"reduce_{name}"), [x.dim(n) for n in kept]
    expected = function(ordered, axes)
    build = getattr(mtf, f"reduce_{name}")
    return case.apply(name, lambda t: build(t, output_shape=shape), expected, kept, x)


@kind(lambda dtype: dtype == tf.bool)
def any_all(case, x):
    name, over = case.choice(["reduce_any", "reduce_all"]), case.choice(x.names)
    build, expected = getattr(mtf, name), getattr(tf, name)(x.expected, x.axis(over))
    return case.apply(
        name, lambda t: build(t, reduced_dim=x.dim(over)), expected, x.without(over), x
    )


@on_numbers
def einsum(case, x):
    operands = [x, case.partner(x, new=2)]
    sizes = x.sizes | operands[1].sizes
    if case.chance(0.3):
        operands.append(case.leaf({n: sizes[n] for n in case.some(list(sizes), 0, 2)}, x.dtype))
    names = case.some(list(sizes), 0, 4)
    shape = [(name, sizes[name]) for name in names]
    label = "einsum with " + " and ".join(v.label for v in operands[1:])
    expected = contract(operands, names)
    return case.apply(label, lambda *ts: mtf.einsum(ts, shape), expected, names, *operands)


@on_numbers
def cumsum(case, x):
    name, exclusive = case.choice(x.names), case.chance(0.5)
    expected = tf.cumsum(x.expected, x.axis(name), exclusive)
    label = f"cumsum {name} {exclusive}"
    return case.apply(label, lambda t: mtf.cumsum(t, x.dim(name), exclusive), expected, x.names, x)


@on_floats
def softmax(case, x):
    name, over = case.choice(["softmax", "log_softmax", "reduce_logsumexp"]), case.choice(x.names)
    extra = case.choice([None, None, 0.5])
    total = tf.reduce_sum(tf.exp(x.expected), x.axis(over), keepdims=True)
    log_total = tf.log(total + (0 if extra is None else math.exp(extra)))
    expected, names = {
        "softmax": (tf.exp(x.expected - log_total), x.names),
        "log_softmax": (x.expected - log_total, x.names),
        "reduce_logsumexp": (tf.squeeze(log_total, x.axis(over)), x.without(over)),
    }[name]
    build = getattr(mtf, name)
    return case.apply(f"{name} {over}", lambda t: build(t, x.dim(over), extra), expected, names, x)


@on_floats
def cross_entropy(case, x):
    over = case.choice(x.names)
    names, size = x.without(over), x.sizes[over]
    if case.chance(0.7):
        shape = {name: x.sizes[name] for name in names}
        labels = case.rng.integers(-1, size, list(shape.values()))
        targets = case.leaf(shape, case.choice([tf.int32, tf.int64]), labels)
        weights = tf.one_hot(labels, size, dtype=tf.float64)
    else:
        targets = case.leaf(x.sizes, values=case.rng.integers(0, 4, list(x.sizes.values())) / 8)
        weights = targets.along([*names, over])
    expected = -tf.reduce_sum(weights * tf.nn.log_softmax(x.along([*names, over])), -1)

    def build(logits, targets):
        return mtf.layers.softmax_cross_entropy_with_logits(logits, targets, x.dim(over))

    return case.apply(f"cross-entropy {over} {targets.label}", build, expected, names, x, targets)


@on_floats
def layer_norm(case, x):
    over = case.choice(x.names)
    centred = x.expected - tf.reduce_mean(x.expected, x.axis(over), keepdims=True)
    expected = centred / tf.sqrt(tf.reduce_mean(centred**2, x.axis(over), keepdims=True) + 0.25)
    name = f"norm_{len(case.values)}"
    return case.apply(
        f"norm {over}",
        lambda t: mtf.layers.layer_norm(t, x.dim(over), 0.25, name),
        expected,
        x.names,
        x,
    )


# Steps that pick entries.


@on_numbers
def top_k(case, x):
    x = case.decisive(x)
    over, (k_name,) = case.choice(x.names), case.new_dims(1, x.names)
    k_dim, rest = mtf.Dimension(k_name, case.integer(1, x.sizes[over])), x.without(over)
    rows = x.along([*rest, over])
    order = np.argsort(-rows.numpy(), kind="stable")[..., : k_dim.size].astype(np.int32)
    with case.model:
        values, indices = mtf.top_k(x.tensor, x.dim(over), k_dim)
    case.used.add(x)
    case.record(f"top_k {over}: indices", indices, tf.constant(order), [*rest, k_name])
    expected = tf.gather(rows, order, batch_dims=len(rest))
    return case.record(f"top_k {over}", values, expected, [*rest, k_name], x.exact)


@on_numbers
def argmax(case, x):
    x = case.decisive(x)
    over = case.choice(x.names)
    expected = tf.constant(np.argmax(x.expected.numpy(), x.axis(over)).astype(np.int32))
    return case.apply("argmax", lambda t: mtf.argmax(t, x.dim(over)), expected, x.without(over), x)


@on_anything
def gather(case, x):
    over = case.choice(x.names)
    sizes = {n: x.sizes[n] for n in case.some(x.without(over))}
    sizes |= case.new_dims(case.integer(0, 2), x.names, sizes=[1, 2, 3, 5])
    dtype = case.choice([tf.int32, tf.int32, tf.int64, tf.uint8])
    lowest = 0 if dtype.is_unsigned else -1
    values = case.rng.integers(lowest, x.sizes[over] + 1, list(sizes.values()))
    indices = case.leaf(sizes, dtype, values)
    names = x.without(over) + indices.without(*x.names)
    hits = tf.one_hot(tf.cast(indices.along(names), tf.int32), x.sizes[over], dtype=tf.float64)
    picked = tf.reduce_sum(hits * tf.cast(x.along([*names, over]), tf.float64), -1)
    expected, label = tf.cast(picked, x.expected.dtype), f"gather {over} at {indices.label}"

    def build(t, i):
        with checked_indices() if np.max(values) < x.sizes[over] else unchecked():
            return mtf.gather(t, i, x.dim(over))

    return case.apply(label, build, expected, names, x, indices, exact=True)


@kind(lambda dtype: dtype.is_integer)
def one_hot(case, x):
    ((name, size),) = case.new_dims(1, x.names).items()
    on, off = case.choice([(1.0, 0.0), (0.5, -0.25)])
    hits = x.expected.numpy()[..., None] == np.arange(size)
    case.has_stray_indices |= not np.all(hits.any(-1) | (x.expected.numpy() == -1))

    def build(t):
        return mtf.one_hot(t, mtf.Dimension(name, size), on, off, case.float)

    expected = tf.constant(np.where(hits, on, off))
    return case.apply(f"one_hot {on}", build, expected, [*x.names, name], x, exact=True)


@on_numbers
def positions(case, x):
    name = case.choice(x.names)
    shape = [size if n == name else 1 for n, size in x.sizes.items()]
    expected = x.expected + np.arange(x.sizes[name]).reshape(shape) + 1

    def build(t):
        return t + mtf.range(t.mesh, x.dim(name), t.dtype) + mtf.ones_like(t)

    return case.apply(f"add range {name}", build, expected, x.names, x)


# Steps that move entries.


@on_anything
def reshape(case, x):
    factors, left = [], x.tensor.size
    for _ in range(case.integer(0, 3)):
        factors.append(case.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= factors[-1]
    sizes = [*factors, left]
    names = list(case.new_dims(len(sizes)))
    expected, shape = tf.reshape(x.expected, sizes), list(zip(names, sizes))
    return case.apply("reshape", lambda t: mtf.reshape(t, shape), expected, names, x, exact=True)


@on_anything
def rename(case, x):
    """Keeps the sizes and changes any of the names, which may swap the mesh axes."""
    names = case.some(x.names + list(case.new_dims(2, x.names)), len(x.names), len(x.names))
    shape = list(zip(names, x.sizes.values()))
    return case.apply("rename", lambda t: mtf.reshape(t, shape), x.expected, names, x, exact=True)


@on_anything
def broadcast(case, x):
    sizes = x.sizes | case.new_dims(case.integer(0, 1), x.names)
    names = case.some(list(sizes), len(sizes))
    build = mtf.transpose if len(names) == len(x.names) else mtf.broadcast
    shape = [(name, sizes[name]) for name in names]
    expected = tf.broadcast_to(x.along(names), [size for _, size in shape])
    return case.apply(build.__name__, lambda t: build(t, shape), expected, names, x, exact=True)


@on_anything
def slice_(case, x):
    name = case.choice(x.names)
    start = case.integer(0, x.sizes[name] - 1)
    size = case.integer(1, x.sizes[name] - start)
    expected = tf.gather(x.expected, np.arange(start, start + size), axis=x.axis(name))
    label = f"slice {name} from {start}"
    return case.apply(
        label, lambda t: mtf.slice(t, start, size, name), expected, x.names, x, exact=True
    )


@on_anything
def pad(case, x):
    name, margins = case.choice(x.names), [case.integer(0, 3), case.integer(0, 3)]
    expected = tf.pad(x.expected, [margins if n == name else [0, 0] for n in x.names])
    label = f"pad {name} {margins}"
    return case.apply(label, lambda t: mtf.pad(t, margins, name), expected, x.names, x, exact=True)


@on_anything
def concat(case, x):
    name = case.choice(x.names)
    y = case.leaf(x.sizes | {name: case.integer(1, 4)}, x.dtype)
    parts = case.some([x, y, x], 2)
    expected = tf.concat([v.expected for v in parts], x.axis(name))
    label = f"concat {name} {[v.sizes[name] for v in parts]}"
    return case.apply(label, lambda *ts: mtf.concat(list(ts), name), expected, x.names, *parts)


@on_anything
def split(case, x):
    name = case.choice(x.names)
    cuts = sorted({0, x.sizes[name], *(case.integer(0, x.sizes[name]) for _ in range(2))})
    sizes = [int(n) for n in np.diff(cuts)]
    which = case.integer(0, len(sizes) - 1)
    expected = tf.split(x.expected, sizes, x.axis(name))[which]
    label = f"split {name} {sizes}, part {which}"
    return case.apply(
        label, lambda t: mtf.split(t, x.dim(name), sizes)[which], expected, x.names, x, exact=True
    )


@on_anything
def stack(case, x):
    parts = case.some([x, case.leaf(x.sizes, x.dtype), x], 2)
    (name,), axis = case.new_dims(1, x.names), case.integer(0, len(x.names))
    expected, names = tf.stack([v.expected for v in parts]), [name, *x.names]
    return case.apply("stack", lambda *ts: mtf.stack(list(ts), name, axis), expected, names, *parts)


@on_anything
def unstack(case, x):
    name = case.choice(x.names)
    which = case.integer(0, x.sizes[name] - 1)
    expected, names = tf.gather(x.expected, which, axis=x.axis(name)), x.without(name)
    label = f"unstack {name}, part {which}"
    return case.apply(
        label, lambda t: mtf.unstack(t, x.dim(name))[which], expected, names, x, exact=True
    )


def shifted(x, name, offsets, wrap):
    """`x` moved along `name` by `offsets`, an array that broadcasts against its other axes."""
    size, rest = x.sizes[name], x.without(name)
    rows = x.along([*rest, name])
    sources = np.broadcast_to(np.arange(size) - np.asarray(offsets)[..., None], rows.shape)
    moved = tf.gather(rows, sources % size, batch_dims=len(rest))
    inside = wrap | ((sources >= 0) & (sources < size))
    return tf.where_v2(inside, moved, tf.zeros_like(moved)), [*rest, name]


@on_anything
def shift(case, x):
    name, wrap = case.choice(x.names), case.chance(0.5)
    offset = case.integer(-x.sizes[name] - 1, x.sizes[name] + 1)
    expected, names = shifted(x, name, offset, wrap)
    label = f"shift {name} by {offset}, wrap {wrap}"
    return case.apply(
        label, lambda t: mtf.shift(t, offset, x.dim(name), wrap), expected, names, x, exact=True
    )


@on_numbers
def dynamic_shift(case, x):
    name, wrap = case.choice(x.names), case.chance(0.5)
    offsets = case.leaf({n: x.sizes[n] for n in case.some(x.without(name))}, tf.int32)
    expected, names = shifted(x, name, offsets.along(x.without(name)), wrap)

    def build(t, offsets):
        return mtf.dynamic_shift(t, offsets, x.dim(name), wrap)

    return case.apply(f"dynamic_shift {name}", build, expected, names, x, offsets, exact=True)
