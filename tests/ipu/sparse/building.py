"""Small random layers, and the NumPy that they are compared with."""

import numpy as np

from meshipu.ipu.sparse import layers, sparse_training


def random_layer(inputs=12, outputs=8, density=0.3, block=1, name="fc", seed=0, **options):
    rng = np.random.default_rng(seed)
    return layers.SparseFcLayer.from_random_generator(
        outputs, [5, inputs], density, block, rng.standard_normal, rng, {}, name, **options
    )


def read_back(session, layer):
    """Brings the host's copy up to date, as after a restore."""
    layer.sync_internal_representation(
        *session.run(
            [
                {"values": layer.get_values_var()},
                layer.sparse_slots,
                {"metainfo": layer.get_metainfo_var()},
            ]
        )
    )


def move_on_host(layer, gradient, count, **options):
    result = sparse_training.prune_and_grow(
        layer.name,
        layer.get_triplets(),
        layer.get_shape(),
        layer.weights.spec,
        layer.get_max_non_zeros(),
        layer.extract_slot_triplets(),
        lambda max_pruned: count,
        1.0,
        gradient,
        ipu_pooling_type=layer.pooling_type,
        **options,
    )
    layer.update_triplets(result["gt"])
    layer.update_slots_from_triplets(result["gs"])
    return result


def block_sums(matrix, block):
    rows, columns = matrix.shape
    return np.abs(matrix).reshape(rows // block, block, columns // block, block).sum((1, 3))


class MaskedDense:
    """A dense matrix with a mask, trained by momentum and RigL."""

    def __init__(self, layer, rate, momentum):
        self.w, self.mask = layer.extract_dense().astype(float), layer.extract_mask() != 0
        self.velocity = np.zeros_like(self.w)
        self.block, self.rate, self.momentum = layer.weights.spec.block_size, rate, momentum

    def step(self, gradient):
        self.velocity = self.momentum * self.velocity + gradient * self.mask
        self.w -= self.rate * self.velocity

    def move(self, gradient, count):
        present = block_sums(self.mask, self.block) > 0
        sizes = np.where(present, block_sums(self.w, self.block), np.inf)
        pulls = np.where(present, np.inf, -block_sums(gradient, self.block))
        weakest, wanted = (x.argsort(axis=None, kind="stable") for x in (sizes, pulls))
        present.flat[weakest[:count]], present.flat[wanted[:count]] = False, True
        self.mask = present.repeat(self.block, 0).repeat(self.block, 1)
        self.w, self.velocity = self.w * self.mask, self.velocity * self.mask
