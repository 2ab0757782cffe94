"""Traces one round of a pipeline: a micro-batch, and what follows the last one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import eager, graphs
from meshipu.compat.keras import is_keras_input
from meshipu.errors import UserError
from meshipu.ipu._core.markers import Loop, Pipeline, Region
from meshipu.ipu._core.program import own_ops, sources
from meshipu.ipu._tracing import arguments, tracing
from meshipu.ipu.gradient_accumulation import (
    GradientAccumulationReductionMethod,
    accumulate,
    accumulator_dtype,
)
from meshipu.ipu.scopes import ipu_shard
from meshipu.runtime.functions import Tensor

# The functions of one stage, each with its shard.
Stage = Sequence[tuple[Callable[..., Any], int]]


@dataclass(frozen=True)
class Outfeed:
    """What goes to the outfeed queue. See `pipelining_ops.pipeline`."""

    queue: Any
    loss_only: bool
    mask: Sequence[bool] | None
    summed: bool
    dtype: Any


@dataclass(frozen=True)
class Training:
    """`function` takes the last stage's outputs, and returns an `OptimizerFunctionOutput`."""

    function: Callable[[Sequence[Any]], Any]
    method: GradientAccumulationReductionMethod
    dtype: Any


@dataclass(frozen=True)
class Round:
    stages: Sequence[Stage]
    count: Tensor
    schedule: str
    inputs: Sequence[Any]
    infeed: Any
    outfeed: Outfeed
    training: Training | None

    def trace(self) -> list[Any]:
        """Returns the ops that make up the round."""
        shards, regions = [stage[0][1] for stage in self.stages], []
        with tracing.open_loop(self.count) as loop:
            loop.is_round = True
            outputs: list[Any] = []
            for number, stage in enumerate(self.stages):
                regions.append(Region())
                positional, keywords = arguments.draw(None if number else self.infeed, loop)
                given = outputs if number else [*self.inputs, *positional]
                outputs = _trace_stage(number, stage, given, keywords, loop)
                regions[-1].close()
            with ipu_shard(shards[-1]):
                chosen = self.training.function(outputs) if self.training else None
                sums = self._send(outputs, chosen, loop)
            regions[-1].close()
            gradients = self._gradients(chosen, loop) if chosen else []
        traced = Pipeline(loop, regions, shards, self.schedule, training=chosen is not None)
        ops = [tracing.close_loop(loop, traced)]
        with tf.control_dependencies(ops):
            if sums is not None:
                ops.append(self.outfeed.queue.enqueue(sums))
            if chosen:
                args, kwargs = chosen.apply_gradients_args, chosen.apply_gradients_kwargs
                update = chosen.opt.apply_gradients(gradients, *args, **kwargs)
                # A tf.function runs the update whatever that returns.
                ops += [] if tf.executing_eagerly_outside_functions() else [tf.group(update)]
        return ops

    def _send(self, outputs: list[Any], chosen: Any, loop: Loop) -> Any:
        """Enqueues a micro-batch's entry, or returns the sum of the round's entries."""
        outfeed, entry = self.outfeed, outputs
        if outfeed.mask is not None:
            if len(outfeed.mask) != len(outputs):
                raise UserError(
                    f"The last stage has {len(outputs)} outputs and outfeed_mask has "
                    f"{len(outfeed.mask)} entries: these need to match in size."
                )
            entry = [x for x, masked in zip(outputs, outfeed.mask) if not masked]
        elif outfeed.loss_only:
            entry = chosen.loss
        elif chosen is None and len(outputs) == 1 and isinstance(outputs[0], Mapping):
            (entry,) = outputs
        if not tf.nest.flatten(entry):
            return None
        if outfeed.queue is None:
            raise UserError(
                f"The last computational stage has tensor outputs: {entry}, but no outfeed_queue "
                "has been provided. Give one, or hide the outputs with outfeed_mask."
            )
        if not outfeed.summed:
            loop.effects.append(outfeed.queue.enqueue(entry))
            return None
        method = GradientAccumulationReductionMethod.SUM
        return tf.nest.map_structure(
            lambda x: _total(x, x.shape, accumulator_dtype(outfeed.dtype, x), method, loop), entry
        )

    def _gradients(self, chosen: Any, loop: Loop) -> list[tuple[Any, Any]]:
        """The round's gradients. One whose shape may vary is the last micro-batch's."""
        assert self.training is not None
        pairs = []
        for gradient, variable in _differentiate(chosen):
            if gradient is not None and variable.shape.is_fully_defined():
                dtype = accumulator_dtype(self.training.dtype, variable)
                gradient = _total(gradient, variable.shape, dtype, self.training.method, loop)
            pairs.append((gradient, variable))
        return pairs


def _differentiate(chosen: Any) -> list[tuple[Any, Any]]:
    """A tape's gradients would not tell their stages, so it only names the variables."""
    args, kwargs = chosen.compute_gradients_args, dict(chosen.compute_gradients_kwargs)
    variables = chosen.variables or (chosen.tape and chosen.tape.watched_variables())
    if not variables and tf.executing_eagerly_outside_functions():
        variables = eager.trainable_variables_used()
    if isinstance(chosen.opt, tf.train.Optimizer):
        if variables and not args:
            kwargs.setdefault("var_list", list(variables))
        return list(chosen.opt.compute_gradients(chosen.loss, *args, **kwargs))
    variables = kwargs.pop("var_list", None) or variables or tf.trainable_variables()
    if args or kwargs:
        raise UserError("Of the arguments of compute_gradients, a Keras optimizer takes var_list.")
    scales = hasattr(chosen.opt, "get_scaled_loss")
    loss = chosen.opt.get_scaled_loss(chosen.loss) if scales else chosen.loss
    gradients = tf.gradients(loss, list(variables))
    gradients = chosen.opt.get_unscaled_gradients(gradients) if scales else gradients
    if all(gradient is None for gradient in gradients):
        raise UserError("The pipeline's loss depends on none of the variables to train.")
    return [(g, v) for g, v in zip(gradients, variables) if g is not None]


def _total(
    x: Any, shape: Any, dtype: Any, method: GradientAccumulationReductionMethod, loop: Loop
) -> Tensor:
    """After the pipeline, the result is the sum of `x` over all micro-batches."""
    state = loop.carry(shape, dtype)
    state.set(accumulate(state.value, x, method, loop.index, loop.count))
    return state.next


def _trace_stage(
    number: int, stage: Stage, positional: Sequence[Any], keywords: Mapping[str, Any], loop: Loop
) -> list[Any]:
    """Returns the stage's outputs. Its side effects run whether or not those depend on them."""
    outputs, start = [], tf.no_op(f"stage_{number}")
    for function, shard in stage:
        with ipu_shard(shard), tf.control_dependencies([start]):
            returned = arguments.call(function, positional, keywords, f"stage {number}")
            for x in arguments.as_list(returned):
                if not isinstance(x, tf.Operation):
                    outputs.append(tf.nest.map_structure(tf.convert_to_tensor, x))
    made = _descendants([start])
    # Laying out a Keras model calls its layers once more, on a placeholder that nobody feeds.
    layout = set(_descendants(list(filter(is_keras_input, made))))
    loop.effects += [op for op in own_ops(made) if tracing.has_effect(op) and op not in layout]
    return outputs


def _descendants(roots: Sequence[Any]) -> list[Any]:
    """Some ops, of which the oldest comes first, and those that depend on them."""
    found = dict.fromkeys(roots)
    for op in roots[0].graph.get_operations() if roots else ():
        if graphs.is_newer(op, roots[0]) and not found.keys().isdisjoint(sources(op)):
            found[op] = None
    return list(found)
