"""What an estimator, a model function and their hooks tell each other about one graph."""

from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.errors import UserError
from meshipu.estimator.guard import Guard

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_run",)


@dataclass
class Run:
    """The one such object of a graph.

    Attributes:
        managed: A SafeEstimator runs the graph, and sees to the checkpoints itself.
        steps_per_run: The most steps that one host call may take; None for no fixed limit.
        steps: Once the model function has asked for it, the length of its on-device loop.
        next_steps: How many steps the coming host call is to take.
        period: If set, a host call also ends on each multiple of this step.
        position: If known, the steps' worth of input that training is to skip.
        loop_reads_input: The on-device loop skips and reads the input for itself.
        input_ended: That loop has found too little input for another step.
        keep_mesh: The inputs are placeholders, but this is not an export.
        checkpoint_path: The checkpoint that will be restored, if it is known.
        guard: The training run's hold on its folder and on signals.
        details: Fields of the checkpoint's record that only the model function knows.
    """

    managed: bool = False
    steps_per_run: int | None = 1
    steps: tf.Tensor | None = None
    next_steps: int = 1
    period: int | None = None
    position: int | None = None
    loop_reads_input: bool = False
    input_ended: bool = False
    keep_mesh: bool = False
    checkpoint_path: str | None = None
    guard: Guard | None = None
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
    path = checkpoint_path or checkpoint.latest(model_dir)
    return (checkpoint.read_record(path) if path else None) or checkpoint.Record()
