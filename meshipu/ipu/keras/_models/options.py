"""What a model's `set_*_options` methods choose, and the checks of it."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from meshipu.errors import UserError, check_count, suggest
from meshipu.ipu.gradient_accumulation import GradientAccumulationReductionMethod, Method
from meshipu.ipu.ops import pipelining_ops

_STEPS = "gradient_accumulation_steps_per_replica"
_ACCUMULATION = ("dtype", "offload_weight_update_variables", "replicated_optimizer_state_sharding")
_KERAS_SETS = """gradient_accumulation_count computational_stages repeat_count inputs infeed_queue
    outfeed_queue optimizer_function outfeed_loss outfeed_mask batch_serialization_iterations
    pipeline_depth reduction_method""".split()


class ReplicatedMetricReductionMethod(Method):
    """What the logs hold under replication. NONE is the last replica's value."""

    NONE = 0
    LIST = 1
    SUM = 2
    MEAN = 3


@dataclass(frozen=True)
class Options:
    accumulation_steps: int | None = None
    pipeline_steps: int | None = None
    gradient_reduction: GradientAccumulationReductionMethod = (
        GradientAccumulationReductionMethod.SUM
    )
    metric_reduction: ReplicatedMetricReductionMethod = ReplicatedMetricReductionMethod.NONE
    device_mapping: list[int] | None = None
    accumulate_outfeed: bool = False
    asynchronous: bool = False
    infeed: Mapping[str, Any] = field(default_factory=dict)
    outfeed: Mapping[str, Any] = field(default_factory=dict)
    # These two may hold functions, and are not saved.
    accumulation_keywords: Mapping[str, Any] = field(default_factory=dict)
    pipeline_keywords: Mapping[str, Any] = field(default_factory=dict)

    def with_accumulation(self, steps: Any, method: Any, keywords: Mapping[str, Any]) -> "Options":
        _check_keywords(keywords, (*_ACCUMULATION, "name"), ("opt", "num_mini_batches"))
        return dataclasses.replace(
            self,
            accumulation_steps=check_count(_STEPS, steps) or self.accumulation_steps,
            gradient_reduction=GradientAccumulationReductionMethod.parse(method),
            accumulation_keywords=keywords,
        )

    def with_pipeline(
        self, steps: Any, mapping: Any, summed: Any, method: Any, keywords: Mapping[str, Any]
    ) -> "Options":
        known = inspect.signature(pipelining_ops.pipeline).parameters
        _check_keywords(keywords, known, _KERAS_SETS)
        if keywords.get("continuous_weight_updates"):
            raise NotImplementedError("Continuous weight updates are currently not supported.")
        pipelining_ops.PipelineSchedule(keywords.get("pipeline_schedule") or 0)
        if mapping is not None:
            if not isinstance(mapping, list) or None in mapping:
                raise UserError(
                    f"Expected `device_mapping` to be a list of integers, an IPU for each stage, "
                    f"but it is {mapping!r}."
                )
            mapping = [check_count("An IPU in device_mapping", ipu, 0) for ipu in mapping]
        return dataclasses.replace(
            self,
            pipeline_steps=check_count(_STEPS, steps) or self.pipeline_steps,
            gradient_reduction=GradientAccumulationReductionMethod.parse(method),
            device_mapping=self.device_mapping if mapping is None else mapping,
            accumulate_outfeed=self.accumulate_outfeed if summed is None else bool(summed),
            pipeline_keywords=keywords,
        )

    def with_infeed(self, keywords: Mapping[str, Any]) -> "Options":
        known = ("prefetch_depth", "optimise_latency", "device_ordinal")
        _check_keywords(keywords, known, ("dataset", "infeed_spec", "element_spec"))
        return dataclasses.replace(self, infeed=keywords)

    def with_outfeed(self, keywords: Mapping[str, Any]) -> "Options":
        known = ("buffer_depth", "optimise_latency")
        _check_keywords(keywords, known, ("outfeed_mode", "device_ordinal"))
        return dataclasses.replace(self, outfeed=keywords)

    def to_config(self) -> dict[str, Any]:
        """The options that differ from the defaults, as plain data."""
        defaults = vars(Options())
        return {
            name: value.name if isinstance(value, Method) else value
            for name, value in vars(self).items()
            if value != defaults[name] and not name.endswith("_keywords")
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Options":
        defaults, fields = vars(cls()), dict(config)
        for name in fields.keys() & {"gradient_reduction", "metric_reduction"}:
            fields[name] = defaults[name].parse(fields[name])
        return cls(**fields)


def _check_keywords(given: Collection[str], known: Collection[str], taken: Collection[str]) -> None:
    for name in given:
        if name == "experimental_normalize_gradients":
            raise UserError(
                f"{name} is no longer supported. Use gradient_accumulation_reduction_method="
                "'mean', and divide the learning rate by the number of replicas."
            )
        if name in taken:
            raise UserError(f"Found `{name}` among the keywords. The model sets that itself.")
        if name not in known:
            raise TypeError(f"There is no option {name!r}.{suggest(name, {*known} - {*taken})}")
