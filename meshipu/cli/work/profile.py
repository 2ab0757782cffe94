"""`train --profile`: takes a run's next few steps with labelled ops, and traces some of them.

The rest of the run resumes from their checkpoint, so it is as fast as ever and ends the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

from meshipu.cli.console import log
from meshipu.paths import AnyPath

# The first step compiles and the second still warms up. The last also computes summaries.
_STEPS, _TRACED = 5, 2


def trace_steps(
    train: Callable[[int, Sequence[Any]], object],
    folder: AnyPath,
    step: int,
    last_step: int,
    backend: str,
) -> None:
    """Calls `train` with a step to stop at and hooks, then writes the trace in `folder`."""
    from meshipu.backends.tensorflow.labels import labelling
    from meshipu.checkpoint.errors import writing
    from meshipu.report import trace

    count = min(_STEPS, last_step - step)
    first = min(_STEPS - _TRACED - 1, count - 1)
    calls = range(first, min(first + _TRACED, count))
    with labelling() as labels:
        hook = trace.XlaTraceHook(calls) if backend == "xla" else trace.TraceHook(labels, calls)
        train(step + count, [hook])
    steps = [str(step + call + 1) for call in calls]
    path = folder / f"trace-{steps[0]}.json"
    with writing(path.name, folder):
        path.write_text(hook.to_json(), encoding="utf-8")
    which = f"step{'s' * (len(steps) > 1)} {' and '.join(steps)}"
    log.info("Wrote a trace of %s to %s. Open it in Perfetto.", which, path)
