"""The rule for a convolution and its two gradients.

All three relate an image `[batch..., space..., in]`, a filter `[taps..., in, out]` and a response
`[batch..., space..., out]`, and compute one from the other two. Along each spatial dimension,
response `i` sees the image from `i * stride - lead`, and the image is zero beyond its ends.
"""

from meshipu.plan.partition import Partition
from meshipu.plan.program import Dim, Instruction, Piece, Value
from meshipu.plan.rules.movement import assemble

# The positions of the image, the filter and the response among an instruction's inputs and output.
ROLES = {"conv": (0, 1, 2), "conv_input": (2, 1, 0), "conv_filter": (0, 2, 1)}


def convolve(p: Partition, instruction: Instruction) -> Value:
    """Splits channels and the batch freely. A split image borrows a halo from its neighbours."""
    kind, strides = instruction.kind, instruction.attrs["strides"]
    values = (*instruction.inputs, instruction.output)
    image, kernel, response = (values[i] for i in ROLES[kind])
    first = len(image.dims) - 1 - len(strides)
    taps, leads = kernel.dims[:-2], list(instruction.attrs["leads"])

    whole: list[Dim] = []
    for i, stride in enumerate(strides):
        pair = image.dims[first + i], response.dims[first + i]
        seen, made = p.place(image)[pair[0]], p.place(response)[pair[1]]
        # Every device must meet the strides in the same phase.
        if seen.axis != made.axis or (kind == "conv_input" and seen.local % stride):
            whole += pair
    placements = [p.place(x, whole=taps if x is kernel else whole) for x in values]
    a, b = (p.exact(x, placement) for x, placement in zip(instruction.inputs, placements))
    dims = tuple(placements[2].values())

    for i, (stride, tap) in enumerate(zip(strides, taps)):
        position = first + i
        if a.dims[position].axis is None:
            continue
        if kind == "conv_input":
            local = dims[position].local
            start = -((tap.size - 1 - leads[i]) // stride)
            length = (local - 1 + leads[i]) // stride - start + 1
            a = _halo(p, a, position, start, local // stride, length)
            leads[i] -= start * stride
        else:
            local = (dims if kind == "conv" else b.dims)[position].local
            a = _halo(p, a, position, -leads[i], local * stride, (local - 1) * stride + tap.size)
            leads[i] = 0

    summed = b.dims[:-1] if kind == "conv_filter" else a.dims[-1:]
    a, b = p.mask(a, summed, 0), p.mask(b, summed, 0)
    return p.emit(
        kind,
        [a, b],
        dims,
        instruction.output.dtype,
        p.axes(summed),
        strides=strides,
        leads=tuple(leads),
    )


def _halo(p: Partition, x: Value, position: int, start: int, step: int, length: int) -> Value:
    """Gives device `c` the `length` entries from `start + c * step`."""
    dim = x.dims[position]
    pieces = []
    for part in range(dim.parts):
        begin = start + part * step
        low, high = max(begin, 0), min(begin + length, dim.size)
        if low < high:
            pieces.append(Piece(0, low, high - low, part * length + low - begin))
    wide = dim._replace(name="_halo_" + dim.name, size=length * dim.parts)
    return assemble(p, [x], (*x.dims[:position], wide, *x.dims[position + 1 :]), position, pieces)
