"""Writes a SavedModel for any batch size, and prints its path. Serving it needs only TensorFlow.

The model and its settings come from the checkpoint, whatever mesh trained it.
"""

import os

from absl import flags

from meshipu.cli import options
from meshipu.cli.console import log
from meshipu.cli.work import trained
from meshipu.passes.options import OPTION_NAMES


def define_flags(values: flags.FlagValues) -> None:
    options.define_trained(values)
    text = "Each export gets a new, numbered folder in this one. Default: MODEL_DIR/export."
    flags.DEFINE_string("export_dir", None, text, flag_values=values)
    options.define_layout(values)


def run(values: flags.FlagValues) -> int:
    base = options.path(values, "export_dir")
    model = trained.load(values)
    if options.given(values, "mesh_shape", "layout", *OPTION_NAMES):
        log.info("An export is for one device, so it is the same under every mesh.")
    path = model.job.estimator(model.folder).export_saved_model(
        str(base or model.folder / "export"), checkpoint_path=model.checkpoint
    )
    print(os.fsdecode(path))
    return 0
