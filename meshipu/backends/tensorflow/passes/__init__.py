"""The passes that make one request of a local program fast on TensorFlow's executor."""

from meshipu.backends.tensorflow.passes.fusion import fuse
from meshipu.backends.tensorflow.passes.lanes import spread_over_lanes
from meshipu.backends.tensorflow.passes.steps import form_steps, note_needs
from meshipu.backends.tensorflow.passes.tiles import tile

PASSES = (
    spread_over_lanes,  # Each core takes a part of every large instruction.
    note_needs,  # From here on, no value may come to need more.
    tile,  # Bulky values are never held whole.
    fuse,  # Element-wise work is compiled.
    form_steps,  # Local work becomes function calls, and collectives become buckets.
)
