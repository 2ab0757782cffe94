"""The process-wide settings that TensorFlow reads only once, when it loads."""

import importlib
import os
import re
import sys
import tempfile
import warnings

from meshipu.cores import lanes_fill, usable_cores

# Name: (value, what is lost without it).
_ENVIRONMENT = {
    "TF_USE_LEGACY_KERAS": ("1", "tf.layers and rnn_cell will not work"),
    "TF_ENABLE_ONEDNN_OPTS": ("1", "matrix products on the CPU may be slower"),
    "TF_CPP_MIN_LOG_LEVEL": ("3", None),
}
# TensorFlow reads each of these when a GPU first needs it. None matters to a CPU.
_FOR_GPUS = (
    "TF_FORCE_GPU_ALLOW_GROWTH",  # Or it takes all memory, and leaves none to JAX or a neighbour.
    "TF_CUDNN_DETERMINISTIC",
    "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS",
)
_STDERR = 2
_NOTICE = re.compile(rb"I0000 |WARNING: All log messages before absl::InitializeLog")


def prepare_process() -> None:
    """Chooses Keras 2, oneDNN kernels and a quiet native log, unless the user has chosen.

    Call it before anything imports TensorFlow. Afterwards it changes nothing, and warns.
    """
    honour_thread_counts()
    configure_gpus()
    unset = {name: entry for name, entry in _ENVIRONMENT.items() if name not in os.environ}
    if "tensorflow" not in sys.modules:
        os.environ.update({name: value for name, (value, _) in unset.items()})
        return
    for name, (value, loss) in unset.items():
        if loss:
            warnings.warn(
                f"TensorFlow is already loaded, so it is too late to set {name}={value}, and "
                f"{loss}. Set it in the environment, or prepare the process before the import.",
                RuntimeWarning,
                stacklevel=2,
            )


def honour_thread_counts() -> None:
    """Gives each session's kernels the threads that it asks for, if no device exists yet.

    Otherwise the first device of the process, which tracing a function creates, decides for all.
    Each device then has a pool of its own, so this is done only where lanes need it.
    """
    if lanes_fill(usable_cores()):
        os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


def configure_gpus() -> None:
    """Has GPUs take memory as they need it, and convolve and scatter in a fixed order."""
    for name in _FOR_GPUS:
        os.environ.setdefault(name, "true")


def load_tensorflow() -> None:
    """Imports TensorFlow without the notices that it prints before it reads its log level.

    They come from native code, so the file descriptor is diverted. Other output is passed on.
    """
    if "tensorflow" in sys.modules or os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") == "0":
        _import_tensorflow()
        return
    sys.stderr.flush()
    original = os.dup(_STDERR)
    with tempfile.TemporaryFile() as diverted:
        os.dup2(diverted.fileno(), _STDERR)
        try:
            _import_tensorflow()
        finally:
            sys.stderr.flush()
            os.dup2(original, _STDERR)
            os.close(original)
            diverted.seek(0)
            os.write(_STDERR, b"".join(line for line in diverted if not _NOTICE.match(line)))


def _import_tensorflow() -> None:
    """Its converter for phones would load JAX wherever that is installed, which takes a second."""
    hidden = {"jax": None} if "jax" not in sys.modules else {}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        importlib.import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]
