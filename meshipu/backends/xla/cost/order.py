"""The order in which XLA runs a function's kernels on a CPU.

For an accelerator it tries several orders and keeps the leanest, so there the program's is assumed.
"""

import collections
from collections.abc import Sequence

from meshipu.backends.xla.cost.kernel import Kernel, makers_among
from meshipu.ir import ops


def on_a_cpu(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Depth first from the results, the longest chain first.

    So a weight's gradient waits until the backward pass has reached the first layer, and so do the
    activations that it needs, unless a gate asks for it sooner.
    """
    depths: dict[Kernel, int] = {}
    for kernel, makers in makers_among(kernels).items():
        depths[kernel] = 1 + max((depths[x] for x in makers), default=0)
    needs = makers_among(_combined(kernels, depths))
    used = {x for makers in needs.values() for x in makers}
    pending = sorted((x for x in needs if x not in used), key=depths.__getitem__)
    ordered: dict[Kernel, None] = {}
    while pending:
        if missing := [x for x in needs[pending[-1]] if x not in ordered]:
            pending += sorted(missing, key=depths.__getitem__)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _combined(kernels: Sequence[Kernel], depths: dict[Kernel, int]) -> list[Kernel]:
    """All-reduces of one kind become one, if as many others follow each. It adds their `depths`."""
    following: dict[Kernel, int] = collections.Counter()
    groups, kept = collections.defaultdict(list), []
    for kernel, makers in reversed(makers_among(kernels).items()):
        if is_sum := isinstance(kernel.root.op, ops.AllReduce):
            groups[kernel.root.op, kernel.writes[0].dtype, following[kernel]].append(kernel)
        else:
            kept.append(kernel)
        for maker in makers:
            following[maker] = max(following[maker], following[kernel] + is_sum)
    for group in groups.values():
        reads, writes = [x for y in group for x in y.reads], [x for y in group for x in y.writes]
        kept.append(Kernel(group[0].root.beside(group[0].root.op, reads, writes), writes, reads))
        depths[kept[-1]] = max(map(depths.__getitem__, group))
    return kept
