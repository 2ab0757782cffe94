"""The XLA back end's own passes. They need no JAX."""

from meshipu.passes.row_writes import write_rows

# These see a program once, with every result.
LAYOUT_PASSES = (write_rows,)
