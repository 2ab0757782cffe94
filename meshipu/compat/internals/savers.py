"""Makes TensorFlow's saver and checkpoint reader work on slices where they would take wholes."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from tensorflow.python.trackable import base as trackable
from tensorflow.python.training import saver
from tensorflow.python.training.saving import saveable_object_util
from tensorflow.python.util import nest

OBJECT_GRAPH = trackable.OBJECT_GRAPH_PROTO_KEY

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


def is_plain(candidate: Any) -> bool:
    """Whether this is a stock saver that builds its own ops, and insists on the stored shapes."""
    if not type(candidate).__module__.startswith(("tensorflow.", "meshipu.")):
        return False
    if not isinstance(candidate, saver.Saver) or candidate._reshape:
        return False
    return candidate._var_list is not None or candidate.saver_def is None


def saved_by(built: Any) -> dict[str, Any]:
    """What a saver writes under each name: a variable, a list of partitions or a saveable."""
    saved = built._var_list or {}
    if isinstance(saved, dict):
        return saved
    flat = nest.flatten(list(saved))
    whole = {x.op.name: x for x in flat if getattr(x, "_save_slice_info", True) is None}
    rest = [x for x in flat if getattr(x, "_save_slice_info", True) is not None]
    return whole | saveable_object_util.op_list_to_dict(rest, convert_variable_to_tensor=False)


def retention_of(candidate: Any) -> list[tuple[int | None, float | None]]:
    """A saver's `max_to_keep` and `keep_checkpoint_every_n_hours`. Anything else has none."""
    if not isinstance(candidate, saver.Saver):
        return []
    asked = candidate.saver_def
    if asked is None:
        return [(candidate._max_to_keep, candidate._keep_checkpoint_every_n_hours)]
    return [(asked.max_to_keep, asked.keep_checkpoint_every_n_hours)]


def give_to(scaffold: Any, chosen: Any) -> None:
    """Sets a scaffold's saver."""
    scaffold._saver = chosen


def slice_keys(reader: Any) -> dict[str, list[bytes]]:
    """For each tensor that is stored in slices, the keys under which `get_tensor` finds them."""
    keys = collections.defaultdict(list)
    for key, name in _SLICE_ENTRY.findall(reader.debug_string()):
        keys[name.decode()].append(key)
    return dict(keys)
