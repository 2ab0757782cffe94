"""Hides the deprecation warnings that a user of Estimator and Mesh TensorFlow cannot act on."""

import logging
import os

# A deprecation warning starts with its call site. These packages are not the user's to change.
_LIBRARIES = tuple(
    f"{os.sep}{package}{os.sep}"
    for package in ("tensorflow", "tensorflow_estimator", "tf_keras", "mesh_tensorflow")
)
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ESTIMATOR_ADVICE = "Use tf.keras instead."
# Mesh TensorFlow repeats these for every layer. Once is enough.
_REPEATED = ("Using default tf glorot_uniform_initializer", "Deprecation warning - it is")


class _DeprecationFilter(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        for start in _REPEATED:
            if message.startswith(start):
                first = start not in self._said
                self._said.add(start)
                return first
        if not message.startswith("From ") or "deprecated" not in message:
            return True
        call_site = message.partition(": ")[0]
        ours = any(folder in call_site for folder in (*_LIBRARIES, _OWN_FOLDER))
        return not (ours or _ESTIMATOR_ADVICE in message)


def hide_deprecations() -> None:
    """Filters TensorFlow's logger. Warnings about the user's own TensorFlow calls still show."""
    logging.getLogger("tensorflow").addFilter(_DeprecationFilter())
