"""Corrects Mesh TensorFlow's model library, each module as a program imports it."""

from meshipu.named.library.table import CORRECTIONS


def apply() -> None:
    for correction in CORRECTIONS:
        correction.apply()
