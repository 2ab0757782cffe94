"""Loads a checkpoint into a graph: to resume, or to warm-start from its weights."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.checkpoint import reading
from meshipu.checkpoint.errors import CheckpointError
from meshipu.compat.graphs import redirect
from meshipu.compat.savers import SpreadingBuilder
from meshipu.errors import suggest
from meshipu.runtime.saveables import SLICEABLE, slice_spec
from meshipu.runtime.variables import SlicedVariable

logger = logging.getLogger("meshipu")

_RESUME_ADVICE = (
    "Use the model and optimizer that wrote it. To keep only its weights, as for another "
    "optimizer, train in a new folder and warm-start from this one."
)
_WARM_START_ADVICE = (
    "To rename variables or load only some, pass tf.estimator.WarmStartSettings as warm_start_from."
)


class CheckedSaver(tf.train.Saver):
    """A stock saver whose `restore` names damage, lists every mismatch and casts dtypes.

    Each process writes and reads the slices that it holds.

    Args:
        training: Whether to warn of stored variables that later checkpoints will lack.
        **options: A stock saver's.
    """

    def __init__(self, training: bool = False, **options: Any) -> None:
        options["builder"] = SpreadingBuilder()
        super().__init__(sharded=True, defer_build=True, save_relative_paths=True, **options)
        self._training = training

    def restore(self, sess: tf.Session, save_path: str) -> None:
        self.build()  # An export restores without a scaffold to do this.
        path = reading.find(save_path)
        reader = tf.train.NewCheckpointReader(path)
        variables = sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        named = {v.op.name: v for v in variables if not _is_partition(v)}
        extra = _refuse_mismatch(path, named, {}, _RESUME_ADVICE)
        extra = sorted(set(extra).difference(map(_name, variables)))
        if extra and self._training:
            logger.warning(
                "The model has no use for these in '%s', so later checkpoints will lack them: %s.",
                *(path, ", ".join(extra)),
            )
        dtypes = reader.get_variable_to_dtype_map()
        casts = {
            name: (dtypes[name], variable.dtype.base_dtype)
            for name, variable in named.items()
            if dtypes[name] != variable.dtype.base_dtype
        }
        if not casts:
            super().restore(sess, path)
            return
        _report_casts(path, casts)
        for name, variable in named.items():
            is_split = isinstance(variable, SlicedVariable) and len(variable.storage.copies) > 1
            if is_split and dtypes[name].name in SLICEABLE:
                _load_in_parts(variable, path, dtypes[name], sess)
            else:
                value = np.asarray(reader.get_tensor(name), variable.dtype.as_numpy_dtype)
                variable.load(value, sess)


def _load_in_parts(variable: SlicedVariable, path: str, dtype: tf.DType, sess: tf.Session) -> None:
    """The session's graph is final and reads another type, so a new graph does the reading."""
    with tf.Graph().as_default(), tf.Session() as reader:
        spec, shape = tf.placeholder(tf.string), variable.shape.as_list()
        [part] = tf.raw_ops.RestoreV2(
            prefix=path, tensor_names=[variable.op.name], shape_and_slices=spec, dtypes=[dtype]
        )
        variable.load_parts(lambda *box: reader.run(part, {spec: [slice_spec(shape, *box)]}), sess)


def warm_start(settings: Any) -> None:
    """Makes the variables of the current graph start from another checkpoint's values.

    Args:
        settings: A `WarmStartSettings`. Its default choice of variables, the trainable ones, is
            widened to the model's others, such as batch norm's, if the checkpoint has them.
    """
    path = reading.find(settings.ckpt_to_initialize_from)
    renames = settings.var_name_to_prev_var_name
    chosen = _chosen(settings.vars_to_warm_start, settings.var_name_to_vocab_info)
    if settings.vars_to_warm_start == ".*":
        stored = tf.train.NewCheckpointReader(path)
        for variable in tf.model_variables():
            if stored.has_tensor(renames.get(variable.op.name, variable.op.name)):
                chosen[variable.op.name] = variable
    known = [variable.op.name for variable in tf.global_variables()]
    if not chosen:
        raise CheckpointError(
            f"vars_to_warm_start={settings.vars_to_warm_start!r} matches no variable. "
            f"The model has: {', '.join(known)}."
        )
    for name in renames.keys() - chosen.keys():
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
    loaded = tuple(renames.get(name, name) for name in chosen)
    unused = [name for name in unused if not name.startswith(loaded)]
    if unused and settings.vars_to_warm_start == ".*":
        logger.warning("The model has no use for these in '%s': %s.", path, ", ".join(unused))


def checkpoint_initializers(graph: tf.Graph) -> list[tf.Operation]:
    """Returns the reads that `init_from_checkpoint` and `warm_start` have added to `graph`."""
    reads = [op for op in graph.get_operations() if op.type == "RestoreV2"]
    return [op for op in reads if "checkpoint_initializer" in op.name and op.outputs[0].consumers()]


def cast_initializers(graph: tf.Graph) -> None:
    """Lets `init_from_checkpoint` and `warm_start` read a tensor that is stored in another type."""
    stored: dict[str, Mapping[str, tf.DType]] = {}
    casts: dict[str, dict[str, tuple[tf.DType, tf.DType]]] = {}
    for read in checkpoint_initializers(graph):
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
        source, shape = sources[name], variable.shape.as_list()
        if source not in shapes:
            alike = [other for other in extra if shapes[other] == shape]
            problems.append(f"missing: {source} {shape}.{suggest(source, alike)}")
        elif shapes[source] != shape:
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
