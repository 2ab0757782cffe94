"""Who runs a program that names a TPU: our xla back end, on this host's chips, or else stock."""

import logging
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends import choice
from meshipu.compat import tpu
from meshipu.errors import UserError
from meshipu.runtime.variables import SlicedVariable

logger = logging.getLogger("meshipu")


def takes_over(name: Any) -> bool:
    """Whether the attached TPU stands for the one of this name. It says which, and why."""
    if obstacle := _obstacle():
        logger.warning(
            "The program names the TPU %r, and %s. So stock TensorFlow and Mesh TensorFlow run it, "
            "without meshipu's engine and its care of checkpoints.",
            *(name, obstacle),
        )
    elif name != tpu.LOCAL:
        logger.warning("The attached TPU stands for %r, which is not looked up.", name)
    return not obstacle


def resolver(cls: type, /, *args: Any, **kwargs: Any) -> tpu.NoCluster | None:
    """Stands for a `TPUClusterResolver`, unless that has a TPU elsewhere to find."""
    if cls is not tpu.Resolver:
        return None
    given = args[0] if args else kwargs.get("tpu")
    name = next(filter(None, given if isinstance(given, list | tuple) else [given]), None)
    if name is None:
        return tpu.unnamed_resolver()
    return tpu.ThisHost() if takes_over(name) else None


def runs_here(config: Any) -> bool:
    """Whether we run an estimator that has `use_tpu` and this config."""
    name = tpu.named_by(config)
    if name is None or isinstance(config.cluster, tpu.ThisHost):
        return True
    # `resolver` has already left a stock one to stock, and has said why.
    return not _obstacle() if type(config.cluster) is tpu.Resolver else takes_over(name)


def report_if_idle() -> None:
    """Call it once a model function that was meant for a TPU has built its graph."""
    has_mesh = any(isinstance(x, SlicedVariable) for x in tf.global_variables())
    if choice.accelerator() == "tpu" and not has_mesh:
        logger.warning("Only a mesh runs on the TPU. This model has none, so the CPUs run it.")


def _obstacle() -> str | None:
    if choice.accelerator() != "tpu":
        return "this host has none that JAX can use"
    if choice.chosen() == "tensorflow":
        return "only the xla back end runs on one"
    if not tpu.is_driven_by_tensorflow():
        return None
    if choice.chosen():
        raise UserError(
            "This build of TensorFlow has taken the TPU, so the xla back end cannot. Install the "
            "package tensorflow in place of tensorflow-tpu, or choose the tensorflow back end."
        )
    return "this build of TensorFlow has taken it from JAX"
