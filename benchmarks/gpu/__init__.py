"""Checks and times the XLA back end on a GPU machine, which needs no TensorFlow and no install."""
