"""Cuts one step of inference out of a graph, as a SavedModel that needs nothing of meshipu's."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import freezing, graphs
from meshipu.errors import UserError
from meshipu.ipu._core import markers
from meshipu.ipu._core.program import FUNCTIONAL, READS
from meshipu.runtime.functions import Tensor

FILE = "saved_model.pb"
_VARIABLES = frozenset({"VarHandleOp", "VariableV2"})
_KEEP_STATE = READS | FUNCTIONAL | {"Enter", "Identity", "IdentityN", "Switch"}
_PLACEMENT = ("_class", "_XlaSharding", "_xla_outside_compilation")


class Step:
    """The ops that some tensors need.

    Args:
        outputs: The tensors.
        keep: The step's arguments, which stay even if it does not use them.
        replaced: For some marker ops, the tensors that take the place of their outputs.

    Attributes:
        variables: The ops of the variables that it reads, oldest first.
        placeholders: Likewise, those that have to be fed.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        keep: Sequence[Tensor],
        replaced: Mapping[Any, Sequence[Tensor]] | None = None,
    ) -> None:
        graph, stand_ins = outputs[0].graph, {op.name: x for op, x in (replaced or {}).items()}
        whole = graph.as_graph_def()
        for node in whole.node:
            _unplace(node)
            if node.name in stand_ins:
                node.CopyFrom(_identities(node.name, stand_ins[node.name]))
        self._ends = [x.op.name for x in (*outputs, *keep)]
        self._graph_def = tf.graph_util.extract_sub_graph(whole, self._ends)
        names = {node.name for node in self._graph_def.node} - stand_ins.keys()
        ops = [op for op in graph.get_operations() if op.name in names]
        require_pure(ops)
        self.variables = [op for op in ops if op.type in _VARIABLES]
        self.placeholders = [op for op in ops if op.type == "Placeholder"]

    def reads(self) -> list[Tensor]:
        """New tensors for the variables' values."""
        return [
            tf.raw_ops.ReadVariableOp(resource=op.outputs[0], dtype=op.get_attr("dtype"))
            if op.type == "VarHandleOp"
            else tf.identity(op.outputs[0])
            for op in self.variables
        ]

    def frozen(self, values: Sequence[Any]) -> Any:
        """A `GraphDef` in which the variables are constants with these values."""
        by_name = {op.name: x for op, x in zip(self.variables, values, strict=True)}
        graph_def = freezing.freeze_graph(self._graph_def, self._ends, by_name)
        _drop_unused_functions(graph_def)
        return graph_def


def require_pure(ops: Iterable[Any]) -> None:
    """Refuses ops that need the engine or Python, or that have any state but variables to read."""
    for op in markers.walk(ops):
        if markers.meaning_of(op) is not None and op.type == "PyFunc":
            problem = "needs a running IPU program, as feeds, loops, replicas and dropout do"
        elif "PyFunc" in op.type:
            problem = "calls Python"
        elif op.type not in _KEEP_STATE and _takes_state(op):
            problem = "changes a variable, or uses a table, an iterator or a queue"
        else:
            continue
        raise UserError(
            f"The step cannot be stored, since {op.name!r} ({op.type}) {problem}. A stored step "
            "computes its results from its arguments and its weights alone."
        )


def signature(inputs: Mapping[str, tuple[str, Any]], outputs: Mapping[str, Tensor]) -> Any:
    """Each of the `inputs` is the name of a tensor, and something with its shape and type."""

    def describe(name: str, like: Any) -> Any:
        dtype, shape = like.dtype.base_dtype.as_datatype_enum, like.shape.as_proto()
        return tf.TensorInfo(name=name, dtype=dtype, tensor_shape=shape)

    return tf.saved_model.build_signature_def(
        {key: describe(*entry) for key, entry in inputs.items()},
        {key: describe(x.name, x) for key, x in outputs.items()},
        tf.saved_model.PREDICT_METHOD_NAME,
    )


def load(contents: bytes, key: str) -> Any:
    """A signature of a stored step, as a function of keywords that returns a dict."""
    with tempfile.TemporaryDirectory() as folder, tf.init_scope():
        Path(folder, FILE).write_bytes(contents)
        return tf.saved_model.load_v2(folder).signatures[key]


def converted(given: Mapping[str, Any], specs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Arguments as tensors. TensorFlow itself would let one of the wrong shape through."""
    tensors = {
        name: tf.convert_to_tensor(x, dtype_hint=specs[name].dtype) for name, x in given.items()
    }
    for name, x in tensors.items():
        if not specs[name].is_compatible_with(x):
            raise UserError(
                f"The stored step takes {name} as {specs[name].dtype.name}{specs[name].shape}, but "
                f"it is given {x.dtype.name}{x.shape}."
            )
    return tensors


def _takes_state(op: Any) -> bool:
    takes_resource = any(x.dtype == tf.resource for x in op.inputs)
    return takes_resource or (
        op.type not in _VARIABLES and any(map(graphs.is_reference, op.outputs))
    )


def _identities(name: str, tensors: Sequence[Tensor]) -> Any:
    types = tf.AttrValue(list={"type": [x.dtype.as_datatype_enum for x in tensors]})
    return tf.NodeDef(name=name, op="IdentityN", input=[x.name for x in tensors], attr={"T": types})


def _unplace(node: Any) -> None:
    node.device = ""
    for name in _PLACEMENT:
        node.attr.pop(name, None)


def _drop_unused_functions(graph_def: Any) -> None:
    """The library has all functions of the graph, and those of its datasets may call Python."""
    functions = {x.signature.name: x for x in graph_def.library.function}
    used, pending = dict[str, Any](), list(graph_def.node)
    while pending:
        _unplace(node := pending.pop())
        attributes = node.attr.values()
        called = {f.name for x in attributes for f in (x.func, *x.list.func)} | {node.op}
        for name in (called & functions.keys()) - used.keys():
            used[name] = functions[name]
            pending += functions[name].node_def
    library = type(graph_def.library)(function=[used[name] for name in sorted(used)])
    graph_def.library.CopyFrom(library)
