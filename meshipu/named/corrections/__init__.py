"""Corrects Mesh TensorFlow in place. `table.py` lists every correction with its reason.

The corrections change how a graph is built, not how it runs, so a corrected graph still lowers
on a stock mesh, and its variables keep their stock names.
"""

from meshipu.named.corrections import calls
from meshipu.named.corrections.table import CORRECTIONS


def apply() -> None:
    """Installs every correction. Calling it again changes nothing."""
    for correction in CORRECTIONS:
        correction.apply()
    calls.apply()
