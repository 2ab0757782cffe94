"""Which stage makes each layer call of a model, and the rules that this has to follow."""

import collections
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from meshipu.compat.internals.keras import models
from meshipu.errors import UserError, check_count
from meshipu.ipu.keras._models import calls, records
from meshipu.ipu.keras._models.calls import Call, Graph

# What is saved: for each call, its layer's name, and its stage or a nested model's own list.
Stages = list[list[Any]]


class Step(NamedTuple):
    """A call with its stage. A nested model that is split has `inner` steps instead."""

    call: Call
    stage: int | None
    inner: Sequence["Step"] = ()


def leaves(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from leaves(step.inner) if step.inner else [step]


class Assignment:
    """One model's stages.

    Attributes:
        stages: What was set or loaded. None leaves it to `PipelineStage`; an empty list does not.
        is_stale: Whether layers have been added or removed since.
        had_tags: Whether it used `PipelineStage` when it was saved.
    """

    def __init__(self) -> None:
        self.stages: Stages | None = None
        self.is_stale = self.had_tags = False
        self._graphs = calls.Graphs()

    def steps(self, model: Any) -> list[Step]:
        """The checked steps of a pipelined model, and none for another."""
        if self.stages is None and not calls.has_tags(model):
            if self.had_tags:
                raise UserError(
                    f"The `call` of {model.name!r} had stages when it was saved. Give load_model "
                    "its class in custom_objects, or call reset_pipeline_stage_assignment()."
                )
            return []
        if self.stages == []:
            return []
        if self.is_stale:
            raise UserError(
                f"The pipeline stage assignment of {model.name!r} is no longer valid, as layers "
                "have been added or removed. Call set_pipeline_stage_assignment again."
            )
        steps = self._current(model)
        self._check(model, steps)
        return steps

    def saved(self, model: Any) -> Stages | None:
        """A subclass brings its `PipelineStage` scopes along, but a graph's are gone."""
        if self.stages is None and isinstance(model, models.Functional) and calls.has_tags(model):
            return _named(self._current(model))
        return _named(self._current(model)) if self.is_stale else self.stages

    def get(self, model: Any) -> list[Any]:
        return self._records(model, self._current(model))

    def set(self, model: Any, given: Any) -> None:
        steps = self._read(model, None, given)
        self._check(model, steps)
        self.stages, self.is_stale = _named(steps), False

    def reset(self) -> None:
        self.stages, self.is_stale = [], False

    def _current(self, model: Any) -> list[Step]:
        if self.stages is None:
            return self._tagged(model, None, None)
        return self._matched(model, None, self.stages)

    def _tagged(self, model: Any, node: Any, default: int | None) -> list[Step]:
        steps = []
        for call in self._graphs.of(model, node).calls:
            own = calls.tags.get(call.node) if call.node else None
            stage = calls.tags.get(call.layer, default) if own is None else own
            if own is None and isinstance(call.layer, models.Model) and calls.has_tags(call.layer):
                steps.append(Step(call, stage, self._tagged(call.layer, call.node, stage)))
            else:
                steps.append(Step(call, stage))
        return steps

    def _matched(self, model: Any, node: Any, stages: Stages) -> list[Step]:
        """Goes by name. A subclass names its layers anew each time, so there it goes by order."""
        own = self._graphs.of(model, node).calls
        names = [call.layer.name for call in own]
        entries = [entry for _, entry in stages]
        is_renamed = sorted(names) != sorted(name for name, _ in stages)
        if self.is_stale or len(own) != len(stages) or not is_renamed:
            by_name = collections.defaultdict(list)
            for name, entry in reversed(stages):
                by_name[name].append(entry)
            entries = [by_name[name].pop() if by_name[name] else None for name in names]
        return [
            Step(call, None, self._matched(call.layer, call.node, entry))
            if isinstance(entry, list)
            else Step(call, entry)
            for call, entry in zip(own, entries)
        ]

    def _records(self, model: Any, steps: Sequence[Step]) -> list[Any]:
        of_layer, of_model = records.kinds(model)
        made = []
        for call, stage, inner in steps:
            if isinstance(call.layer, models.Model):
                inside = self._graphs.of(call.layer, call.node).calls
                inner = inner or [Step(x, stage) for x in inside]
                made.append(of_model(*_identity(model, call), self._records(call.layer, inner)))
            else:
                made.append(of_layer(*_identity(model, call), stage))
        return made

    def _read(self, model: Any, node: Any, given: Any) -> list[Step]:
        if not isinstance(given, list):
            raise UserError(
                "A pipeline stage assignment needs to be a list, such as the one from "
                f"get_pipeline_stage_assignment(), not a {type(given).__name__}."
            )
        own = self._graphs.of(model, node).calls
        if len(given) != len(own):
            raise UserError(
                f"The size of the pipeline stage assignment ({len(given)}) does not match the "
                f"number of layer calls in {model.name!r} ({len(own)})."
            )
        steps = []
        for position, (call, record) in enumerate(zip(own, given)):
            if isinstance(model, models.Sequential) and isinstance(record, numbers.Number | None):
                steps.append(Step(call, _checked_stage(call, record)))
                continue
            kind = records.kinds(model)[isinstance(call.layer, models.Model)]
            where = f"Entry {position} of the pipeline stage assignment of {model.name!r}"
            if not isinstance(record, kind):
                raise UserError(f"{where} needs to be a {kind.__name__}, not {record!r}.")
            layer, *index = _identity(model, call)
            named = record.nested_model if record.is_nested_model else record.layer
            if named is not layer or index not in ([], [getattr(record, "node_index", None)]):
                raise UserError(
                    f"{where} is out of order: it has to be for {layer.name!r}"
                    f"{f' with node_index {index[0]}' if index else ''}. Keep the order that "
                    "get_pipeline_stage_assignment() gives."
                )
            if record.is_nested_model:
                inner = self._read(call.layer, call.node, record.pipeline_stage_assignments)
                steps.append(Step(call, None, inner))
            else:
                steps.append(Step(call, _checked_stage(call, record.pipeline_stage)))
        return steps

    def _check(self, model: Any, steps: Sequence[Step]) -> None:
        reached = -1
        for call, stage, _ in leaves(steps):
            if stage is None:
                raise UserError(
                    "All layers of a pipelined model must have an associated pipeline stage, but "
                    f"{call.layer.name!r} has none."
                )
            if isinstance(model, models.Sequential) and stage > reached + 1:
                raise UserError(
                    "The pipeline stages of a Sequential model start at 0 and rise by 0 or 1, but "
                    f"{call.layer.name!r} has stage {stage} where {reached + 1} would be next."
                )
            reached = max(reached, stage)
        self._follow(self._graphs.of(model), steps, [])

    def _follow(self, graph: Graph, steps: Sequence[Step], given: Sequence[int]) -> list[int]:
        """Returns the stages of a graph's outputs, given those of its inputs."""
        made = _pair(graph.inputs, given)
        for step, call in zip(steps, graph.calls):
            reads = [made.get(id(x), 0) for x in call.inputs]
            if step.inner:
                stages = self._follow(self._graphs.of(call.layer, call.node), step.inner, reads)
            elif max(reads, default=0) > (step.stage or 0):
                raise UserError(
                    f"Layer {call.layer.name!r} in pipeline stage {step.stage} has a dependency "
                    f"on the later stage {max(reads)}. Give it that stage, or one after it."
                )
            else:
                stages = [step.stage or 0]
            made |= _pair(call.outputs, stages)
        return [made.get(id(x), 0) for x in graph.outputs]


def _pair(values: Sequence[Any], stages: Sequence[int]) -> dict[int, int]:
    if len(values) != len(stages):
        stages = [max(stages, default=0)] * len(values)
    return dict(zip(map(id, values), stages))


def _identity(model: Any, call: Call) -> tuple[Any, ...]:
    if isinstance(model, models.Sequential):
        return (call.layer,)
    return call.layer, models.node_index(call.node)


def _checked_stage(call: Call, stage: Any) -> int | None:
    return check_count(f"The pipeline stage of {call.layer.name!r}", stage, 0)


def _named(steps: Sequence[Step]) -> Stages:
    return [[x.call.layer.name, _named(x.inner) if x.inner else x.stage] for x in steps]
