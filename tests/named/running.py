"""Builds and runs small Mesh TensorFlow graphs on the engine."""

import contextlib
import warnings

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.backends.choice import chosen


def lower(mesh, mesh_shape="all:1", layout="", folded=False, seed=0, transport="auto", **more):
    """Returns the lowering of a mesh's graph, and the configuration for its session."""
    config = meshipu.session_config("all:1" if folded else mesh_shape)
    transport = "auto" if chosen() == "xla" else transport
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", meshipu.LayoutWarning)
        impl = meshipu.MeshImpl(mesh_shape, layout, session_config=config, transport=transport)
        return meshipu.Lowering(mesh.graph, {mesh: impl}, seed=seed, **more), config


@contextlib.contextmanager
def started(config):
    with tf.Session(config=config) as session:
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        yield session


class Model:
    """A mesh in a TensorFlow graph of its own, which is the default inside `with`."""

    def __init__(self):
        self.tf_graph = tf.Graph()
        self.graph = mtf.Graph()
        self.mesh = mtf.Mesh(self.graph, "mesh")

    def __enter__(self):
        self._context = self.tf_graph.as_default()
        self._context.__enter__()
        return self

    def __exit__(self, *exception):
        return self._context.__exit__(*exception)

    def tensor(self, values, names, dtype=None):
        """Imports an array under space-separated dimension names; floats default to float32."""
        values = np.asarray(values)
        dtype = dtype or {"f": tf.float32, "i": tf.int32, "b": tf.bool}[values.dtype.kind]
        constant = tf.constant(values.astype(dtype.as_numpy_dtype))
        return mtf.import_tf_tensor(self.mesh, constant, shape_of(values, names))

    def variable(self, name, values, names, **options):
        values = np.asarray(values)
        initializer = tf.constant_initializer(values)
        shape = shape_of(values, names)
        return mtf.get_variable(self.mesh, name, shape, initializer=initializer, **options)

    def run(self, fetches, mesh_shape="all:1", layout="", **options):
        """Returns the values of a tensor, or of any nest of them."""
        lowering, config = lower(self.mesh, mesh_shape, layout, **options)
        exported = tf.nest.map_structure(lowering.export_to_tf_tensor, fetches)
        with started(config) as session:
            return session.run(exported)

    def train(self, updates, steps, fetches=(), mesh_shape="all:1", layout="", **options):
        """Returns each step's fetches, and then every variable's value by name."""
        tf.train.get_or_create_global_step()
        lowering, config = lower(self.mesh, mesh_shape, layout, **options)
        step = lowering.train_step(updates, fetches=list(fetches))
        variables = {v.op.name: tf.convert_to_tensor(v) for v in tf.global_variables()}
        with started(config) as session:
            history = [session.run(step)[1] for _ in range(steps)]
            return history, session.run(variables)

    def minimize(self, loss, optimizer):
        variables = list(self.graph.trainable_variables)
        if hasattr(optimizer, "gradients"):
            grads = optimizer.gradients(loss, variables)
        else:
            grads = mtf.gradients([loss], [v.value for v in variables])
        return optimizer.apply_grads(grads, variables)


def shape_of(values, names):
    return mtf.Shape([mtf.Dimension(*d) for d in zip(names.split(), values.shape, strict=True)])


def dim(x, name):
    return x.shape.get_dim_by_name(name)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


TESTS_OF_CORRECTIONS = {}


def corrects(*targets):
    """Names the corrections that a test needs: it must fail without any one of them."""

    def register(test):
        TESTS_OF_CORRECTIONS.update(dict.fromkeys(targets, test))
        return test

    return register
