"""Turns a mesh on the workers so that the axis with the most traffic crosses the fewest of them."""

import logging
from collections.abc import Callable, Sequence

import tensorflow.compat.v1 as tf

from meshipu.cost.hardware import quietest_first
from meshipu.cost.traffic import Collective, bytes_by_axis
from meshipu.ir.layout import Mesh
from meshipu.named.mesh_impl import MeshImpl
from meshipu.runtime.devices import task_of

_LOG = logging.getLogger("meshipu")
# A collection whose key is no string is left out of exported graphs.
_KEY = ("meshipu_axis_orders",)


def follow_earlier(impl: MeshImpl) -> None:
    """Lowerings in one graph may share variables, so the first decides for all."""
    if impl.is_spread and (order := _orders().get(impl.plan.mesh)):
        impl.move_to(impl.backend.spread(impl.plan.mesh, order))


def keep_busiest_inside(impl: MeshImpl, traffic: Callable[[], Sequence[Collective]]) -> None:
    """Orders the axes by the bytes of a training step. Call it before variables are placed.

    Without training there are no gradients to sum, and the batch's axis is the quietest.
    """
    mesh = impl.plan.mesh
    if not impl.is_spread or mesh in _orders():
        return
    axes = [axis for axis, size in mesh.axes if size > 1]
    sent = bytes_by_axis(traffic() if len(axes) > 1 else ())
    _orders()[mesh] = axes = list(quietest_first(impl.plan, sent).sizes)
    follow_earlier(impl)
    if len(axes) > 1:
        crossing = [
            repr(axis)
            for axis in axes
            if any(len({task_of(impl.devices[i]) for i in own}) > 1 for own in mesh.groups([axis]))
        ]
        _LOG.info("Mesh axes that run between workers: %s.", ", ".join(crossing) or "none")


def _orders() -> dict[Mesh, Sequence[str]]:
    with tf.init_scope():
        found = tf.get_collection_ref(_KEY)
    if not found:
        found.append({})
    return found[0]
