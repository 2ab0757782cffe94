"""The entries of a stage assignment. Each stands for one call of a layer or of a nested model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from meshipu.compat.internals.keras import models


@dataclass
class SequentialLayerPipelineStageAssignment:
    """A layer of a Sequential model."""

    layer: Any
    pipeline_stage: int | None = None
    is_nested_model: ClassVar[bool] = False


@dataclass
class SequentialNestedModelPipelineStageAssignment:
    """A model inside a Sequential model, with the records of its own calls."""

    nested_model: Any
    pipeline_stage_assignments: Sequence[Any]
    is_nested_model: ClassVar[bool] = True


@dataclass
class _LayerCall:
    layer: Any
    node_index: int
    pipeline_stage: int | None = None
    is_nested_model: ClassVar[bool] = False

    @property
    def inbound_layers(self) -> list[Any]:
        """The layers whose outputs this call reads."""
        return models.inbound_layers(self.layer, self.node_index)


@dataclass
class _ModelCall:
    nested_model: Any
    node_index: int
    pipeline_stage_assignments: Sequence[Any]
    is_nested_model: ClassVar[bool] = True

    @property
    def inbound_layers(self) -> list[Any]:
        """The layers whose outputs this call reads."""
        return models.inbound_layers(self.nested_model, self.node_index)


class FunctionalLayerPipelineStageAssignment(_LayerCall):
    """A call of a layer in a Functional model. `node_index` tells a shared layer's calls apart."""


class FunctionalNestedModelPipelineStageAssignment(_ModelCall):
    """A call of a model in a Functional model, with the records of its own calls."""


class ModelLayerPipelineStageAssignment(_LayerCall):
    """A call of a layer in the `call` of a subclass."""


class NestedModelPipelineStageAssignment(_ModelCall):
    """A call of a model in the `call` of a subclass, with the records of its own calls."""


def kinds(model: Any) -> tuple[Any, Any]:
    """The classes of a model's records: for a layer, and for a nested model."""
    if isinstance(model, models.Sequential):
        return SequentialLayerPipelineStageAssignment, SequentialNestedModelPipelineStageAssignment
    if isinstance(model, models.Functional):
        return FunctionalLayerPipelineStageAssignment, FunctionalNestedModelPipelineStageAssignment
    return ModelLayerPipelineStageAssignment, NestedModelPipelineStageAssignment


def table(records: Sequence[Any], title: str, width: int) -> list[str]:
    """The lines that `print_pipeline_stage_assignment_summary` prints."""

    def line(*cells: str) -> str:
        sizes = width // 2, width - width // 2 - 14
        return "".join(f"{x[: n - 1]:<{n}}" for x, n in zip(cells, sizes)) + cells[-1]

    def rows(own: Sequence[Any], indent: str) -> list[str]:
        lines = []
        for record in own:
            layer = record.nested_model if record.is_nested_model else record.layer
            name = f"{indent}{layer.name} ({type(layer).__name__})"
            name += f" ({record.node_index})" if hasattr(record, "node_index") else ""
            reads = ", ".join(x.name for x in getattr(record, "inbound_layers", ()))
            lines.append(line(name, reads, str(getattr(record, "pipeline_stage", ""))))
            lines += rows(getattr(record, "pipeline_stage_assignments", ()), f"{indent}  ")
        return lines

    heading = line("Layer (type) (node index)", "Input Layers", "Pipeline Stage")
    return [f'Model: "{title}"', "_" * width, heading, "=" * width, *rows(records, ""), "_" * width]
