"""What an estimator, a model function and their hooks tell each other about one graph."""

from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.files import is_local
from meshipu.checkpoint.lock import Hold
from meshipu.errors import UserError
from meshipu.estimator.guard import Guard
from meshipu.estimator.noise import drawing_ops
from meshipu.estimator.position import Position

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_run",)


@dataclass
class Run:
    """The one such object of a graph.

    Attributes:
        estimator: The Estimator that runs the graph, if its checkpoints are in our care.
        steps_per_run: The most steps that one host call may take; None for no fixed limit.
        steps: Once the model function has asked for it, the length of its on-device loop.
        next_steps: How many steps the coming host call is to take.
        last_step: Where this call of `train` is to stop, once that is known.
        period: If set, a host call also ends on each multiple of this step.
        save_every: The steps between checkpoints, if they go by steps.
        position: Training's place in its input.
        is_export: The graph is going into a SavedModel.
        keep_mesh: The inputs are placeholders, but this is not an export.
        checkpoint_path: The checkpoint that will be restored, if it is known.
        guard: The training run's hold on its folder and on signals.
        holds: Keep a trainer from deleting the checkpoints that a warm start is going to read.
        details: Fields of the checkpoint's record that only the model function knows.
    """

    estimator: Any = None
    steps_per_run: int | None = 1
    steps: tf.Tensor | None = None
    next_steps: int = 1
    last_step: int | None = None
    period: int | None = None
    save_every: int | None = None
    position: Position | None = None
    is_export: bool = False
    keep_mesh: bool = False
    checkpoint_path: str | None = None
    guard: Guard | None = None
    holds: list[Hold] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def current(cls) -> "Run":
        runs = tf.get_collection_ref(_KEY)
        if not runs:
            runs.append(cls())
        return runs[0]

    def loop_length(self) -> tf.Tensor | None:
        """Returns how many steps the training op should take, or None for one step and no loop.

        Call it once the model is built.
        """
        if self.steps_per_run == 1:
            return None
        if self.position and not self.position.in_loop and drawing_ops():
            return None  # In a loop they would draw other numbers after a resume.
        if summaries := tf.get_collection(tf.GraphKeys.SUMMARIES):
            # Fetched beside the loop, a summary of the input would take a batch away from it.
            if self.steps_per_run is None:
                return None
            raise UserError(
                f"The TensorFlow summary {summaries[0].op.name!r} cannot be computed inside an "
                f"on-device loop of steps_per_run={self.steps_per_run}. Use mtf.scalar_summary, "
                "or leave steps_per_run out."
            )
        self.steps = tf.placeholder_with_default(1, [], name="steps_per_run")
        return self.steps


def recorded(model_dir: str, checkpoint_path: str | None = None) -> checkpoint.Record:
    """Returns the record of a checkpoint, the folder's newest by default, or else a blank one."""
    if not is_local(checkpoint_path or model_dir):
        return checkpoint.Record()
    source = checkpoint_path or (checkpoint.latest(model_dir) and model_dir)
    return (checkpoint.read_record(source) if source else None) or checkpoint.Record()
