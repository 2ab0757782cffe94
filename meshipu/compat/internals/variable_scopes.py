"""Variable scopes that close in constant time.

On leaving a scope, TensorFlow searches the names of all scopes so far for those inside it.
`mtf.gradients` opens one for each operation, so a deep model takes quadratic time.
"""

import collections
import itertools

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import variable_scope


class _IndexedStore(variable_scope._VariableScopeStore):
    def __init__(self) -> None:
        super().__init__()
        self._inside: dict[str, set[str]] = collections.defaultdict(set)

    def open_variable_scope(self, scope_name: str) -> None:
        super().open_variable_scope(scope_name)
        for outer in itertools.accumulate(scope_name.split("/")[:-1], "{}/{}".format):
            self._inside[outer].add(scope_name)

    def close_variable_subscopes(self, scope_name: str | None) -> None:
        counts = self.variable_scopes_count
        names = counts if scope_name is None else self._inside.get(scope_name, ())
        counts.update(dict.fromkeys(names, 0))


def graph_for_many_scopes() -> tf.Graph:
    """A new graph, whose scopes get the same names as in any other."""
    graph = tf.Graph()
    graph.add_to_collection(variable_scope._VARSCOPESTORE_KEY, _IndexedStore())
    return graph
