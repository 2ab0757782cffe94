"""Random training steps as whole programs, each with a random layout and options.

A step is a stack of layers, their gradients and an optimizer. A layer is a function in `LAYERS`.
It takes an activation `[batch, length, feature]`, and returns the next one with a function that
carries a gradient back. That need not be the true derivative: only the passes are on trial.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from meshipu.ir import ops
from meshipu.ir.algebra import Algebra
from meshipu.ir.builder import close
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Origin, Phase
from meshipu.ir.layout import Layout, Mesh
from meshipu.ir.ops import Copy, Mode, Reduction, Role
from meshipu.ir.program import Program
from meshipu.ir.symbols import SymbolTable
from meshipu.ir.timetable import SCHEDULES
from meshipu.ir.types import BATCH, Dim, DType, new_token, union, volume, without
from meshipu.passes.options import SHARDING_LEVELS, Context, Options

# In 64 bits, a fault stands out from the rounding that another order of sums brings.
FLOAT = DType.FLOAT64
FEATURES = ("hidden", "model", "units")


class Case(NamedTuple):
    """What `interpret` and the passes take, and the names of its layers."""

    program: Program
    symbols: SymbolTable
    context: Context
    layers: list[str]

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"Case({self.layers}, {self.context})")


class Step(Algebra):
    """Builds a step. `gradients` has that of each weight so far."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.symbols = draw, SymbolTable()
        self.variables, self.gradients, self.others = {}, {}, []
        self._numbers = np.random.default_rng(self.pick(range(100)))
        self.batch = Dim(BATCH, self.pick([6, 4, 5, 7, 8]))
        self.length = Dim("length", self.pick([4, 3, 5]))

    def pick(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def new_feature(self, x=None):
        taken = [dim.name for dim in x.dims] if x else []
        return Dim(
            self.pick(name for name in FEATURES if name not in taken), self.pick([4, 3, 6, 5])
        )

    def floats(self, dims):
        return self._numbers.normal(size=[dim.size for dim in dims])

    def fed(self, name, dims, array, dtype=FLOAT):
        return self.source(ops.Input(self.symbols.add(name, array), frozenset({name})), dims, dtype)

    def indices(self, name, dims, dim):
        """Some are -1, which stands for none."""
        array = self._numbers.integers(-1, dim.size, [x.size for x in dims])
        check = ops.CheckRange(f"{name} has", dim.name, dim.size, -1)
        return self.emit(check, [self.fed(name, dims, array, DType.INT32)], dims)

    def variable(self, dims):
        symbol = self.symbols.add(self.origin.name, self.floats(dims) / 2)
        x = self.source(ops.Read((symbol,)), dims, FLOAT)
        self.variables[x] = symbol
        return x

    def learn(self, weight, gradient):
        gradient = self.arrange(gradient, weight.dims)
        earlier = self.gradients.get(weight)
        self.gradients[weight] = self.map(Fn.ADD, earlier, gradient) if earlier else gradient

    def product(self, operands, dims):
        return self.einsum(operands, without(union(*(x.dims for x in operands)), dims), dims)

    def write(self, *updates):
        """Takes a variable, a mode and a value for each target."""
        targets = tuple(ops.Target(self.variables[x], mode) for x, mode, _ in updates)
        inputs = [self.arrange(value, x.dims) for x, _, value in updates]
        op = ops.Write(self.symbols.add("assignment", None), targets)
        return self.effect(op, inputs, [new_token()])[0]


def features(s):
    dims = (s.batch, s.length, s.new_feature())
    return s.fed("features", dims, s.floats(dims)), lambda dy: None


def embedding(s):
    """The table has more rows than a step looks up."""
    vocabulary, examples = Dim("vocabulary", s.pick([36, 37])), (s.batch, s.length)
    table, tokens = (
        s.variable((vocabulary, s.new_feature())),
        s.indices("ids", examples, vocabulary),
    )
    hot = s.one_hot(tokens, vocabulary, s.literal(1, FLOAT), s.literal(0, FLOAT))
    y = s.product([hot, table], (*examples, table.dims[1]))
    return y, lambda dy: s.learn(table, s.product([hot, dy], table.dims))


def dense(s, x, weight=None):
    if not weight:
        weight = s.variable(tuple(s.draw(st.permutations([x.dims[2], s.new_feature(x)]))))

    def back(dy):
        s.learn(weight, s.product([x, dy], weight.dims))
        return s.product([dy, weight], x.dims)

    return s.product([x, weight], (*x.dims[:2], *without(weight.dims, x.dims))), back


def activation(s, x):
    bias = s.variable(x.dims[2:])
    fn = s.pick([Fn.TANH, Fn.SIGMOID, Fn.ELU])
    y = s.map(fn, s.map(Fn.ADD, x, bias))

    def back(dy):
        dx = s.map(Fn[f"{fn.name}_GRAD"], *((dy, y) if fn == Fn.ELU else (y, dy)))
        s.learn(bias, s.product([dx], bias.dims))
        return dx

    return y, back


def tied_residual(s, x):
    weight = s.variable((x.dims[2], s.new_feature(x)))
    inner, first = dense(s, x, weight)
    inner = s.map(Fn.TANH, inner)
    y, second = dense(s, inner, weight)
    return s.map(Fn.ADD, x, y), lambda dy: s.map(
        Fn.ADD, dy, first(s.map(Fn.TANH_GRAD, inner, second(dy)))
    )


def branches(s, x):
    """Adds two sums to a residual stream, so that complete and partial terms alternate."""
    inner = s.new_feature(x)
    total, backs = x, []
    for _ in range(2):
        weight = s.variable((x.dims[2], inner))
        hidden, first = dense(s, x, weight)
        y, second = dense(s, s.map(Fn.SIN, hidden), weight)
        total = s.map(Fn.ADD, s.map(Fn.ADD, total, y), s.variable(x.dims[2:]))
        backs.append((first, second))

    def back(dy):
        dx = dy
        for first, second in backs:
            dx = s.map(Fn.ADD, dx, first(second(dy)))
        return s.map(Fn.MUL, dx, 0.25)

    return s.map(Fn.MUL, total, 0.25), back


def dropout(s, x):
    key = s.source(ops.Key(True, s.symbols.add("step", 3)), (), DType.UINT64)
    key = s.map(Fn.FOLD_KEY, key, s.literal(s.origin.rank, DType.INT64))
    op = ops.Map(Fn.RANDOM_UNIFORM, tuple(dim.size for dim in x.dims))
    kept = s.map(Fn.LESS, s.emit(op, [key, *map(s.iota, x.dims)], x.dims, FLOAT), 0.8)
    return s.select(kept, x, 0), lambda dy: s.select(kept, dy, 0)


def softmax(s, x, dim):
    powers = s.map(Fn.EXP, s.map(Fn.SUB, x, s.reduce(x, (dim,), Reduction.MAX)))
    return s.map(Fn.DIVIDE, powers, s.reduce(powers, (dim,), Reduction.SUM))


def attention(s, x):
    other = (s.batch, Dim("memory", s.length.size), x.dims[2])
    keys, pairs = s.regroup(x, x.dims, other), (s.batch, s.length, other[1])
    weights = softmax(s, s.product([x, keys], pairs), other[1])

    def back(dy):
        scores = s.map(Fn.MUL, weights, s.product([dy, keys], pairs))
        values = s.regroup(s.product([weights, dy], other), other, x.dims)
        return s.map(Fn.ADD, s.product([scores, keys], x.dims), values)

    return s.product([weights, keys], x.dims), back


def extreme(s, x):
    """Along the batch, it takes micro-batches a second sweep."""
    dims = (s.pick(x.dims[::-1]),)
    best = s.reduce(x, dims, s.pick([Reduction.MAX, Reduction.MIN]))
    return s.map(Fn.SUB, x, best), lambda dy: s.select(s.map(Fn.EQUAL, x, best), 0, dy)


def rename(s, x):
    dims = (*x.dims[:2], Dim(s.new_feature(x).name, x.dims[2].size))
    return s.regroup(x, x.dims, dims), lambda dy: s.regroup(dy, dims, x.dims)


def reshape(s, x):
    at = s.pick([1, 0])
    merged = Dim(x.dims[at].name, volume(x.dims[at : at + 2]))
    dims = (*x.dims[:at], merged, *x.dims[at + 2 :])
    y = s.map(Fn.SIN, s.regroup(x, x.dims, dims))

    def back(dy):
        return s.regroup(s.map(Fn.MUL, s.regroup(dy, x.dims, dims), y), dims, x.dims)

    return s.regroup(y, dims, x.dims), back


def shift(s, x):
    dim, distance = s.pick(x.dims[1:]), s.pick([1, -1, 2])
    return s.resize(x, dim, dim.size, distance), lambda dy: s.resize(dy, dim, dim.size, -distance)


def concatenation(s, x):
    old = x.dims[2]
    new, copies = Dim(old.name, old.size + 2), [Copy(0, 0, old.size, 0), Copy(1, 1, 2, old.size)]
    y = s.window([x, s.map(Fn.COS, x)], (old, old, new), (*x.dims[:2], new), copies)
    return y, lambda dy: s.resize(dy, new, old.size)


def cumsum(s, x):
    at, exclusive, reverse = s.pick([1, 2]), s.draw(st.booleans()), s.draw(st.booleans())
    y = s.emit(ops.Cumsum(at, exclusive, reverse), [x], x.dims)
    return y, lambda dy: s.emit(ops.Cumsum(at, exclusive, not reverse), [dy], x.dims)


def top_k(s, x):
    dim = x.dims[2]
    values, indices = s.top_k(x, dim, Dim(s.new_feature(x).name, 3))
    s.others.append(indices)
    return values, lambda dy: s.emit(ops.SegmentSum(dim), [dy, indices], x.dims)


def convolution(s, x):
    stride, taps, channels = s.pick([1, 2]), Dim("taps", s.pick([3, 2])), s.new_feature(x)
    kernel, leads = s.variable((taps, x.dims[2], channels)), (s.pick(range(taps.size)),)
    coarse = Dim("length", -(-s.length.size // stride))

    def convolve(role, a, b, dims):
        return s.emit(ops.Convolve(role, (stride,), leads), [a, b], dims)

    def back(dy):
        dy = s.resize(dy, s.length, coarse.size)
        s.learn(kernel, convolve(Role.FILTER, x, dy, kernel.dims))
        return convolve(Role.IMAGE, dy, kernel, x.dims)

    y = convolve(Role.RESPONSE, x, kernel, (s.batch, coarse, channels))
    return s.resize(y, coarse, s.length.size), back


def loop(s, x):
    """It works on a weight, and also sums a value over its iterations."""
    weight, times = s.variable(x.dims[2:]), s.pick([2, 0, 3])
    initial = [s.literal(0, DType.INT32), weight]
    count, carried = parameters = [y.twin() for y in initial]
    with s.inside_loop(parameters) as scope:
        condition = close(scope, parameters, [s.map(Fn.LESS, count, times)])
    count, carried = parameters = [y.twin() for y in initial]
    with s.inside_loop(parameters) as scope:
        following = s.map(Fn.SIN, s.map(Fn.ADD, carried, weight))
        results = [s.map(Fn.ADD, count, 1), following, s.product([carried], ())]
        body = close(scope, parameters, results)
    _, scale, total = s.loop(initial, condition, body)
    return s.map(Fn.ADD, s.map(Fn.MUL, x, scale), total), lambda dy: s.map(Fn.MUL, dy, scale)


def call(s, x):
    """A user's function that needs the whole of the last dimension."""
    function = s.symbols.add("call", lambda instruction, array: [np.roll(array, 1, -1)])
    op = ops.Call(function, frozenset({BATCH, "length"}), is_gradient=False)
    return s.effect(op, [x], [x.twin()])[0], lambda dy: s.effect(op, [dy], [x.twin()])[0]


def printing(s, x):
    """Shows a weight, and holds the gradient back until that has been shown."""
    weight = s.variable(x.dims[2:])
    (shown,) = s.effect(ops.Print(s.origin.name), [weight, weight], [weight.twin()])
    return s.map(Fn.ADD, x, shown), lambda dy: s.effect(ops.After(), [dy, shown], [dy.twin()])[0]


def descent(s, weight, gradient):
    return s.write((weight, Mode.SUB, s.map(Fn.MUL, gradient, 0.1)))


def momentum(s, weight, gradient):
    old = s.variable(weight.dims)
    new = s.map(Fn.ADD, s.map(Fn.MUL, old, 0.9), gradient)
    return s.write((old, Mode.SET, new), (weight, Mode.ADD, s.map(Fn.MUL, new, -0.1)))


def factored(s, weight, gradient):
    """As in Adafactor, its state is a sum over one dimension of the gradient."""
    old, squares = s.variable(weight.dims[1:]), s.map(Fn.SQUARE, gradient)
    new = s.map(Fn.ADD, s.map(Fn.ABS, old), s.product([squares], old.dims))
    step = s.map(Fn.MUL, gradient, s.map(Fn.RSQRT, new))
    return s.write((old, Mode.SET, new), (weight, Mode.SET, s.map(Fn.SUB, weight, step)))


def own_mode(s, weight, gradient):
    return s.write((weight, s.symbols.add("mode", lambda old, x: 0.9 * old - x), gradient))


STARTS = (embedding, features)
LAYERS = (
    *(activation, tied_residual, attention, dropout, extreme, rename, reshape, shift),
    *(concatenation, cumsum, top_k, convolution, loop, call, printing, branches),
)
OPTIMIZERS = (descent, momentum, factored, own_mode)

MESHES = ("x:2", "x:3", "x:2,y:2", "y:2,x:3", "x:2,y:2,z:2", "")
STAGES = st.sampled_from([1, 2, 3])
OPTIONS = st.builds(
    Options,
    micro_batches=st.sampled_from([1, 2, 3]),
    schedule=st.sampled_from(SCHEDULES),
    recompute=st.booleans(),
    shard_state=st.sampled_from([None, *SHARDING_LEVELS]),
)


def _loss(s, x):
    dim, examples = x.dims[2], x.dims[:2]
    labels, chances = s.indices("labels", examples, dim), softmax(s, x, dim)
    loss = s.product([s.gather(chances, labels, dim)], ())
    s.origin = s.origin._replace(phase=Phase.BACKWARD)
    hot = s.one_hot(labels, dim, s.literal(1, FLOAT), s.literal(0, FLOAT))
    return loss, s.map(Fn.SUB, chances, hot)


def _program(s, start, layers, optimizer):
    """Its results are the last activation, the loss, any `others`, and then the writes."""
    x, tape = None, []
    for rank, layer in enumerate([start, *layers]):
        s.origin = Origin(f"{layer.__name__}_{rank}", Phase.FORWARD, rank)
        y, back = layer(s, x) if x else layer(s)
        x = s.arrange(y, (s.batch, s.length, *without(y.dims, (s.batch, s.length))))
        tape.append((s.origin, x, back))
    s.origin = Origin("loss", Phase.FORWARD, len(tape))
    loss, gradient = _loss(s, x)
    for origin, y, back in reversed(tape):
        s.origin = origin._replace(phase=Phase.BACKWARD)
        gradient = back(s.arrange(gradient, y.dims))
    s.origin = Origin(optimizer.__name__, Phase.UPDATE)
    writes = [optimizer(s, *pair) for pair in s.gradients.items()]
    return Program(tuple(s.instructions), (x, loss, *s.others, *writes))


def _layout(s, program, mesh):
    """Gives each dimension some axes or none. Any may be shared, even where a front end objects."""
    values = [x for instruction in program.instructions for x in instruction.outputs]
    names = sorted({dim.name for x in values for dim in x.dims if dim.name[0] != "_"})
    axes = list(mesh.of_one_stage.sizes)
    choices = [x for count in (1, 0, 2, 3) for x in itertools.permutations(axes, count)]
    return Layout(mesh).with_splits({name: s.pick(choices) for name in names})


def _sharded_in_part(s, options, layout):
    """Has the state sharded over all of the batch's axes, or over some in any order."""
    axes = layout.axes_of(BATCH)
    if not options.shard_state or len(axes) < 2:
        return options
    some = [":" + "+".join(x) for count in (1, 2) for x in itertools.permutations(axes, count)]
    return replace(options, shard_state=options.shard_state + s.pick(["", *some]))


@st.composite
def cases(
    draw,
    starts=STARTS,
    layers=LAYERS,
    optimizers=OPTIMIZERS,
    meshes=MESHES,
    stages=STAGES,
    options=OPTIONS,
):
    """Each argument narrows the choice, for a pass that few of the cases would give work to."""
    s, count = Step(draw), draw(stages)
    # Each stage needs weights of its own.
    others = draw(st.lists(st.sampled_from(layers), min_size=2, max_size=4))
    stack = draw(st.permutations([*others, *[dense] * count]))
    start, optimizer = s.pick(starts), s.pick(optimizers)
    program = _program(s, start, stack, optimizer)
    mesh = Mesh.parse(s.pick(meshes) + (f",stage:{count}" if count > 1 else ""))
    layout = _layout(s, program, mesh)
    context = Context(layout, _sharded_in_part(s, draw(options), layout))
    return Case(program, s.symbols, context, [x.__name__ for x in (start, *stack, optimizer)])
