"""Sampling from a decoder, whose keys and values stay on the devices between calls.

`sample` runs on the host, and `Cache` is its other half inside the model.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import mtf

# Tokens in one call. Reading the weights is most of a call's cost, so a few cost little more than
# one, and a prompt needs no second copy of the model.
_CHUNK = 8

Predict = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


class Cache:
    """One call's chunk of a text, and what each layer remembers of the tokens before it.

    Args:
        mesh: The model's mesh.
        features: `text`, `[batch, memory_length]`, and the `start` and `stop` of the chunk in it,
            each `[batch]`. Earlier calls must have covered all that comes before `start`.

    Attributes:
        tokens: The chunk, `[batch, length]`. What lies beyond `stop` has no effect.
        places: Where in the text each of those is.
    """

    def __init__(self, mesh: mtf.Mesh, features: Mapping[str, tf.Tensor]) -> None:
        rows, size = features["text"].shape.as_list()
        batch, self._memory = mtf.Dimension("batch", rows), mtf.Dimension("memory_length", size)
        self._length = mtf.Dimension("length", _CHUNK)
        text = mtf.import_tf_tensor(mesh, features["text"], [batch, self._memory])
        start, stop = (mtf.import_tf_tensor(mesh, features[x], [batch]) for x in ("start", "stop"))
        chunk = mtf.Shape([batch, self._length])
        self.places = mtf.add(start, mtf.range(mesh, self._length, tf.int32), chunk)
        self.tokens = mtf.gather(text, self.places, self._memory, chunk)
        self._offsets = mtf.sub(mtf.range(mesh, self._memory, tf.int32), start, text.shape)
        self._last = stop - start - 1
        self._writes: list[mtf.Operation] = []

    def extend(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        """Adds the chunk's keys or values to the earlier ones, which are split as they are.

        Args:
            x: `[batch, length, heads, d_head]`.
            name: Tells this store from the others of the current variable scope.

        Returns:
            `[batch, memory_length, heads, d_head]`.
        """
        shape = mtf.Shape([self._memory if dim == self._length else dim for dim in x.shape.dims])
        earlier = mtf.get_variable(
            x.mesh,
            f"{name}/cache",
            shape,
            x.dtype,
            initializer=tf.zeros_initializer(),
            trainable=False,
            collections=[tf.GraphKeys.LOCAL_VARIABLES],  # No checkpoint holds it.
        )
        added = mtf.gather(x, self._offsets, self._length, shape)
        extended = mtf.where(mtf.less(self._offsets, 0), earlier, added, shape)
        self._writes.append(mtf.assign(earlier, extended))
        return extended

    def finish(self, x: mtf.Tensor) -> mtf.Tensor:
        """Picks the last token's row of `x`. Computing it stores the chunk's keys and values."""
        return mtf.depend(mtf.gather(x, self._last, self._length), self._writes)


def sample(
    predict: Predict,
    prompt: Sequence[int],
    count: int,
    context: int,
    choose: Callable[[np.ndarray], int],
) -> Iterator[int]:
    """Yields `count` tokens after `prompt`, each of which `choose` picks from its logits.

    The model sees at most `context` tokens. A key depends on its token's position, so the window
    cannot slide: when it is full, its newer half is read again from position 0.
    """
    seen, cached = list(prompt[-context:]), 0
    text = np.zeros((1, min(context, len(seen) + count)), np.int32)
    for _ in range(count):
        if len(seen) > context:
            seen, cached = seen[-((context + 1) // 2) :], 0
        text[0, : len(seen)] = seen
        for start in range(cached, len(seen), _CHUNK):
            cached = min(start + _CHUNK, len(seen))
            span = {"start": np.array([start], np.int32), "stop": np.array([cached], np.int32)}
            logits = predict({"text": text, **span})["logits"][0]
        seen.append(choose(logits))
        yield seen[-1]


def draw(
    logits: np.ndarray, temperature: float, top_k: int | None, rng: np.random.Generator
) -> int:
    """Samples from the softmax of `logits / temperature`, among the `top_k` likeliest tokens."""
    if top_k and top_k < len(logits):
        logits = np.where(logits >= np.partition(logits, -top_k)[-top_k], logits, -np.inf)
    # The largest logit under Gumbel noise is such a sample. Each token has noise of its own, so
    # rounding in the logits, which differs between layouts, can only decide a near tie.
    return int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape)))
