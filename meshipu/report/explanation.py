"""What one training step costs under one layout, as plain data.

Sizes are in bytes and times in seconds. All devices of a stage hold and do the same.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from meshipu.cost.traffic import Collective
from meshipu.ir.layout import Layout, axes_text
from meshipu.ir.timetable import Span
from meshipu.ir.types import Dim
from meshipu.passes.options import Options
from meshipu.report import text

FORMAT = "meshipu-explanation"
VERSION = 1


@dataclass(frozen=True)
class Choice:
    """How a model is to run. Each field is the Estimator's argument, and the flag, of its name."""

    mesh_shape: str = ""
    layout: str = ""
    micro_batches: int = 1
    schedule: str = "interleaved"
    recompute: bool = False
    shard_state: str | None = None

    @property
    def is_default(self) -> bool:
        return self == Choice()

    @property
    def flags(self) -> list[str]:
        """The flags that ask for it. Options that have their default are left out."""
        flags = [f"--mesh_shape={self.mesh_shape}", f"--layout={self.layout}"]
        for field in dataclasses.fields(self)[2:]:
            if (value := getattr(self, field.name)) != field.default:
                flags.append(f"--{field.name}" if value is True else f"--{field.name}={value}")
        return flags


def choice_for(layout: Layout, options: Options) -> Choice:
    return Choice(str(layout.mesh), layout.rules_text, **dataclasses.asdict(options))


@dataclass(frozen=True)
class Slice:
    """The part of a variable that each device of `stage` holds.

    Attributes:
        role: "weight", "optimizer" or "statistic".
        dims: The whole variable's dimensions, each with the mesh axes that split it.
        copies: How many devices hold each part.
    """

    name: str
    role: str
    dtype: str
    dims: tuple[Dim, ...]
    stage: int
    bytes: int
    copies: int


@dataclass(frozen=True)
class Stage:
    """What each device of one stage holds and does. A mesh with no `stage` axis has one stage.

    Attributes:
        weights: Weights and statistics.
        activations: The predicted peak of all else: activations, gradients, buffers, and what
            the allocator wastes.
        flops: Floating-point operations in a step.
    """

    weights: int
    optimizer_state: int
    activations: int
    flops: float

    @property
    def memory(self) -> int:
        return self.weights + self.optimizer_state + self.activations


@dataclass(frozen=True)
class Pipeline:
    """A predicted timetable.

    Attributes:
        spans: Each pass of each stage over each micro-batch, with its start and end.
        idle_share: The share of the time for which the average stage waits.
        held: For each stage, the most micro-batches whose activations it holds at once.
    """

    spans: tuple[Span, ...]
    idle_share: float
    held: tuple[int, ...]


@dataclass(frozen=True)
class StepTime:
    """A predicted step time, in parts that add up.

    Attributes:
        compute: Arithmetic and passes over memory, repeated work included.
        communication: Collectives, and sends between stages, as far as computing waits for them.
        overhead: The fixed costs of starting steps and kernels.
        waiting: Stages that wait for each other.
    """

    compute: float
    communication: float
    overhead: float
    waiting: float

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.overhead + self.waiting


@dataclass(frozen=True)
class Explanation:
    """One training step of a model under one choice.

    Slices and collectives are what the engine will hold and issue. Activations and times are
    predictions.

    Attributes:
        mesh: Each axis with its size.
        rules: Each split dimension with its axis, or its axes as in "a+b".
        hardware: Describes the hardware that the times are for.
        flops: Floating-point operations in a step, over all devices.
        repeated_share: The share of those that one device alone would not do: copies of the same
            work, padding and recomputation.
        pipeline: None with one stage and one micro-batch.
        notes: Warnings, and what the figures leave out.
        backend: The one that the figures are for.
        hidden_communication: The time for which a device communicates while it computes.
        tokens_per_second: None unless an input has a dimension named `length`.
        share_of_peak: The operations that one device alone would do, over those that all the
            devices could do in the step's time at their peak rate.
    """

    model: str
    choice: Choice
    mesh: tuple[tuple[str, int], ...]
    rules: tuple[tuple[str, str], ...]
    hardware: str
    variables: tuple[Slice, ...]
    stages: tuple[Stage, ...]
    flops: float
    repeated_share: float
    collectives: tuple[Collective, ...]
    pipeline: Pipeline | None
    time: StepTime
    notes: tuple[str, ...] = ()
    backend: str = "tensorflow"
    hidden_communication: float = 0.0
    examples_per_second: float = 0.0
    tokens_per_second: float | None = None
    share_of_peak: float = 0.0

    @property
    def memory(self) -> int:
        """The predicted peak of the fullest device."""
        return max(stage.memory for stage in self.stages)

    @property
    def total_memory(self) -> int:
        """The sum of all devices' peaks, which is what logical CPU devices take together."""
        each = math.prod(size for _, size in self.mesh) // len(self.stages)
        return each * sum(stage.memory for stage in self.stages)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON's types, with the format's name and version and the totals."""
        totals = {
            "step_seconds": self.time.total,
            "memory": self.memory,
            "total_memory": self.total_memory,
        }
        return {"format": FORMAT, "version": VERSION, **totals, **_plain(self)}

    def __str__(self) -> str:
        return text.render(self)


@dataclass(frozen=True)
class Baseline:
    """A textbook layout, with or without recomputation.

    Attributes:
        name: "data parallel", "sharded weights", "hybrid sharding" or "tensor parallel".
        explanation: In as few micro-batches as fit, or else in the smallest form that was tried.
            None if the layout does not apply.
        obstacle: Why it does not apply.
    """

    name: str
    recompute: bool
    explanation: Explanation | None
    fits: bool
    obstacle: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"explanation": self.explanation and self.explanation.to_dict()}


@dataclass(frozen=True)
class Ranking:
    """The result of a search.

    Attributes:
        best: The plans that fit, fastest first.
        nearest: If none fits, the one that needs the least memory.
        textbook: The usual layouts, for comparison. None that fits is faster than the first plan.
        memory: What each device may hold.
        candidates: How many ways to run the model there were to choose from.
        explained: How many of them were worked out in full.
        exhaustive: Whether bounds ruled out all the others. If not, they only seemed worse.
    """

    best: tuple[Explanation, ...]
    nearest: Explanation | None
    textbook: tuple[Baseline, ...]
    memory: float
    candidates: int
    explained: int
    exhaustive: bool

    def to_dict(self) -> dict[str, Any]:
        plans = {
            "best": [x.to_dict() for x in self.best],
            "nearest": self.nearest and self.nearest.to_dict(),
            "textbook": [x.to_dict() for x in self.textbook],
        }
        return {"format": "meshipu-ranking", "version": VERSION, **vars(self), **plans}

    def __str__(self) -> str:
        return text.render_ranking(self)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {x.name: _plain(getattr(value, x.name)) for x in dataclasses.fields(value)}
    if isinstance(value, Dim):
        axis = axes_text(value.axes) or None
        return {"name": value.name, "size": value.size, "axis": axis, "parts": value.parts}
    if hasattr(value, "_asdict"):
        return {name: _plain(x) for name, x in value._asdict().items()}
    return [_plain(x) for x in value] if isinstance(value, tuple) else value
