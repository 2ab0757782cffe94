"""What a decoder is given: tokens, their positions, and which of them may see which."""

import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf
from meshipu.errors import check_count

MEMORY = "memory_length"


class Tokens:
    """Rows of text. Each is one document, or several that are packed end to end.

    Args:
        ids: Integers, `[batch, length]`.
        positions: Each token's place in its document, `[batch, length]`. None stands for one
            document in each row.
        training: Whether dropout applies.

    Attributes:
        memory: The dimension along which keys and values lie.
    """

    def __init__(
        self, ids: mtf.Tensor, positions: mtf.Tensor | None = None, training: bool = False
    ) -> None:
        if ids.shape.ndims != 2 or not ids.dtype.is_integer:
            raise UserError(
                f"Tokens are integers of [batch, length], not {ids.dtype.name} of {ids.shape}."
            )
        self.ids, self.training, self.mesh = ids, training, ids.mesh
        self.batch, self.length = ids.shape.dims
        self.memory = mtf.Dimension(MEMORY, self.length.size)
        self._positions = positions

    @property
    def positions(self) -> mtf.Tensor:
        """They lack `batch` if they are the same in each row."""
        return self._places() if self._positions is None else self._positions

    @property
    def is_plain(self) -> bool:
        """Whether the positions count from 0 along each row."""
        return self._positions is None

    def hidden(self, window: int = 0) -> mtf.Tensor:
        """Whether a token may not see another: `[length, memory]`, with `batch` if rows differ.

        It sees itself and what comes before it in its document, or the last `window` of those.
        """
        check_count("window", window, least=0)
        places, others = self._places(), mtf.range(self.mesh, self.memory, tf.int32)
        hidden = mtf.less(places, others)
        if 0 < window < self.memory.size:
            hidden = mtf.logical_or(hidden, mtf.greater(places - (window - 1), others))
        if self._positions is not None:
            first = mtf.sub(places, self._positions, self.ids.shape)
            hidden = mtf.logical_or(mtf.greater(first, others), hidden)
        return hidden

    def remember(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        """Returns keys or values with `memory` for `length`. In generation it caches them.

        Args:
            x: `[batch, length, ...]`.
            name: What to call the cache.
        """
        return mtf.rename_dimension(x, self.length.name, MEMORY)

    def _places(self) -> mtf.Tensor:
        """Where each token is along `memory`."""
        return mtf.range(self.mesh, self.length, tf.int32)


class Chunk(Tokens):
    """The next few tokens of a text. Each layer keeps what it needs of those that came before.

    Args:
        ids: The chunk, `[batch, length]`. A short one is filled up with its last token.
        positions: Where each of those is in the text. Earlier calls have covered all before them.
        slots: For each place in the text, the token of the chunk that is there, or -1.
    """

    def __init__(self, ids: mtf.Tensor, positions: mtf.Tensor, slots: mtf.Tensor) -> None:
        super().__init__(ids)
        self.memory, self._at, self._slots = slots.shape[1], positions, slots
        self._writes: list[mtf.Operation] = []
        self._own = set(self.mesh.graph.operations)

    @property
    def is_plain(self) -> bool:
        return False

    def remember(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        count = len(self.mesh.graph.operations)
        shape = mtf.Shape([self.memory if dim == self.length else dim for dim in x.shape.dims])
        # Layers that share weights have a cache each. Copies of the model share those of one size.
        with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
            earlier = mtf.get_variable(
                x.mesh,
                f"cache_{len(self._writes)}_of_{self.memory.size}",
                shape,
                x.dtype,
                initializer=tf.zeros_initializer(),
                trainable=False,
                collections=[tf.GraphKeys.LOCAL_VARIABLES],  # No checkpoint holds it.
            )
        added = mtf.gather(x, self._slots, self.length, shape)
        extended = mtf.where(mtf.less(self._slots, 0), earlier, added, shape)
        self._writes.append(mtf.assign(earlier, extended))
        self._own.update(self.mesh.graph.operations[count:])
        return extended

    def finish(self, x: mtf.Tensor) -> mtf.Tensor:
        """Picks the last token's row of `x`. Computing it stores the chunk's keys and values."""
        needed = {x.operation}
        for op in reversed(self.mesh.graph.operations):
            if op not in needed:
                continue
            needed.update(y.operation for y in op.inputs)
            if op not in self._own and self._crosses(op):
                raise UserError(
                    f"Operation {op.name!r} works along {self.length.name!r}, so it would go wrong "
                    "in generation, which passes a few tokens at a time. Take places from "
                    "text.positions, and reach earlier tokens by text.remember or nn.attend."
                )
        last = mtf.constant(self.mesh, self.length.size - 1, [self.batch], tf.int32)
        return mtf.depend(mtf.gather(x, last, self.length), self._writes)

    def _crosses(self, op: mtf.Operation) -> bool:
        had, has = (any(self.length in x.shape for x in side) for side in (op.inputs, op.outputs))
        # A range, a shift or a running sum keeps the dimension that it works along.
        along = getattr(op, "dim", getattr(op, "_dim", None))
        return (had and not has) or along == self.length

    def _places(self) -> mtf.Tensor:
        return self._at
