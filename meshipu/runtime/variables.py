"""A variable that looks whole to TensorFlow, while its slices are the only copy."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.compat.internals.variables import VariableProtocol, new_handles
from meshipu.errors import LayoutError, UserError
from meshipu.ir.layout import Mesh, Part
from meshipu.ir.types import Dim
from meshipu.runtime import initializers, random, slicing
from meshipu.runtime.devices import is_remote
from meshipu.runtime.functions import Tensor
from meshipu.runtime.host_ops import ancestors
from meshipu.runtime.saveables import StorageSaveable, parts_of_whole
from meshipu.runtime.storage import Distribution, HandleStorage, Storage


class SlicedVariable(VariableProtocol):
    """Stands in TensorFlow's collections and checkpoints under the whole name and shape.

    Until `place` is called it is an ordinary resource variable. In a graph nothing has run by
    then, so the whole value is never allocated.
    """

    def __init__(
        self,
        name: str,
        initial_value: Callable[[], Tensor],
        shape: Any,
        dtype: Any,
        trainable: bool,
        collections: Iterable[str] | None,
    ) -> None:
        self.shape, self.trainable = tf.TensorShape(shape), trainable
        self._initializer = getattr(initial_value, "func", None)
        self._placed = self._written_early = False
        self._early_initial_values: list[Tensor] = []
        # Called whenever the program prepares a session, which is after it has built its ops.
        self.before_first_run: list[Callable[[], None]] = []
        with tf.init_scope():
            self._eager = tf.executing_eagerly()
            with tf.name_scope(None), tf.name_scope(f"{name}/Initializer"):
                self._initial_value = tf.convert_to_tensor(initial_value(), dtype)
            self._first_initial_value = None if self._eager else self._initial_value
            self.dtype = self._initial_value.dtype
            if not self._initial_value.shape.is_compatible_with(shape):
                raise UserError(
                    f"The initializer of variable {name!r} gave shape {self._initial_value.shape}, "
                    f"but the variable has shape {self.shape}."
                )
            (self.handle,) = new_handles([name], [""], self.shape, self.dtype)
            self.name = f"{name}:0" if self._eager else self.handle.name
            dims = tuple(Dim("", size) for size in self.shape.as_list())
            distribution = Distribution(
                dims, Mesh(), (self.handle.device,), self.dtype, HandleStorage
            )
            self._use(HandleStorage(name, distribution, self.handle), self._initial_value)
            if not self._eager:
                self.handle_read = self.storage.read_part((0,) * len(dims))
                keys = {tf.GraphKeys.GLOBAL_VARIABLES} if collections is None else {*collections}
                keys |= {tf.GraphKeys.TRAINABLE_VARIABLES} if trainable else set()
                tf.add_to_collections(keys, self)

    def place(self, distribution: Distribution, seed: int) -> Storage:
        """Moves the variable into slices. Known initializers are then drawn slice by slice."""
        name = self.name.removesuffix(":0")
        if self._placed and distribution == self.storage.distribution:
            return self.storage
        if self._placed and not self._eager:
            raise LayoutError(
                f"Variable {name!r} is already laid out otherwise, on mesh "
                f"'{self.storage.distribution.mesh}'. Build each layout in a tf.Graph of its own."
            )
        with tf.init_scope(), tf.name_scope(None), tf.device(None):
            single = distribution.mesh.size == 1 and distribution.dtype == self.dtype
            home = distribution.devices[0]
            in_place = single and not self._placed and ":CPU:0" in home and not is_remote(home)
            in_place = in_place and distribution.kind is HandleStorage
            storage = (
                HandleStorage(name, distribution, self.handle)
                if in_place
                else distribution.kind(name, distribution)
            )
            if self._eager:
                self._use(storage, self.read_value())
                if not in_place:
                    tf.raw_ops.DestroyResourceOp(resource=self.handle)
            else:
                self._use(storage, self._slice_source(name, storage, seed))
                for early in self._early_initial_values:
                    graphs.redirect(early, self._whole_initial_value())
                if not in_place:
                    self._take_over_early_ops(name)
        self._placed = True
        return storage

    def _take_over_early_ops(self, name: str) -> None:
        """Points reads that were built before the lowering at the slices, and refuses writes."""
        for op in self.handle.consumers():
            if op.type == "ReadVariableOp" and op.outputs[0].consumers():
                with tf.control_dependencies(op.control_inputs):
                    graphs.redirect(
                        op.outputs[0], self.read_value() if op.control_inputs else self.snapshot
                    )
            elif op.type == "VarIsInitializedOp":
                graphs.redirect(op.outputs[0], self.is_initialized())
            elif op.type == "AssignVariableOp":
                self._written_early |= any(map(graphs.control_outputs, graphs.control_outputs(op)))
        if self._written_early:
            raise UserError(
                f"A saver, initializer or assignment for variable {name!r} was built before the "
                "variable was split, so it would miss the slices. Build it after the Lowering."
            )

    def _slice_source(self, name: str, storage: Storage, seed: int) -> Any:
        """A function that draws one slice, or else the whole initial value."""
        shape = self.shape.as_list()
        recipe = initializers.recognize(self._initializer, shape, self.dtype)
        if recipe is None or self._initial_value is not self._first_initial_value:
            for ordinal, op in enumerate(ancestors([self._initial_value])):
                graphs.seed_if_unseeded(op, random.key_from(seed, name) >> 33, ordinal + 1)
            return self._initial_value
        key = random.key_from(seed, name) if recipe.seed is None else random.key_from(recipe.seed)

        def source(part: Part, device: str) -> Tensor:
            begin = slicing.spans(storage.dims, part)[0]
            return initializers.draw_slice(
                recipe, key, shape, begin, storage.shape, self.dtype, device
            )

        return source

    def _use(self, storage: Storage, initial: Any) -> None:
        self.storage = storage
        self._fed: dict[Part, Tensor] = {}
        initial_part = initial if callable(initial) else parts_of_whole(initial, storage.dims)

        def source(part: Part, device: str) -> Tensor:
            self._fed[part] = initial_part(part, device)
            return self._fed[part]

        with tf.name_scope(None), tf.name_scope(self.name.replace(":0", "/init")):
            self._writes = {part: storage.write_part(part, source) for part in storage.copies}
            writes = [op for own in self._writes.values() for op in own]
            self._initializer_op = self._load_op = graphs.no_op("written", writes)
            self.snapshot = None if self._eager else storage.read(self.dtype)
        if self._eager:
            self._initial_value, self._fed = None, {}

    @property
    def initializer(self) -> Any:
        for callback in self.before_first_run:
            callback()
        return self._initializer_op

    @property
    def initial_value(self) -> Tensor:
        if self._placed:
            return self._whole_initial_value()
        self._early_initial_values.append(tf.identity(self._initial_value))
        return tf.identity(self._early_initial_values[-1])

    def _whole_initial_value(self) -> Tensor:
        if self._initializer_op is not self._load_op:  # `init_from_checkpoint` has replaced it.
            return self._initial_value
        return slicing.join(self._fed, self.storage.dims)

    def initialized_value(self) -> Tensor:
        """For other variables' initializers, which may run before this one's."""
        initial = self.initial_value
        if self._eager or not self._placed:
            return initial
        return tf.cond(self.is_initialized(), self.read_value, lambda: initial)

    @property
    def device(self) -> str:
        return str(self.handle.device)

    @property
    def graph(self) -> Any:
        return self.handle.graph

    def get_shape(self) -> Any:
        return self.shape

    def is_initialized(self, name: str | None = None) -> Tensor:
        answer = self.storage.is_initialized()
        # `place` can redirect only what reads an op, so an early answer needs a reader.
        return answer if self._placed else tf.identity(answer)

    def read_value(self) -> Tensor:
        """The whole value, joined from the slices."""
        return tf.identity(self.storage.read(self.dtype))

    value = read_value

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def numpy(self) -> Any:
        return self.read_value().numpy()

    def eval(self, session: Any = None) -> Any:
        return self.snapshot.eval(session=session)

    def assign(
        self, value: Any, use_locking: Any = None, name: str | None = None, read_value: bool = True
    ) -> Any:
        """Writes a whole value to every slice."""
        self._written_early |= not self._placed
        written = self.storage.write(
            tf.ensure_shape(tf.convert_to_tensor(value, self.dtype), self.shape)
        )
        with tf.control_dependencies([written]):
            return self.read_value() if read_value else written

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return self.assign(self.read_value() + delta, *args, **kwargs)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return self.assign(self.read_value() - delta, *args, **kwargs)

    def load(self, value: Any, session: Any = None) -> None:
        """Writes a NumPy value without adding ops to the graph."""
        value, dims = np.asarray(value), self.storage.dims
        if list(value.shape) != self.shape.as_list():
            raise UserError(
                f"Cannot load shape {value.shape} into {self.name}, of shape {self.shape}."
            )
        padded = (
            np.pad(value, [(0, dim.local * dim.parts - dim.size) for dim in dims])
            if dims
            else value
        )
        feeds = {
            tensor: padded[tuple(slice(i * d.local, (i + 1) * d.local) for i, d in zip(part, dims))]
            for part, tensor in self._fed.items()
        }
        (session or tf.get_default_session()).run(self._load_op, feeds)

    def load_parts(self, read: Callable[[list[int], list[int]], Any], session: Any) -> None:
        """Like `load`, one part at a time. `read(starts, lengths)` gives a part's entries."""
        for part, tensor in self._fed.items():
            starts, lengths = slicing.spans(self.storage.dims, part)
            padded = np.zeros(self.storage.shape, tensor.dtype.as_numpy_dtype)
            if all(lengths):
                padded[tuple(map(slice, lengths))] = read(starts, lengths)
            session.run(self._writes[part], {tensor: padded})

    def saveable(self, name: str) -> Any:
        return StorageSaveable(self.storage, name, self.dtype, self.handle)

    def __repr__(self) -> str:
        return f"<SlicedVariable {self.name!r} shape={self.shape} dtype={self.dtype.name}>"


def _on_the_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda variable, *others: function(variable.read_value(), *others)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda variable, other: function(other, variable.read_value())


for _name in ("abs", "getitem", "neg", "lt", "le", "gt", "ge"):
    setattr(SlicedVariable, f"__{_name}__", _on_the_value(getattr(operator, _name)))
for _name in ("add", "floordiv", "matmul", "mod", "mul", "pow", "sub", "truediv"):
    setattr(SlicedVariable, f"__{_name}__", _on_the_value(getattr(operator, _name)))
    setattr(SlicedVariable, f"__r{_name}__", _reflected(getattr(operator, _name)))
