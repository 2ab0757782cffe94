"""Makes TensorFlow's saver and checkpoint reader work on slices where they would take wholes."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from tensorflow.python.training import saver

# A stored slice's key is a zero byte, the tensor's name, a terminator and its extents in binary.
_SLICE_ENTRY = re.compile(rb"^(\x00([^\x00]+)\x00\x01.*?) \(DT_\w+\) \[[\d,]*\]$", re.M | re.S)


class SpreadingBuilder(saver.BulkSaverBuilder):
    """A sharded saver gives each saveable to one host. This lets a saveable divide itself first.

    `by_host()` gives a saveable for each host, and their `in_blocks()` what that host writes.
    """

    def _GroupByDevices(self, saveables: Sequence[Any]) -> Any:
        return super()._GroupByDevices(
            [y for x in saveables for y in (x.by_host() if hasattr(x, "by_host") else [x])]
        )

    def save_op(self, filename_tensor: Any, saveables: Sequence[Any]) -> Any:
        blocks = [x.in_blocks() if hasattr(x, "in_blocks") else x for x in saveables]
        return super().save_op(filename_tensor, blocks)


def slice_keys(reader: Any) -> dict[str, list[bytes]]:
    """For each tensor that is stored in slices, the keys under which `get_tensor` finds them."""
    keys = collections.defaultdict(list)
    for key, name in _SLICE_ENTRY.findall(reader.debug_string()):
        keys[name.decode()].append(key)
    return dict(keys)
