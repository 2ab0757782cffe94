import itertools
from pathlib import Path

import numpy as np

from meshipu import ModelOutput, mtf
from meshipu.report import profiles

PROFILE = Path(__file__).with_name("hardware_v1.toml")
CLUSTER = profiles.read(PROFILE)


def chain(*widths, after=lambda x: x):
    """Dense layers from `inputs` through `d1`, `d2` and so on, with Adam."""

    def model(mesh, features):
        batch, inputs = map(mtf.Dimension, ("batch", "inputs"), features.shape)
        x = mtf.import_tf_tensor(mesh, features, [batch, inputs])
        for number, width in enumerate(widths, 1):
            dim = mtf.Dimension(f"d{number}", width)
            weight = mtf.get_variable(mesh, f"w{number}", [x.shape[1], dim])
            x = after(mtf.tanh(mtf.einsum([x, weight], [batch, dim])))
        optimizer = mtf.optimize.AdamWeightDecayOptimizer(0.1)
        return ModelOutput(loss=mtf.reduce_mean(x, output_shape=[batch]), optimizer=optimizer)

    return model


def rows(count, width):
    return np.zeros([count, width], np.float32), None


def decoder(layers=1, width=32, fan=128, groups=4, words=96):
    """A transformer whose dimensions have names that give nothing away."""

    def model(mesh, features):
        batch, p = map(mtf.Dimension, ("batch", "p"), features.shape)
        w, f, g, k, v = map(mtf.Dimension, "wfgkv", (width, fan, groups, width // groups, words))
        names = map(str, itertools.count())

        def product(x, dims, summed):
            weight = mtf.get_variable(mesh, next(names), dims)
            return mtf.einsum([x, weight], reduced_dims=summed)

        ids = mtf.import_tf_tensor(mesh, features, [batch, p])
        x = mtf.gather(mtf.get_variable(mesh, "table", [v, w]), ids, v)
        for _ in range(layers):
            query, *others = (product(x, [w, g, k], [w]) for _ in range(3))
            key, value = (mtf.rename_dimension(y, "p", "q") for y in others)
            q = mtf.Dimension("q", p.size)
            weights = mtf.softmax(mtf.einsum([query, key], reduced_dims=[k]), q)
            x += product(mtf.einsum([weights, value], reduced_dims=[q]), [g, k, w], [g, k])
            x += product(mtf.relu(product(x, [w, f], [w])), [f, w], [f])
        losses = mtf.layers.softmax_cross_entropy_with_logits(product(x, [w, v], [w]), ids, v)
        optimizer = mtf.optimize.AdamWeightDecayOptimizer(0.1)
        return ModelOutput(loss=mtf.reduce_mean(losses, output_shape=[batch]), optimizer=optimizer)

    return model


def tokens(count, length):
    return np.zeros([count, length], np.int32), None
