"""Random graphs, each built twice at once: in Mesh TensorFlow, and eagerly in float64.

`operation_kinds.py` supplies the steps. The eager side uses only positional TensorFlow and NumPy,
works out each result's dimensions for itself, and gets its gradients from a tape.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.named.corrections.indices import unchecked
from meshipu.passes import fusible
from meshipu.passes.partition import sharding
from tests.named.running import Model, lower, started

NAMES = "abcdefghijkl"
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8]
FLOATS = [tf.float32] * 4 + [tf.float64] * 2 + [tf.bfloat16, tf.float16]
# The largest error allowed, relative to the largest entry, or to 1 if that is more.
TOLERANCE = {tf.float64: 1e-10, tf.float32: 2e-5, tf.float16: 8e-3, tf.bfloat16: 6e-2}


@dataclasses.dataclass(eq=False)
class Value:
    """An mtf tensor and what it must hold. `exact`: no rounding can have touched it."""

    tensor: object
    expected: object
    exact: bool
    label: str

    @property
    def names(self):
        return self.tensor.shape.dimension_names

    @property
    def sizes(self):
        return dict(self.tensor.shape.dims)

    @property
    def dtype(self):
        return self.tensor.dtype

    def dim(self, name):
        return self.tensor.shape.get_dim_by_name(name)

    def axis(self, name):
        return self.names.index(name)

    def without(self, *names):
        return [name for name in self.names if name not in names]

    def along(self, names):
        """The expected value, arranged to broadcast against a tensor with these dimensions."""
        ordered = tf.transpose(self.expected, [self.axis(n) for n in names if n in self.names])
        return tf.reshape(ordered, [self.sizes.get(name, 1) for name in names])


class Case:
    """One random graph. Its steps are drawn from `kinds`; the seed picks one that must appear."""

    def __init__(self, seed, kinds):
        self.rng = np.random.default_rng(seed)
        self.model = Model()
        self.mesh = self.model.mesh
        self.float = self.choice(FLOATS)
        self.values, self.leaves, self.used = [], [], set()
        self.updates, self.final_variables = [], {}
        self.is_random = False
        # A product of such a `one_hot` with a variable is refused, where the oracle has zeros.
        self.has_stray_indices = False
        steps = [self.choice(kinds) for _ in range(self.rng.integers(1, 4))]
        steps.insert(self.rng.integers(len(steps) + 1), kinds[seed % len(kinds)])
        with tf.GradientTape() as self.tape:
            latest = None
            for kind in steps:
                latest = self._tamed(kind(self, self._operand(latest, kind.accepts)))
            self.results = [v for v in self.values if v not in self.used]
            ends = [v for v in self.results if v.dtype.is_floating]
            weights = [self.leaf(v.sizes, v.dtype, differentiable=False) for v in ends]
            total = sum(tf.reduce_sum(y.expected * w.expected) for y, w in zip(ends, weights))
        if ends and self.leaves:
            self.results += self._gradients(total, ends, weights)
        self.mesh_shape, self.layout = self._placement()
        self.options = self.choice([{}, {}, {}, {"folded": True}, {"transport": "ring"}])
        self.fused = self.chance(0.1)

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def integer(self, lowest, highest):
        return int(self.rng.integers(lowest, highest + 1))

    def some(self, names, least=0, most=None):
        """A random selection, in random order."""
        count = self.integer(least, len(names) if most is None else min(most, len(names)))
        return [names[i] for i in self.rng.permutation(len(names))[:count]]

    def new_dims(self, count, *taken, sizes=SIZES):
        free = [name for name in NAMES if not any(name in names for names in taken)]
        return {name: self.choice(sizes) for name in self.some(free[: count + 3], count, count)}

    def leaf(self, sizes, dtype=None, values=None, differentiable=True):
        """A new input. Floats lie on a grid that every dtype holds exactly, and that gives ties."""
        dtype, shape = dtype or self.float, list(sizes.values())
        if values is None:
            values = self.rng.integers(-32, 33, shape)
            values = values / 16 if dtype.is_floating else values // 8
            values = values > 0 if dtype == tf.bool else values
        values = np.asarray(values).astype(dtype.as_numpy_dtype)
        source = self.choice(["import", "import", "replicated", "constant", "variable"])
        source = "import" if source == "variable" and not dtype.is_floating else source
        with self.model:
            if source == "variable":
                tensor = self.variable(values, sizes, dtype)
            elif source == "replicated":
                tensor = mtf.import_fully_replicated(self.mesh, values, list(sizes.items()))
            elif source == "constant":
                tensor = mtf.constant(self.mesh, values, list(sizes.items()), dtype)
            else:
                tensor = self.model.tensor(values, " ".join(sizes), dtype)
        expected = tf.constant(values.astype(np.float64) if dtype.is_floating else values)
        leaf = Value(tensor, expected, True, f"{source} {tensor.shape} {dtype.name}")
        if dtype.is_floating and differentiable:
            self.tape.watch(expected)
            self.leaves.append(leaf)
        return leaf

    def variable(self, values, sizes, dtype):
        stored = tf.float64 if dtype == tf.float64 else tf.float32
        return self.model.variable(
            f"variable_{len(self.model.graph.all_variables)}",
            values.astype(stored.as_numpy_dtype),
            " ".join(sizes),
            dtype=mtf.VariableDType(stored, stored, dtype),
        )

    def partner(self, x, dtype=None, new=1):
        """An earlier value or a new leaf that agrees with `x` on the dimensions they share."""
        dtype = dtype or x.dtype
        earlier = [
            v
            for v in self.values
            if v.dtype == dtype
            and all(x.sizes.get(name, size) == size for name, size in v.sizes.items())
            and len(set(v.names) - set(x.names)) <= new
        ]
        if earlier and self.chance(0.5):
            return self.choice(earlier)
        sizes = x.sizes | self.new_dims(self.integer(0, new), x.names)
        return self.leaf({name: sizes[name] for name in self.some(list(sizes))}, dtype)

    def with_rank(self, x, rank):
        """`x`, with new dimensions added if it has too few."""
        if len(x.names) >= rank:
            return x
        extra = self.leaf(self.new_dims(rank - len(x.names), x.names, sizes=SIZES[1:9]), x.dtype)
        if x.dtype == tf.bool:
            return self.binary("or", mtf.logical_or, tf.logical_or, x, extra)
        return self.binary("add", mtf.add, tf.add, x, extra)

    def decisive(self, x):
        """A stand-in for `x` on which rounding cannot flip a comparison."""
        if x.exact:
            return x
        if self.float.size == 2:
            return self.leaf(x.sizes, x.dtype)
        noise = self.leaf(x.sizes, x.dtype, self.rng.normal(size=list(x.sizes.values())))
        return self.binary("add", mtf.add, tf.add, x, noise)

    def apply(self, label, build, expected, names, *operands, exact=False):
        """Records `build(*operands)`, which must equal `expected`, whose axes are `names`."""
        with self.model, unchecked() if self.has_stray_indices else contextlib.nullcontext():
            tensor = build(*(v.tensor for v in operands))
        self.used.update(operands)
        return self.record(label, tensor, expected, names, exact and all(v.exact for v in operands))

    def record(self, label, tensor, expected, names, exact=False):
        assert dict(tensor.shape.dims) == dict(zip(names, expected.shape, strict=True)), label
        expected = tf.transpose(expected, [names.index(n) for n in tensor.shape.dimension_names])
        exact = exact or not tensor.dtype.is_floating
        self.values.append(Value(tensor, expected, exact, f"{label} -> {tensor.shape}"))
        return self.values[-1]

    def binary(self, label, build, reference, x, y, exact=False):
        names = x.names + y.without(*x.names)
        expected = reference(x.along(names), y.along(names))
        return self.apply(f"{label} with {y.label}", build, expected, names, x, y, exact=exact)

    def _operand(self, latest, accepts):
        if latest is not None and accepts(latest.dtype):
            return self.with_rank(latest, 1)
        dtypes = [self.float] * 5 + [tf.int32, tf.int64, tf.bool]
        dtype = self.choice([dtype for dtype in dtypes if accepts(dtype)])
        self.values.append(self.leaf(self.new_dims(self.integer(1, 3)), dtype))
        return self.values[-1]

    def _tamed(self, x):
        """Keeps sizes small and magnitudes near 1, so that one tolerance suits every graph."""
        while x.tensor.size > 300 or len(x.names) > 4:
            name = self.choice(x.names)
            expected = tf.gather(x.expected, 0, axis=x.axis(name))

            def first(t, name=name, x=x):
                return mtf.reshape(mtf.slice(t, 0, 1, name), t.shape - x.dim(name))

            x = self.apply(f"first of {name}", first, expected, x.without(name), x, exact=True)
        largest = float(np.max(np.abs(x.expected.numpy().astype(np.float64))))
        if largest > 4 and x.dtype.is_floating:
            scale = 2.0 ** -math.ceil(math.log2(largest / 2))
            return self.apply("scale", lambda t: t * scale, x.expected * scale, x.names, x)
        if largest > 100:
            return self.apply("mod", lambda t: t % 7, x.expected % 7, x.names, x)
        return x

    def _gradients(self, total, ends, weights):
        sources = [v.expected for v in self.leaves]
        expected = self.tape.gradient(total, sources, unconnected_gradients="zero")
        with self.model:
            ys, xs, dys = ([v.tensor for v in values] for values in (ends, self.leaves, weights))
            found = [
                mtf.zeros_like(x) if dx is None else dx
                for x, dx in zip(xs, mtf.gradients(ys, xs, dys))
            ]
        gradients = []
        for x, dx, want in zip(self.leaves, found, expected):
            assert set(dx.shape) == set(x.tensor.shape), f"gradient of {x.label}: {dx.shape}"
            want = tf.transpose(want, [x.axis(name) for name in dx.shape.dimension_names])
            gradients.append(Value(dx, want, False, f"gradient of {x.label}"))
        return gradients

    def _placement(self):
        """A mesh of up to 3 axes, and random rules. Some name several axes, and some share one."""
        while math.prod(sizes := self.rng.choice([1, 2, 2, 2, 3, 3, 4], self.integer(1, 3))) > 12:
            pass
        mesh = dict(zip("xyz", sizes))
        # Dimensions that enter the graph together may not share an axis.
        sources = mtf.Variable | mtf.ImportOperation if self.chance(0.5) else mtf.Operation
        tensors = [(op, x.shape.dimension_names) for op in self.operations() for x in op.outputs]
        groups = [names for op, names in tensors if isinstance(op, sources)]
        rules = {}
        names = sorted({name for _, own in tensors for name in own})
        for name in self.some(names, len(names)):
            others = {other for group in groups if name in group for other in group}
            free = [axis for axis in mesh if not any(axis in rules.get(x, "") for x in others)]
            if free and self.chance(0.85) and not name.startswith("_"):
                rules[name] = "+".join(self.some(free, 1, None if self.chance(0.5) else 1))
        return tuple(",".join(f"{k}:{v}" for k, v in pairs.items()) for pairs in (mesh, rules))

    def operations(self, operations=None):
        for op in self.model.graph.operations if operations is None else operations:
            yield op
            if isinstance(op, mtf.WhileLoopOperation):
                yield from self.operations(op._cond_ops + op._body_ops)

    def run(self, values, one_device=False):
        """Returns what `values` hold, and what the assigned variables hold after the updates."""
        # The engine compiles element-wise chains only for large tensors, unless told otherwise.
        threshold = 1 if self.fused and not one_device else fusible.LARGE
        with (
            self.model,
            mock.patch.object(fusible, "LARGE", threshold),
            # Nor would such small sums travel in 16 bits.
            mock.patch.object(sharding, "NARROW_ENTRIES", 1),
        ):
            placement = () if one_device else (self.mesh_shape, self.layout)
            lowering, config = lower(self.mesh, *placement, **self.options)
            exported = [lowering.export_to_tf_tensor(v.tensor) for v in values]
            updates = [lowering.lowered_operation(op) for op in self.updates]
            stored = [tf.convert_to_tensor(v.get_master()) for v in self.final_variables]
            with started(config) as session:
                found, _ = session.run((exported, updates))
                return found + session.run(stored)

    def __str__(self):
        heading = (
            f"mesh {self.mesh_shape}, layout {self.layout!r}, {self.options}, fused: {self.fused}"
        )
        return "\n  ".join([f"{heading}, {self.float.name}", *(v.label for v in self.values)])


def error_of(found, expected, case):
    """Returns the error in units of the tolerance; integers and bools have none."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "iub":
        return 0 if np.array_equal(found, expected) else math.inf
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    error = np.max(np.abs(found - expected)) / max(1, np.max(np.abs(expected)))
    return error / TOLERANCE[case.float] if np.isfinite(error) else math.inf
