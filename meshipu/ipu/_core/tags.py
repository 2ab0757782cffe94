"""The attribute that assigns an op to a shard."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from meshipu.compat.internals import tags
from meshipu.ipu._core.system import ordinal_of

ATTRIBUTE = "_XlaSharding"


def tagging(shards: Sequence[int]) -> contextlib.AbstractContextManager[None]:
    """Tags every op that is made inside."""
    return tags.attribute_scope(ATTRIBUTE, _encode(shards))


def set_shard(op: Any, shard: int) -> None:
    tags.set_attribute(op, ATTRIBUTE, _encode([shard]))


def shards_of(op: Any) -> list[int] | None:
    """An op's tag. A gradient follows its forward op, whatever scope it was made in."""
    forward = tags.forward_op(op)
    if forward is not None and (shards := shards_of(forward)):
        return shards
    encoded = tags.attribute(op, ATTRIBUTE)
    return None if encoded is None else list(_decode(encoded))


def is_ipu(op: Any) -> bool:
    return ordinal_of(op.device) is not None


def _encode(shards: Sequence[int]) -> bytes:
    sharding = tags.OpSharding(type=tags.OpSharding.MAXIMAL, tile_assignment_devices=shards)
    return bytes(sharding.SerializeToString())


@functools.cache
def _decode(encoded: bytes) -> tuple[int, ...]:
    return tuple(tags.OpSharding.FromString(encoded).tile_assignment_devices)
