"""Runs one training step of a layout check, from any state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.ir.layout import Layout
from meshipu.named.lowering import Lowering
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.room import require_room
from meshipu.passes.options import Options
from meshipu.runtime.devices import session_config

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Step:
    """One training step, built in the current TensorFlow graph and not yet lowered.

    Attributes:
        inputs: Placeholders for the arrays of a batch.
        gradients: By variable name.
        given_gradients: By variable name, placeholders that take the gradients' place in `updates`.
        use_given: A bool placeholder that says whether they do.
        statistics: The names of the variables that the model, not its optimizer, updates.
    """

    mesh: Any
    inputs: Sequence[tf.Tensor]
    loss: Any
    gradients: Mapping[str, Any]
    given_gradients: Mapping[str, tf.Tensor]
    use_given: tf.Tensor
    updates: Sequence[Any]
    statistics: frozenset[str]


class Outcome(NamedTuple):
    loss: np.ndarray
    gradients: Arrays
    state: Arrays


class LoweredStep:
    """A step lowered under one layout, which can start from any state."""

    def __init__(
        self,
        build: Callable[[], Step],
        layout: Layout,
        seed: int,
        options: Options,
        backend: str | None = None,
    ) -> None:
        self.layout, self._graph = layout, tf.Graph()
        self._config = session_config(str(layout.mesh))
        with self._graph.as_default():
            tf.set_random_seed(seed)
            tf.train.get_or_create_global_step()
            self.step = step = build()
            impl = MeshImpl(
                str(layout.mesh), layout.rules_text, session_config=self._config, backend=backend
            )
            self._lowering = Lowering(
                step.mesh.graph, {step.mesh: impl}, seed=seed, strict=True, **asdict(options)
            )
            require_room(self._lowering, step.updates, [step.loss, *step.gradients.values()])
            self._train = self._lowering.train_step(
                step.updates, fetches=[step.loss, *step.gradients.values()]
            )
            variables = {variable.op.name: variable for variable in tf.global_variables()}
            self._state = {name: tf.convert_to_tensor(v) for name, v in variables.items()}
            self._new_state = {n: tf.placeholder(x.dtype, x.shape) for n, x in self._state.items()}
            self._load = tf.group([tf.assign(v, self._new_state[n]) for n, v in variables.items()])
            self._initialize = tf.group(
                tf.global_variables_initializer(),
                tf.local_variables_initializer(),
                tf.tables_initializer(),
            )

    def start(self) -> tf.Session:
        session = tf.Session(graph=self._graph, config=self._config)
        session.run(self._initialize)
        return session

    def state(self, session: tf.Session) -> Arrays:
        return dict(session.run(self._state))

    def train(
        self, session: tf.Session, state: Arrays, batch: Sequence[Any], given: Arrays | None = None
    ) -> Outcome:
        _, (loss, *gradients) = session.run(
            self._train, self._prepare(session, state, batch, given)
        )
        return Outcome(loss, dict(zip(self.step.gradients, gradients)), self.state(session))

    def values(
        self, tensors: Sequence[Any], state: Arrays, batch: Sequence[Any], given: Arrays
    ) -> list[np.ndarray]:
        """Returns what any of the graph's tensors hold during a training step."""
        with self._graph.as_default():
            train = self._lowering.train_step(self.step.updates, fetches=tensors)
        with self.start() as session:
            return list(session.run(train, self._prepare(session, state, batch, given))[1])

    def _prepare(
        self, session: tf.Session, state: Arrays, batch: Sequence[Any], given: Arrays | None
    ) -> dict[tf.Tensor, Any]:
        session.run(self._load, {x: state[name] for name, x in self._new_state.items()})
        feeds = {self.step.given_gradients[name]: value for name, value in (given or {}).items()}
        return feeds | dict(zip(self.step.inputs, batch)) | {self.step.use_given: bool(given)}
