"""Sparse layers whose pattern changes in training. Programs also import it as `ipu_sparse_ops`."""

from meshipu.ipu.sparse import layers, optimizers, sparse, sparse_training

__all__ = ["layers", "optimizers", "sparse", "sparse_training"]
