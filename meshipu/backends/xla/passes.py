"""The XLA back end's own passes. They need no JAX."""

from meshipu.passes.attention.recognition import fuse_attention
from meshipu.passes.caches import overwrite_caches
from meshipu.passes.row_writes import gather_rows, write_rows

# These see the whole program, so that micro-batches, stages and recomputation follow from them.
WHOLE_PASSES = (fuse_attention, gather_rows)
# These see a program once, with every result.
LAYOUT_PASSES = (write_rows, overwrite_caches)
