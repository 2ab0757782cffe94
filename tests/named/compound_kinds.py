"""More steps of a random graph: windows, a user's own functions, loops, state and chance."""

import math

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import mtf
from tests.named.operation_kinds import on_floats, on_numbers


@on_floats
def convolve(case, x, rank=2, transposed=False):
    x = case.with_rank(x, rank + 1)
    *spatial, channels = x.names[-rank - 1 :]
    padding = case.choice(["SAME", "VALID"])
    strides = [1, *(case.integer(1, 2) for _ in spatial), 1]
    *window_names, outputs = case.new_dims(rank + 1, x.names)
    windows = [case.integer(1, min(3, x.sizes[name])) for name in spatial]
    ends = [(channels, x.sizes[channels]), (outputs, case.integer(1, 4))]
    kernel = case.leaf(dict([*zip(window_names, windows), *ends[:: -1 if transposed else 1]]))
    images = tf.reshape(x.expected, [-1, *x.expected.shape[-rank - 1 :]])
    if transposed:
        sizes = [
            x.sizes[name] * stride + (max(window - stride, 0) if padding == "VALID" else 0)
            for name, window, stride in zip(spatial, windows, strides[1:])
        ]
        shape = [images.shape[0], *sizes, ends[1][1]]
        result = tf.nn.conv_transpose(images, kernel.expected, shape, strides, padding)
    else:
        result = getattr(tf.nn, f"conv{rank}d")(images, kernel.expected, strides, padding)
    expected = tf.reshape(result, [*x.expected.shape[: -rank - 1], *result.shape[1:]])
    operation = getattr(mtf, f"Conv{rank}d{'Transpose' * transposed}Operation")

    def build(t, kernel):
        return operation(t, kernel, strides, padding).outputs[0]

    label = f"{operation.__name__} {strides} {padding} with {kernel.label}"
    return case.apply(label, build, expected, [*x.names[:-1], outputs], x, kernel)


@on_floats
def convolve_transposed(case, x):
    return convolve(case, x, transposed=True)


@on_floats
def convolve_3d(case, x):
    return convolve(case, x, rank=3)


@on_floats
def convolve_3d_transposed(case, x):
    return convolve(case, x, rank=3, transposed=True)


@on_floats
def pool(case, x):
    rank, name = case.choice([2, 2, 3]), case.choice(["max", "avg"])
    x = case.decisive(case.with_rank(x, rank + 1))
    *batch, channels = sizes = list(x.sizes.values())
    batch, spatial = batch[:-rank], batch[-rank:]
    windows = tuple(case.integer(min(2, size), min(3, size)) for size in spatial)
    counts = [size // window for size, window in zip(spatial, windows)]
    covered = tf.slice(x.expected, [0] * len(sizes), [*batch, *np.multiply(counts, windows), -1])
    blocks = tf.reshape(covered, [-1, *np.ravel([counts, windows], "F"), channels])
    order = [0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 1, 2)]
    rows = tf.reshape(tf.transpose(blocks, order), [-1, math.prod(windows)])
    pooled = (tf.reduce_max if name == "max" else tf.reduce_mean)(rows, 1)
    build = getattr(mtf.layers, f"{name}_pool{rank}d")
    expected = tf.reshape(pooled, [*batch, *counts, channels])
    return case.apply(f"{name} pool {windows}", lambda t: build(t, windows), expected, x.names, x)


@on_floats
def own_function_along_a_dimension(case, x):
    name = case.choice(x.names)

    def mirror(t):
        return tf.sin(t) * tf.reverse(t, [x.axis(name)])

    def build(t):
        return mtf.slicewise(mirror, [t], splittable_dims=(t.shape - x.dim(name)).dims)

    return case.apply(f"slicewise along {name}", build, mirror(x.expected), x.names, x)


@on_floats
def own_function_with_shared_weights(case, x):
    """The gradient of an input that lacks a split dimension is a sum over devices."""
    weights = case.leaf({x.names[-1]: x.sizes[x.names[-1]]})

    def mix(t, w):
        return tf.cos(t) * w

    def build(t, w):
        return mtf.slicewise(mix, [t, w], splittable_dims=t.shape.dims)

    expected = mix(x.expected, weights.expected)
    return case.apply("slicewise with weights", build, expected, x.names, x, weights)


@on_floats
def own_function_with_several_outputs(case, x):
    counts, which = case.leaf(x.sizes, tf.int32), case.integer(0, 1)

    def several(t, n):
        return tf.sin(t) * tf.cast(n, t.dtype), t * t, n + 1

    def build(t, n):
        dtypes = [t.dtype, t.dtype, n.dtype]
        return mtf.slicewise(several, [t, n], [t.shape] * 3, dtypes, t.shape.dims)[which]

    expected = several(x.expected, counts.expected)[which]
    return case.apply(f"slicewise, output {which}", build, expected, x.names, x, counts)


@on_floats
def recompute(case, x):
    name = case.choice(x.names)

    def build(t):
        return mtf.recompute_grad(lambda u: mtf.log_softmax(mtf.tanh(u), x.dim(name)), [t])

    expected = tf.nn.log_softmax(tf.tanh(x.expected), x.axis(name))
    return case.apply(f"recompute along {name}", build, expected, x.names, x)


@on_floats
def stop_gradient(case, x):
    expected = x.expected * tf.stop_gradient(x.expected)
    return case.apply("stop_gradient", lambda t: t * mtf.stop_gradient(t), expected, x.names, x)


@on_floats
def observe(case, x):
    def build(t):
        total = mtf.scalar_summary(f"total_{len(case.values)}", mtf.reduce_sum(t)).outputs[0]
        t = mtf.Print(mtf.depend(mtf.identity(t), [total]), [total], "total", first_n=0)
        return mtf.Print(t, gradient=True, first_n=0)

    return case.apply("summary, depend, Print", build, x.expected, x.names, x, exact=True)


@on_floats
def recurrent_loop(case, x):
    """Carries the direct result of a product, which is a partial sum where `inner` is split."""
    name, (inner,), steps = case.choice(x.names), case.new_dims(1, x.names), case.integer(0, 3)
    size, rest = x.sizes[name], x.without(name)
    entries = case.rng.integers(-4, 5, (size, size)) / 2 ** math.ceil(2 + math.log2(size) / 2)
    matrix = case.leaf({inner: size, name: size}, values=entries, differentiable=False)
    state = x.along([*rest, name]).numpy()
    total = 0 * state
    for _ in range(steps):
        state = np.tanh(state) @ entries
        total += state
    accumulate = case.chance(0.5)

    def build(t, matrix):
        def body(i, state):
            state = mtf.einsum(
                [mtf.rename_dimension(mtf.tanh(state), name, inner), matrix], t.shape
            )
            return [i + 1, state, state] if accumulate else [i + 1, state]

        start = [mtf.constant(t.mesh, 0, dtype=tf.int32), t]
        ends = mtf.while_loop(
            lambda i, _: mtf.less(i, steps), body, start, has_accumulators=accumulate
        )
        return mtf.stop_gradient(ends[-1])

    expected = tf.constant(total if accumulate else state)
    label = f"loop of {steps} over {name} and {inner}, accumulating: {accumulate}"
    return case.apply(label, build, expected, [*rest, name], x, matrix)


@on_numbers
def loop_until_a_sum_is_reached(case, x):
    """Every device must leave in the same iteration, although none sees the whole tensor."""
    counts = case.leaf(x.sizes, tf.int32)
    limit = int(np.sum(counts.expected)) + case.integer(0, 2) * x.tensor.size
    steps = (limit - int(np.sum(counts.expected))) // x.tensor.size

    def build(t, counts):
        ends = mtf.while_loop(
            lambda n, _: mtf.less(mtf.reduce_sum(n), limit),
            lambda n, u: [n + 1, u + t],
            [counts, t],
        )
        return mtf.stop_gradient(ends[1])

    expected = tf.stop_gradient(x.expected * (steps + 1))
    return case.apply(f"loop until a sum, {steps} steps", build, expected, x.names, x, counts)


@on_floats
def assign(case, x):
    """Writes `x` to a variable, and goes on with the value from before the write."""
    name, sign, keep = case.choice([("assign", 1, 0), ("assign_add", 1, 1), ("assign_sub", -1, 1)])
    before = case.rng.integers(-32, 33, list(x.sizes.values())) / 16

    def build(t):
        variable = case.variable(before, x.sizes, t.dtype).operation
        case.updates.append(getattr(mtf, name)(variable, t))
        case.final_variables[variable] = keep * before + sign * x.expected.numpy()
        return t + mtf.read_variable(variable)

    return case.apply(name, build, x.expected + before, x.names, x)


@on_floats
def draw(case, x):
    """No oracle knows the numbers, so the whole graph is compared with itself on one device."""
    case.is_random = True
    shape = [x.dim(name) for name in case.some(x.names)]
    options = {"dtype": x.dtype}
    name, build = case.choice(
        [
            ("uniform", lambda t: t + mtf.random_uniform(t.mesh, shape, minval=-1, **options)),
            ("normal", lambda t: t + mtf.random_normal(t.mesh, shape, stddev=0.5, **options)),
            ("dropout", lambda t: mtf.dropout(t, True, rate=0.3, noise_shape=shape)),
        ]
    )
    return case.apply(f"{name} over {shape}", build, x.expected, x.names, x)
