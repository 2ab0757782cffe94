"""Training data held in memory, and readers for the files that it comes in.

The batch of a step is a function of the seed and the step, so a resumed run seeks to it.
"""

from meshipu.data.arrays import read_arrays
from meshipu.data.examples import Data, Examples, Text
from meshipu.data.files import read_text

__all__ = ["Data", "Examples", "Text", "read_arrays", "read_text"]
