"""The rule for a convolution and its two gradients."""

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.ops import Copy
from meshipu.ir.types import Dim, Value
from meshipu.passes.partition.movement import assemble
from meshipu.passes.partition.partitioner import Partitioner
from meshipu.passes.partition.sharding import place, settle


def convolve(p: Partitioner, instruction: Instruction, op: ops.Convolve) -> Value:
    """Splits channels and the batch freely. A split image borrows a halo from its neighbours."""
    role, strides, values = op.computes, op.strides, instruction.values
    image, kernel, response = op.computes.sorted(values)
    first = len(image.dims) - 1 - len(strides)
    taps, leads = kernel.dims[:-2], list(op.leads)

    # The three must agree on which dimension has an axis that several could have.
    met = (*image.dims, *kernel.dims[-2:], *response.dims)
    layout = p.layout.with_splits(settle(p.layout, (dim.name for dim in met)))

    whole: list[Dim] = []
    for i, stride in enumerate(strides):
        pair = image.dims[first + i], response.dims[first + i]
        seen, made = place(layout, image.dims)[pair[0]], place(layout, response.dims)[pair[1]]
        # Every device must meet the strides in the same phase.
        if seen.axes != made.axes or (role == ops.Role.IMAGE and seen.local % stride):
            whole += pair
    placements = [place(layout, x.dims, taps if x is kernel else whole) for x in values]
    a, b = (p.exact(x, placement) for x, placement in zip(instruction.inputs, placements))
    dims = tuple(placements[2].values())

    for i, (stride, tap) in enumerate(zip(strides, taps)):
        position = first + i
        if not a.dims[position].axes:
            continue
        if role == ops.Role.IMAGE:
            local = dims[position].local
            start = -((tap.size - 1 - leads[i]) // stride)
            length = (local - 1 + leads[i]) // stride - start + 1
            a = _halo(p, a, position, start, local // stride, length)
            leads[i] -= start * stride
        else:
            local = (dims if role == ops.Role.RESPONSE else b.dims)[position].local
            a = _halo(p, a, position, -leads[i], local * stride, (local - 1) * stride + tap.size)
            leads[i] = 0

    summed = b.dims[:-1] if role == ops.Role.FILTER else a.dims[-1:]
    a, b = p.mask(a, summed, 0), p.mask(b, summed, 0)
    local_op = ops.Convolve(role, strides, tuple(leads))
    return p.emit(local_op, [a, b], dims, instruction.output.dtype, p.axes(summed))


def _halo(p: Partitioner, x: Value, position: int, start: int, step: int, length: int) -> Value:
    """Gives device `c` the `length` entries from `start + c * step`."""
    dim = x.dims[position]
    copies = []
    for part in range(dim.parts):
        begin = start + part * step
        low, high = max(begin, 0), min(begin + length, dim.size)
        if low < high:
            copies.append(Copy(0, low, high - low, part * length + low - begin))
    wide = dim._replace(name="_halo_" + dim.name, size=length * dim.parts)
    return assemble(p, [x], (*x.dims[:position], wide, *x.dims[position + 1 :]), position, copies)
