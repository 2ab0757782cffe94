"""Loads a checkpoint into a graph: to resume, or to warm-start from its weights."""

import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.checkpoint import reading
from meshipu.checkpoint.errors import CheckpointError
from meshipu.checkpoint.files import is_ours_to_read
from meshipu.compat.internals import savers
from meshipu.compat.internals.graphs import redirect
from meshipu.errors import suggest
from meshipu.runtime.saveables import SLICEABLE, slice_spec
from meshipu.runtime.variables import SlicedVariable

logger = logging.getLogger("meshipu")

_RESUME_ADVICE = (
    "Use the model and optimizer that wrote it. To keep only its weights, as for another "
    "optimizer, train in a new folder and warm-start from this one."
)
_VARIABLE = tf.compat.v2.Variable | SlicedVariable
_REMAP = "LoadAndRemapMatrix"  # Reads a table whose rows follow another vocabulary.
_STATISTICS = r"(.*/)?moving_(mean|variance):"
_WARM_START_ADVICE = (
    "To rename variables or load only some, pass tf.estimator.WarmStartSettings as warm_start_from."
)


class CheckedSaver(tf.train.Saver):
    """A saver of all variables, through which each process writes and reads its own slices.

    Args:
        training: As for `check_restores`.
        **options: A stock saver's.
    """

    def __init__(self, training: bool = False, **options: Any) -> None:
        options["builder"] = savers.SpreadingBuilder()
        super().__init__(sharded=True, defer_build=True, save_relative_paths=True, **options)
        self.restore = functools.partial(_restore, self, training)


def check_restores(saver: Any, training: bool = False) -> None:
    """Makes a stock saver's `restore` name damage, list every mismatch and cast types.

    Args:
        saver: One that restores in a way of its own is left as it is.
        training: Whether to warn of stored variables that later checkpoints will lack.
    """
    if savers.is_plain(saver):
        saver.restore = functools.partial(_restore, saver, training)


def _restore(saver: tf.train.Saver, training: bool, sess: tf.Session, save_path: str) -> None:
    saver.build()  # An export restores without a scaffold to do this.
    if not is_ours_to_read(save_path):
        tf.train.Saver.restore(saver, sess, save_path)
        return
    path = reading.find(save_path)
    reader = tf.train.NewCheckpointReader(path)
    dtypes, saved = reader.get_variable_to_dtype_map(), savers.saved_by(saver)
    # The rest are TensorFlow's own partitioned variables, tables and iterators.
    named = {name: x for name, x in saved.items() if isinstance(x, _VARIABLE)}
    casts = {}
    if savers.OBJECT_GRAPH not in dtypes:  # There, variables are not stored under their names.
        extra = _refuse_mismatch(path, named, {}, _RESUME_ADVICE)
        extra = [name for name in extra if not name.startswith(tuple(saved.keys() - named.keys()))]
        if extra and training:
            logger.warning(
                "The model has no use for these in '%s', so later checkpoints will lack them: %s.",
                *(path, ", ".join(extra)),
            )
        casts = {
            name: (dtypes[name], variable.dtype.base_dtype)
            for name, variable in named.items()
            if dtypes[name] != variable.dtype.base_dtype
        }
    if not casts or len(named) < len(saved):
        tf.train.Saver.restore(saver, sess, path)
        return
    _report_casts(path, casts)
    for name, variable in named.items():
        is_split = isinstance(variable, SlicedVariable) and len(variable.storage.copies) > 1
        if is_split and dtypes[name].name in SLICEABLE:
            _load_in_parts(variable, path, name, dtypes[name], sess)
        else:
            variable.load(np.asarray(reader.get_tensor(name), variable.dtype.as_numpy_dtype), sess)


def _load_in_parts(
    variable: SlicedVariable, path: str, name: str, dtype: tf.DType, sess: tf.Session
) -> None:
    """The session's graph is final and reads another type, so a new graph does the reading."""
    with tf.Graph().as_default(), tf.Session() as reader:
        spec, shape = tf.placeholder(tf.string), variable.shape.as_list()
        [part] = tf.raw_ops.RestoreV2(
            prefix=path, tensor_names=[name], shape_and_slices=spec, dtypes=[dtype]
        )
        variable.load_parts(lambda *box: reader.run(part, {spec: [slice_spec(shape, *box)]}), sess)


def warm_start(settings: Any, path: str) -> None:
    """Makes the variables of the current graph start from another checkpoint's values.

    Args:
        settings: A `WarmStartSettings`. Its default choice of variables, the trainable ones, is
            widened to the model's others, such as batch norm's, if the checkpoint has them.
        path: The checkpoint that the settings lead to.
    """
    renames, stored = settings.var_name_to_prev_var_name, tf.train.NewCheckpointReader(path)
    if stored.has_tensor(savers.OBJECT_GRAPH) and not renames:
        tf.train.warm_start(path, *settings[1:])  # It finds the names in the graph of objects.
        return
    chosen = _chosen(settings.vars_to_warm_start, settings.var_name_to_vocab_info)
    if settings.vars_to_warm_start == ".*":
        for variable in [*tf.model_variables(), *tf.global_variables(_STATISTICS)]:
            if stored.has_tensor(renames.get(variable.op.name, variable.op.name)):
                chosen[variable.op.name] = variable
    known = [variable.op.name for variable in tf.global_variables()]
    if not chosen:
        raise CheckpointError(
            f"vars_to_warm_start={settings.vars_to_warm_start!r} matches no variable. "
            f"The model has: {', '.join(known)}."
        )
    for name in renames.keys() - map(_name, chosen.values()):
        raise CheckpointError(
            f"var_name_to_prev_var_name renames {name!r}, which is not among the variables to "
            f"warm-start.{suggest(name, chosen)} Its keys are the model's names."
        )
    plain = {
        name: variable
        for name, variable in chosen.items()
        if name not in settings.var_name_to_vocab_info and not _is_partition(variable)
    }
    unused = _refuse_mismatch(path, plain, renames, _WARM_START_ADVICE)
    tf.train.warm_start(path, list(chosen.values()), settings.var_name_to_vocab_info, renames)
    logger.info("Warm-starting %d variables from '%s'.", len(chosen), path)
    # An optimizer names each slot after its variable. Anything else left over is a surprise.
    loaded = tuple(renames.get(name, name) for name in map(_name, chosen.values()))
    unused = [name for name in unused if not name.startswith(loaded)]
    if unused and settings.vars_to_warm_start == ".*":
        logger.warning("The model has no use for these in '%s': %s.", path, ", ".join(unused))


def checkpoint_initializers(graph: tf.Graph) -> list[tf.Operation]:
    """Returns the reads that `init_from_checkpoint` and `warm_start` have added to `graph`."""
    reads = [
        op
        for op in graph.get_operations()
        if op.type == _REMAP or (op.type == "RestoreV2" and "checkpoint_initializer" in op.name)
    ]
    return [op for op in reads if op.outputs[0].consumers()]


def cast_initializers(graph: tf.Graph) -> None:
    """Lets `init_from_checkpoint` and `warm_start` read a tensor that is stored in another type."""
    stored: dict[str, Mapping[str, tf.DType]] = {}
    casts: dict[str, dict[str, tuple[tf.DType, tf.DType]]] = {}
    for read in (op for op in checkpoint_initializers(graph) if op.type != _REMAP):
        path, name = (
            tf.compat.as_str(np.ravel(tf.get_static_value(x))[0]) for x in read.inputs[:2]
        )
        if path not in stored:
            stored[path] = tf.train.NewCheckpointReader(path).get_variable_to_dtype_map()
        old, new = stored[path][name], read.outputs[0].dtype
        if old != new:
            with tf.device(read.device):
                prefix, names, slices = read.inputs
                [value] = tf.raw_ops.RestoreV2(
                    prefix=prefix,
                    tensor_names=names,
                    shape_and_slices=slices,
                    dtypes=[old],
                    name="checkpoint_initializer",
                )
                redirect(read.outputs[0], tf.cast(value, new))
            casts.setdefault(path, {})[name] = old, new
    for path, changes in casts.items():
        _report_casts(path, changes)


def _chosen(choice: Any, with_vocabulary: Collection[str]) -> dict[str, tf.Variable]:
    """Applies `vars_to_warm_start` as Estimator defines it."""
    if choice is None:
        variables = [v for v in tf.trainable_variables() if _name(v) in with_vocabulary]
    elif isinstance(choice, str):
        variables = tf.trainable_variables(choice)
    else:
        groups = [tf.global_variables(each) if isinstance(each, str) else [each] for each in choice]
        variables = [variable for group in groups for variable in group]
    return {variable.op.name: variable for variable in variables}


def _name(variable: tf.Variable) -> str:
    return re.sub(r"/part_\d+$", "", variable.op.name)


def _is_partition(variable: tf.Variable) -> bool:
    """Whether this is a piece of one of TensorFlow's own partitioned variables."""
    return _name(variable) != variable.op.name


def _refuse_mismatch(
    path: str, variables: Mapping[str, tf.Variable], renames: Mapping[str, str], advice: str
) -> Sequence[str]:
    """Raises unless the checkpoint can fill `variables`. Returns the names that it has to spare."""
    reader = tf.train.NewCheckpointReader(path)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    sources = {name: renames.get(name, name) for name in variables}
    extra = sorted(shapes.keys() - sources.values() - {"global_step"})
    problems = []
    for name, variable in sorted(variables.items()):
        source = sources[name]
        shape = None if variable.shape.rank is None else variable.shape.as_list()
        if source not in shapes:
            alike = [other for other in extra if shapes[other] == shape]
            problems.append(f"missing: {source} {shape}.{suggest(source, alike)}")
        elif not variable.shape.is_compatible_with(shapes[source]):
            problems.append(f"misshapen: {name} is {shape}, and {shapes[source]} is stored.")
        elif dtypes[source].is_floating != variable.dtype.is_floating:
            types = variable.dtype.base_dtype.name, dtypes[source].name
            problems.append("mistyped: {} is {}, and {} is stored.".format(name, *types))
    if problems:
        problems += [f"extra: {name} {shapes[name]}." for name in extra]
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise CheckpointError(f"Checkpoint '{path}' does not fit the model:{listed}\n{advice}")
    return extra


def _report_casts(path: str, casts: Mapping[str, tuple[tf.DType, tf.DType]]) -> None:
    for old, new in dict.fromkeys(casts.values()):
        names = (name for name, types in casts.items() if types == (old, new))
        logger.warning(
            "Casting from %s to %s out of '%s': %s.", old.name, new.name, path, ", ".join(names)
        )
