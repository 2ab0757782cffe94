"""The product with a sparse matrix, and its gradients, in time proportional to the non-zeros.

Inside the kernels the batch is the last axis, so that what one non-zero reads is contiguous.
Every sum has a fixed order. That rules out the CSR product's own `transpose_a`, which adds up
whatever each thread happened to be given.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.sparse import _stored
from meshipu.ipu.sparse.sparse import MatmulSpec
from meshipu.runtime.functions import DeviceFunction, Tensor

# Measured: up to here CSR, which takes no notice of blocks, beats a batch of small products.
_LARGEST_CSR_BLOCK = 4
# Gathered activations are handled about this many numbers at a time, and a few chunks at once.
_CHUNK = 2**19
_CHUNKS_IN_FLIGHT = 4

_POOLS = {"SUM": tf.reduce_sum, "AVG": tf.reduce_mean, "MAX": tf.reduce_max}
_PASS_THROUGH = "MeshipuDenseGradient"


def product(
    spec: MatmulSpec, inputs: Tensor, values: Any, metainfo: Any, dummy: Any, flag: Tensor | None
) -> Tensor:
    """`inputs @ W`, where the variables `values` and `metainfo` hold W.

    With a `flag`, the gradient of the variable `dummy` is that of the whole of W in steps where
    the flag is true, and empty in the others.
    """

    @tf.custom_gradient
    def multiply(x: Tensor, w: Tensor, pattern: Tensor, *dense: Tensor) -> tuple[Tensor, Any]:
        def gradient(dy: Tensor) -> list[Tensor | None]:
            dy = tf.convert_to_tensor(dy)
            dx = _call(_backward, spec, x.shape, pattern, dy, w)
            dw = _call(_values_gradient, spec, w.shape, pattern, x, dy)
            if not dense:
                return [dx, dw, None]
            whole = tf.cond(dense[0], lambda: _dense_gradient(spec, x, dy), lambda: nothing(spec))
            return [dx, dw, None, None, whole]

        return _call(_forward, spec, [x.shape[0], spec.output_size], pattern, x, w), gradient

    dense = () if flag is None else (flag, _stand_in(dummy))
    return multiply(inputs, tf.convert_to_tensor(values), tf.convert_to_tensor(metainfo), *dense)


def nothing(spec: MatmulSpec) -> Tensor:
    """The dense gradient of a step that did not ask for it."""
    return tf.zeros([0, 0], spec.data_type)


def pool(spec: MatmulSpec, gradient: Tensor, pooling_type: str) -> Tensor:
    """One number for each block, from the magnitudes of its entries."""
    (rows, columns), size = spec.grid, spec.block_size
    return _POOLS[pooling_type](tf.reshape(tf.abs(gradient), [rows, size, columns, size]), [1, 3])


def _dense_gradient(spec: MatmulSpec, x: Tensor, dy: Tensor) -> Tensor:
    whole = tf.matmul(x, dy, transpose_a=True)
    return whole if spec.pooling_type == "NONE" else pool(spec, whole, spec.pooling_type)


def _stand_in(dummy: Any) -> Tensor:
    """An empty matrix of unknown shape, whose gradient becomes that of the variable `dummy`.

    TensorFlow holds a gradient to the shape of its tensor, but not to that of a variable handle.
    So the variable needs no storage to speak of.
    """
    indices = tf.placeholder_with_default(tf.zeros([0, 0], tf.int32), [None, None])
    with tf.get_default_graph().gradient_override_map({"ResourceGather": _PASS_THROUGH}):
        return dummy.sparse_read(indices)


@tf.RegisterGradient(_PASS_THROUGH)
def _pass_through(op: Any, gradient: Tensor) -> list[Tensor | None]:
    return [gradient, None]


def _call(
    kernel: Callable[..., Tensor], spec: MatmulSpec, shape: Any, metainfo: Tensor, *pair: Tensor
) -> Tensor:
    """Runs a kernel as one op, whatever kind of loop or branch is being built."""
    result_type = spec.data_type
    wide = tf.float64 if result_type == tf.float64 else tf.float32

    def body(metainfo: Tensor, *pair: Tensor) -> list[Tensor]:
        rows, columns = tf.unstack(metainfo[_stored.HEADER_ROWS :], axis=1)
        result = kernel(spec, rows, columns, *(tf.cast(x, wide) for x in pair))
        return [tf.cast(result, result_type)]

    arguments = [_verified(spec, metainfo) if kernel is _forward else tf.identity(metainfo), *pair]
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in arguments]
    function = DeviceFunction(body, specs, f"sparse{kernel.__name__}")
    (result,) = function(arguments[0].device, arguments)
    return tf.ensure_shape(result, shape)


def _verified(spec: MatmulSpec, metainfo: Tensor) -> Tensor:
    """Layers of different shapes can have variables of one shape, which a restore would accept."""
    found = metainfo[: _stored.HEADER_ROWS]
    fits = tf.reduce_all(tf.equal(found, _stored.header(spec)))
    message = tf.constant(_stored.foreign_pattern(spec))
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=fits, data=[message, found], summarize=4)]
    ):
        return tf.identity(metainfo)


def _forward(spec: MatmulSpec, rows: Tensor, columns: Tensor, x: Tensor, w: Tensor) -> Tensor:
    multiply = _by_csr if spec.block_size <= _LARGEST_CSR_BLOCK else _by_blocks
    return multiply(spec, rows, columns, x, w, transposed=True)


def _backward(spec: MatmulSpec, rows: Tensor, columns: Tensor, dy: Tensor, w: Tensor) -> Tensor:
    multiply = _by_csr if spec.block_size <= _LARGEST_CSR_BLOCK else _by_blocks
    return multiply(spec, rows, columns, dy, w, transposed=False)


def _by_csr(
    spec: MatmulSpec, rows: Tensor, columns: Tensor, x: Tensor, w: Tensor, transposed: bool
) -> Tensor:
    """`(W @ x.T).T`, or the same with W transposed."""
    size, count, batch = spec.block_size, spec.max_non_zeros, tf.shape(x)[0]
    # Taking the first row of every block, then the second and so on, lists the entries in the
    # row-major order that CSR needs, for a matrix whose rows are interleaved in the same way.
    within = tf.range(size)
    entry_rows = within[:, None, None] * spec.grid[0] + rows[:, None]
    entry_columns = columns[:, None] * size + within
    indices = [tf.broadcast_to(part, [size, count, size]) for part in (entry_rows, entry_columns)]
    matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=tf.cast(tf.reshape(tf.stack(indices, -1), [-1, 2]), tf.int64),
        values=tf.reshape(tf.transpose(tf.reshape(w, [count, size, size]), [1, 0, 2]), [-1]),
        dense_shape=[spec.input_size, spec.output_size],
    )
    if transposed:
        matrix = tf.raw_ops.SparseMatrixTranspose(input=matrix, type=w.dtype)
        interleaved = tf.transpose(tf.reshape(x, [batch, spec.grid[0], size]))
        y = tf.raw_ops.SparseMatrixMatMul(
            a=matrix, b=tf.reshape(interleaved, [spec.input_size, batch])
        )
        return tf.transpose(y)
    y = tf.raw_ops.SparseMatrixMatMul(a=matrix, b=tf.transpose(x))
    y = tf.transpose(tf.reshape(y, [size, spec.grid[0], batch]))
    return tf.reshape(y, [batch, spec.input_size])


def _by_blocks(
    spec: MatmulSpec, rows: Tensor, columns: Tensor, x: Tensor, w: Tensor, transposed: bool
) -> Tensor:
    """As `_by_csr`, with a small dense product for each block."""
    size, batch = spec.block_size, tf.shape(x)[0]
    blocks, bands = tf.reshape(w, [-1, size, size]), _bands(x, size)
    sources, targets, width = columns, rows, spec.input_size
    if transposed:
        # Adding up neighbours is five times as fast as scattering, which pays for the sort.
        order = tf.argsort(columns, stable=True)
        blocks, sources, targets = (tf.gather(part, order) for part in (blocks, rows, columns))
        width = spec.output_size

    def add(y: Tensor, number: Tensor, chunk: slice) -> Tensor:
        terms = tf.matmul(blocks[chunk], tf.gather(bands, sources[chunk]), transpose_a=transposed)
        touched, segments = tf.unique(targets[chunk])
        return tf.tensor_scatter_nd_add(y, touched[:, None], tf.segment_sum(terms, segments))

    count = spec.max_non_zeros * tf.minimum(batch, 1)  # Scattering refuses an empty batch.
    zeros = tf.zeros([width // size, size, batch], x.dtype)
    y = _over_chunks(spec, count, batch, add, lambda _: zeros)
    return tf.transpose(tf.reshape(y, [width, batch]))


def _values_gradient(
    spec: MatmulSpec, rows: Tensor, columns: Tensor, x: Tensor, dy: Tensor
) -> Tensor:
    """The entries of `x.T @ dy` that lie in the pattern."""
    x_bands, dy_bands = _bands(x, spec.block_size), _bands(dy, spec.block_size)

    def append(parts: Any, number: Tensor, chunk: slice) -> Any:
        a, b = tf.gather(x_bands, rows[chunk]), tf.gather(dy_bands, columns[chunk])
        part = tf.matmul(a, b, transpose_b=True) if spec.block_size > 1 else tf.reduce_sum(a * b, 2)
        return parts.write(number, tf.reshape(part, [-1]))

    start = functools.partial(tf.TensorArray, x.dtype, infer_shape=False, element_shape=[None])
    return _over_chunks(spec, spec.max_non_zeros, tf.shape(x)[0], append, start).concat()


def _bands(x: Tensor, size: int) -> Tensor:
    """`[batch, features]` as `[features / size, size, batch]`."""
    return tf.reshape(tf.transpose(x), [x.shape[1] // size, size, tf.shape(x)[0]])


def _over_chunks(
    spec: MatmulSpec,
    count: Tensor,
    batch: Tensor,
    step: Callable[[Any, Tensor, slice], Any],
    start: Callable[[Tensor], Any],
) -> Any:
    """Folds `step` over `count` non-zeros in runs, beginning with `start(number of runs)`.

    All that the non-zeros read can be many times the size of the dense matrix. One run reads at
    most half of that, or as much as the activations, which exist anyway.
    """
    numbers = min(_CHUNK, spec.input_size * spec.output_size // 2)
    length = tf.maximum(numbers // (spec.block_size * tf.maximum(batch, 1)), max(spec.grid))
    runs = (count + length - 1) // length
    return tf.while_loop(
        lambda i, state: i < runs,
        lambda i, state: (i + 1, step(state, i, slice(i * length, (i + 1) * length))),
        (0, start(runs)),
        parallel_iterations=_CHUNKS_IN_FLIGHT,
    )[1]
