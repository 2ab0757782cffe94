"""Corrects Mesh TensorFlow's model library, each module as a program imports it."""

from meshipu.named.library import indices, table, unfinished


def apply() -> None:
    for correction in (*table.CORRECTIONS, *indices.CORRECTIONS, *unfinished.CORRECTIONS):
        correction.apply()
