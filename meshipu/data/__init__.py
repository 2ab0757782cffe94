"""Training data, in memory or streamed, and readers for the files that it comes in.

The batch of a step is a function of the seed and the step, so a resumed run seeks to it.
"""

from meshipu.data.arrays import read_arrays
from meshipu.data.documents import Documents, read_documents
from meshipu.data.examples import Data, Examples, Text
from meshipu.data.files import read_text
from meshipu.data.tokenizer import Tokenizer

__all__ = [
    "Data",
    "Documents",
    "Examples",
    "Text",
    "Tokenizer",
    "read_arrays",
    "read_documents",
    "read_text",
]
