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
