"""The workloads in Mesh TensorFlow. Both engines get this same model code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from benchmarks import workloads
from benchmarks.contestants import Contestant
from meshipu import mtf, nn
from meshipu.models import gpt, llama, mnist

Feed = Callable[..., mtf.Tensor]
"""Imports the next array of a batch, given the names of its dimensions."""


@functools.singledispatch
def model(workload: workloads.Workload, feed: Feed) -> mtf.Tensor:
    """The loss to train on, or the sampled tokens."""
    raise NotImplementedError(type(workload))


@model.register
def _gpt(workload: workloads.Gpt, feed: Feed) -> mtf.Tensor:
    tokens, targets = feed("batch", "length"), feed("batch", "length")
    params = {**gpt.PARAMS, **dataclasses.asdict(workload), "dropout": 0.0}
    logits = gpt.decoder(nn.Tokens(tokens, training=True), params)
    return _cross_entropy(mtf.cast(logits, tf.float32), targets)


@model.register
def _llama(workload: workloads.Llama, feed: Feed) -> mtf.Tensor:
    tokens, targets = feed("batch", "length"), feed("batch", "length")
    params = {**llama.PARAMS, **dataclasses.asdict(workload)}
    return _cross_entropy(llama.decoder(nn.Tokens(tokens, training=True), params), targets)


@model.register
def _unitransformer(workload: workloads.Unitransformer, feed: Feed) -> mtf.Tensor:
    tokens, targets = feed("batch", "length"), feed("batch", "length")
    return _library_model(workload).call_simple(tokens, targets, compute_loss=True)[1]


@model.register
def _sampling(workload: workloads.Sampling, feed: Feed) -> mtf.Tensor:
    prompts = feed("batch", "length")
    # No token equals -1, so every sequence runs to its whole length.
    tokens = _library_model(workload).sample_autoregressive(prompts, stop_at_token=-1)
    return mtf.transpose(tokens, prompts.shape)


@model.register
def _mnist(workload: workloads.Mnist, feed: Feed) -> mtf.Tensor:
    images, labels = feed("batch", "rows", "columns", "channels"), feed("batch")
    params = {**mnist.PARAMS, **dataclasses.asdict(workload), "dropout": 0.0}
    return _cross_entropy(mnist.network(images, params, True), labels)


@model.register
def _resnet(workload: workloads.Resnet, feed: Feed) -> mtf.Tensor:
    x, labels = feed("batch", "rows", "columns", "channels"), feed("batch")

    def layer(x: mtf.Tensor, name: str, output: mtf.Dimension, halves: bool = False) -> mtf.Tensor:
        sizes, strides = ((2, 2), (2, 2)) if halves else ((3, 3), (1, 1))
        x = mtf.layers.conv2d(x, output, sizes, strides, name=name)
        return mtf.layers.batch_norm(x, True, workload.MOMENTUM, workload.NORM_EPSILON, name=name)[
            0
        ]

    for stage in range(workload.STAGES):
        name, width = f"stage_{stage}", workload.filters << stage
        outer, inner = (mtf.Dimension(f"{kind}_{stage}", width) for kind in ("outer", "inner"))
        x = mtf.relu(layer(x, f"{name}_open", outer, halves=stage > 0))
        for i in range(workload.blocks):
            y = mtf.relu(layer(x, f"{name}_{i}a", inner))
            x = mtf.relu(x + layer(y, f"{name}_{i}b", outer))
    x = mtf.reduce_mean(x, output_shape=[x.shape[0], outer])
    classes = mtf.Dimension("classes", workload.classes)
    logits = mtf.layers.dense(x, classes, reduced_dims=[outer], name="classes")
    return _cross_entropy(logits, labels)


@model.register
def _embedding(workload: workloads.Embedding, feed: Feed) -> mtf.Tensor:
    ids, labels = feed("batch", "lookups"), feed("batch")
    rows, width, hidden, classes = (
        mtf.Dimension(x, getattr(workload, x)) for x in ("rows", "width", "hidden", "classes")
    )
    x = mtf.layers.embedding(ids, rows, width, tf.float32, name="table")
    x = mtf.relu(mtf.layers.dense(x, hidden, reduced_dims=x.shape.dims[1:], name="hidden"))
    logits = mtf.layers.dense(x, classes, reduced_dims=[hidden], name="classes")
    return _cross_entropy(logits, labels)


def _cross_entropy(logits: mtf.Tensor, labels: mtf.Tensor) -> mtf.Tensor:
    losses = mtf.layers.softmax_cross_entropy_with_logits(logits, labels, logits.shape[-1])
    return mtf.reduce_mean(losses)


def _library_model(workload: workloads.Unitransformer) -> Any:
    from mesh_tensorflow.transformer import transformer, transformer_layers

    layers = []
    for i in range(workload.layers):
        attention = transformer_layers.SelfAttention(
            workload.heads, key_value_size=workload.width // workload.heads
        )
        mlp = transformer_layers.DenseReluDense(workload.d_ff)
        attention.set_name(f"attention_{i}")
        mlp.set_name(f"mlp_{i}")
        layers += [attention, mlp]
    norm = transformer.sublayer_rms_norm
    around_each = [norm, transformer.sublayer_call_layer, transformer.sublayer_residual]
    return transformer.Unitransformer(
        transformer.LayerStack(layers, [], around_each, [norm]),
        d_model=workload.width,
        input_vocab_size=workload.vocab,
        output_vocab_size=workload.vocab,
        autoregressive=True,
        max_length=workload.length,
        vocab_divisor=1,
    )


class Step:
    """A workload's step as an `mtf.Graph`, with a placeholder for each array of `batch`."""

    def __init__(self, workload: workloads.Workload, batch: workloads.Batch) -> None:
        self.graph = mtf.Graph()
        self.mesh = mtf.Mesh(self.graph, "mesh")
        self.placeholders = [tf.placeholder(array.dtype, array.shape) for array in batch]
        unread = iter(self.placeholders)

        def feed(*names: str) -> mtf.Tensor:
            x = next(unread)
            return mtf.import_tf_tensor(self.mesh, x, list(zip(names, x.shape.as_list())))

        self.result = model(workload, feed)
        # So far, these are what moves batch norm's running statistics.
        self.updates = [op for op in self.graph.operations if isinstance(op, mtf.Assign)]
        if not isinstance(workload, workloads.Sampling):
            self.updates += self._train(workload)

    def _train(self, workload: workloads.Workload) -> list[Any]:
        if isinstance(workload, workloads.Embedding):
            optimizer = mtf.optimize.SgdOptimizer(workloads.SGD_RATE)
        else:
            optimizer = mtf.optimize.AdamWeightDecayOptimizer(
                workloads.ADAM_RATE, 0.0, *workloads.ADAM_BETAS, workloads.ADAM_EPSILON
            )
        variables = self.graph.trainable_variables
        gradients = mtf.gradients([self.result], [variable.value for variable in variables])
        return optimizer.apply_grads(gradients, variables)


class Mesh(Contestant):
    """Lowers and runs a step through the interface that both engines share."""

    def __init__(
        self, workload: workloads.Workload, mesh_shape: str, layout: str, stock: bool
    ) -> None:
        tf.disable_eager_execution()
        tf.logging.set_verbosity(tf.logging.ERROR)
        batches = workload.batches()
        step = Step(workload, batches[0])
        super().__init__([dict(zip(step.placeholders, batch)) for batch in batches])
        devices = [f"cpu:{i}" for i in range(mtf.convert_to_shape(mesh_shape).size)]
        if stock:
            self._config = tf.ConfigProto(device_count={"CPU": len(devices)})
            impl = mtf.placement_mesh_impl.PlacementMeshImpl(mesh_shape, layout, devices)
        else:
            self._config = meshipu.session_config(mesh_shape)
            impl = meshipu.MeshImpl(mesh_shape, layout, devices)
        # Before stock's lowering replaces the variables with stacks of them.
        self._masters = {
            variable.name.removeprefix("transformer/"): variable.get_master()
            for variable in step.graph.trainable_variables
        }
        lowering = mtf.Lowering(step.graph, {step.mesh: impl})
        update = tf.group([lowering.lowered_operation(op) for op in step.updates])
        self.fetches = [lowering.export_to_tf_tensor(step.result), update]
        self.session: Any = None
        self._workload = workload
        self._initialize = tf.global_variables_initializer()
        self._distribute = lowering.copy_masters_to_slices()

    def nodes(self) -> dict[str, Any]:
        return {"nodes": len(tf.get_default_graph().get_operations())}

    def start(self, same_weights: bool = True) -> dict[str, Any]:
        """Opens a session, with the workload's starting weights or else the model's own."""
        self.session = tf.Session(config=self._config)
        self.session.run(self._initialize)
        for name, master in self._masters.items() if same_weights else ():
            master.load(self._workload.draw(name).reshape(master.shape.as_list()), self.session)
        self.session.run(self._distribute)
        return {}

    def check(self) -> dict[str, Any]:
        if self.session is None:
            self.start()
        return super().check()

    def run(self, batch: dict[Any, np.ndarray]) -> np.ndarray:
        return self.session.run(self.fetches, batch)[0]
