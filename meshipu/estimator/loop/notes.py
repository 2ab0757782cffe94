"""What a model function has to say to whoever runs its spec. The spec's hooks carry it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.estimator import SaverHook


class Stride(NamedTuple):
    """How many steps a host call takes.

    Attributes:
        steps: That number. With `choose` it is the most, or None for no fixed limit.
        choose: Is told the number before each call, and returns what to feed.
    """

    steps: int | None = 1
    choose: Callable[[int], Mapping[tf.Tensor, int]] | None = None


class Gauge(NamedTuple):
    """A number about a host call's last step, which is computed only if `wanted` is fed True."""

    value: tf.Tensor
    wanted: tf.Tensor


class Course(NamedTuple):
    """What a hook that takes steps of its own has to respect.

    Attributes:
        must_pause: Whether the next step has to be the training loop's.
        last_step: Where this call of `train` is to stop.
        save_every: The steps between checkpoints, if they go by steps.
    """

    must_pause: Callable[[], bool]
    last_step: int | None = None
    save_every: int | None = None


@dataclass(frozen=True)
class Note:
    """What one hook says, or all of them together.

    Attributes:
        details: Fields of the checkpoint's record that only the model function knows.
        dimensions: Each variable's dimension names, for that record.
        stride: Given if the training op is an on-device loop.
        periods: A host call ends on each multiple of these steps.
        followers: Each is told the course before the first step.
        lowerings: Those of the model's Mesh TensorFlow graphs.
        gradient_norm: That of all gradients as one vector, unscaled and before any clipping.
        tokens: How many a step takes, if it is a language model's.
        optimizer_state: The names of the variables that only training has.
    """

    details: Mapping[str, Any] = field(default_factory=dict)
    dimensions: Mapping[str, list[str]] = field(default_factory=dict)
    stride: Stride | None = None
    periods: tuple[int, ...] = ()
    followers: tuple[Callable[[Course], None], ...] = ()
    lowerings: tuple[Any, ...] = ()
    gradient_norm: Gauge | None = None
    tokens: int | None = None
    optimizer_state: tuple[str, ...] = ()

    @classmethod
    def gather(cls, hooks: Iterable[Any]) -> "Note":
        """Joins the notes of hooks, of listeners, and of the saver hooks' listeners."""
        holders = list(hooks)
        savers = [x for x in holders if isinstance(x, tf.train.CheckpointSaverHook)]
        holders += [x for saver in savers for x in SaverHook.listeners_of(saver)]
        notes = [x.note for x in holders if isinstance(x, Noted)]
        return cls(
            {name: x for note in notes for name, x in note.details.items()},
            {name: x for note in notes for name, x in note.dimensions.items()},
            next((note.stride for note in reversed(notes) if note.stride), None),
            tuple(x for note in notes for x in note.periods),
            tuple(x for note in notes for x in note.followers),
            tuple(dict.fromkeys(x for note in notes for x in note.lowerings)),
            next((note.gradient_norm for note in notes if note.gradient_norm), None),
            next((note.tokens for note in notes if note.tokens), None),
            tuple(x for note in notes for x in note.optimizer_state),
        )


class Noted:
    """A hook or a listener that holds a note."""

    def __init__(self, note: Note) -> None:
        self.note = note


class NoteHook(Noted, tf.train.SessionRunHook):
    """By itself, it does nothing but carry its note."""
