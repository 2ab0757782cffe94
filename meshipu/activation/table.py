"""Everything that `activate` changes, and why."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from meshipu.compat import moved, summaries, tf1, tpu
from meshipu.compat.aliases import alias, alias_modules
from meshipu.compat.bygone import dataset_statistics, leniency, numpy_names
from meshipu.compat.internals import grappler, sessions
from meshipu.compat.internals.keras import names as keras_names
from meshipu.compat.internals.keras import optimizers as keras_optimizers
from meshipu.compat.patching import Undo, divert_construction, replace
from meshipu.estimator import attached
from meshipu.estimator import stock as stock_hooks
from meshipu.estimator.tpu import TPUEstimator, logical_estimator, with_any_topology
from meshipu.named import mtf, stock, stock_names
from meshipu.runtime.devices import leave_cores_to_lanes


class Reroute(NamedTuple):
    """A name that programs use, why it has to change, and how to change it."""

    name: str
    reason: str
    apply: Callable[[], Undo]


def _class(stock_class: type, divert: Callable[..., Any], reason: str) -> Reroute:
    return Reroute(stock_class.__name__, reason, partial(divert_construction, stock_class, divert))


def _module(name: str, target: str, reason: str) -> Reroute:
    return Reroute(name, reason, partial(alias, name, target))


def _stand_in(name: str, target: str, reason: str) -> Reroute:
    return Reroute(name, reason, partial(alias_modules, {name: target}, unless_found=True))


def _attribute(owner: Any, name: str, value: Any, reason: str) -> Reroute:
    return Reroute(f"{owner.__name__}.{name}", reason, partial(replace, owner, name, value))


def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any], reason: str) -> Reroute:
    def apply() -> Undo:
        return replace(owner, name, wrap(getattr(owner, name)))

    return Reroute(f"{owner.__name__}.{name}", reason, apply)


def _offer_devices(graph: Any, config: Any) -> None:
    from meshipu.ipu._tracing.binding import offer_devices

    offer_devices(graph, config)


def _is_ipu_program() -> bool:
    """Not `meshipu.ipu` itself, which any session loads."""
    marks = ("tensorflow.python.ipu", "meshipu.ipu.config", "meshipu.ipu.keras")
    return any(name in sys.modules for name in marks)


def _supply_addons() -> Undo:
    targets = {  # The first that fits a name counts.
        ".keras": "keras",
        ".layers.rnn_ops": "ops.rnn_ops",
        ".v1.layers.rnn_ops": "ops.rnn_ops",
        ".v1": "addons",
        "": "addons",
    }
    return alias_modules(
        {f"ipu_tensorflow_addons{name}": f"meshipu.ipu.{to}" for name, to in targets.items()}
    )


_OLD_NAME = "The first programs use it, and it has since been renamed."
_GRAPHCORE = "Only Graphcore's build of TensorFlow has it."
_CONTRIB = "meshipu.activation.contrib"

REROUTES = (
    Reroute(
        "Session",
        "A session has one CPU device unless its config asks for more, and programs do not ask.",
        partial(sessions.reroute_sessions, _offer_devices),
    ),
    Reroute(
        "graph optimizer",
        "It finds nothing to improve in a lowered graph, and takes seconds to look.",
        partial(grappler.configure_lowered_graphs, grappler.skip_graph_optimizer),
    ),
    Reroute(
        "kernels' threads",
        "A lowered graph shares out its work among a few cores better than each kernel does.",
        partial(grappler.configure_lowered_graphs, leave_cores_to_lanes),
    ),
    _class(
        stock.PlacementMeshImpl,
        stock.placement_mesh,
        "Puts all slices on one device if the device names are empty.",
    ),
    _class(stock.SimdMeshImpl, stock.simd_mesh, "Needs a TPU."),
    _class(mtf.Lowering, stock.lowering, "Runs the graph on stock's engine."),
    _class(
        mtf.MtfRestoreHook,
        stock_hooks.hook,
        "Has nothing to copy. Ours checks the devices, and saves before a signal ends training.",
    ),
    _class(
        mtf.MtfCheckpointSaverListener,
        stock_hooks.hook,
        "Has nothing to copy. Ours refuses to save weights that have diverged.",
    ),
    _attribute(
        mtf.Graph,
        "rewrite_stack_variables",
        lambda graph, *args, **kwargs: None,
        "Stacks variables to shorten stock's start-up. Our engine gains nothing, and refuses them.",
    ),
    _attribute(mtf, "parse_mesh_shape", stock_names.parse_mesh_shape, _OLD_NAME),
    _attribute(mtf, "parse_layout", mtf.convert_to_layout_rules, _OLD_NAME),
    _attribute(mtf.Lowering, "outfeed", stock_names.outfeed, _OLD_NAME),
    _attribute(
        mtf, "list_product", stock_names.list_product, "Fails on what parse_mesh_shape returns."
    ),
    *(
        _wrapped(
            mtf.layers,
            name,
            stock_names.with_optional_is_training,
            "Refuses or misreads a call that was written for release 0.1.18.",
        )
        for name in stock_names.GAINED_IS_TRAINING
    ),
    _class(
        TPUEstimator,
        logical_estimator,
        "Without a TPU, gives the model function no context and ignores iterations_per_loop.",
    ),
    _wrapped(
        mtf.simd_mesh_impl,
        "auto_logical_to_physical_tpu",
        with_any_topology,
        "Refuses a mesh whose size is not that of the context's topology.",
    ),
    _class(tpu.Resolver, attached.resolver, "Asks a cloud host, even about no name or this host."),
    Reroute(
        "cross_replica_sum",
        "CrossShardOptimizer calls it, and only a TPU has its kernel.",
        tpu.sum_off_the_tpu,
    ),
    Reroute(
        "tf.summary.scalar",
        "Host calls use it, and it fails unless TensorBoard is installed.",
        summaries.write_scalars_without_tensorboard,
    ),
    _module(
        "tensorflow.python.estimator",
        "tensorflow_estimator.python.estimator",
        "TensorFlow no longer forwards it to the Estimator package.",
    ),
    Reroute(
        "tensorflow.python",
        "IPU programs import its modules, which have since lost functions and layers.",
        moved.put_back,
    ),
    _module("tensorflow.python.ipu", "meshipu.ipu", _GRAPHCORE),
    _module(
        "tensorflow.compiler.plugin.poplar.ops.gen_ipu_ops",
        "meshipu.ipu.gen_ipu_ops",
        _GRAPHCORE,
    ),
    Reroute(
        "ipu_tensorflow_addons",
        "Later IPU releases keep their layers and optimizers here.",
        _supply_addons,
    ),
    Reroute(
        "keras",
        "It is Keras 3 now. IPU programs mean Keras 2, with `keras.ipu` in it.",
        partial(keras_names.lead_to_keras_2, "meshipu.ipu.keras"),
    ),
    Reroute(
        "keras.optimizers",
        "Their successors ignore `lr`, and refuse `decay` and the old subclasses.",
        partial(keras_optimizers.use_earlier_optimizers, _is_ipu_program),
    ),
    _module("ipu_sparse_ops", "meshipu.ipu.sparse", "It needs kernels that were built for IPUs."),
    _module(
        "tensorflow.compiler.plugin.poplar.ops.gen_poputil_ops",
        "meshipu.ipu.sdk.gen_poputil_ops",
        _GRAPHCORE,
    ),
    _module("popdist", "meshipu.ipu.sdk.popdist", "Programs ask it whether poprun started them."),
    _stand_in("horovod", "meshipu.ipu.sdk.horovod", "Programs import it even in one process."),
    _stand_in("libpvti", "meshipu.ipu.sdk.libpvti", "Programs mark their phases with it."),
    _stand_in("pva", "meshipu.ipu.sdk.pva", "Programs import it even when they do not profile."),
    Reroute(
        "fused_batch_norm",
        "Graphcore's build takes float16 parameters.",
        leniency.take_half_batch_norm_parameters,
    ),
    Reroute("numpy", "NumPy 2 has dropped np.Inf, np.float and their like.", numpy_names.put_back),
    Reroute(
        "tensorflow.contrib",
        "Its error does not say where things went.",
        partial(tf1.explain_contrib, _CONTRIB),
    ),
)

TF1_REROUTES = (
    Reroute("graph mode", "TensorFlow 1 programs build graphs.", tf1.use_graph_mode),
    Reroute("import tensorflow", "Its old names are now in compat.v1.", tf1.use_old_names),
    Reroute(
        "what remains of tensorflow.contrib",
        "Most programs need only a few of its names.",
        partial(alias, "tensorflow.contrib", _CONTRIB),
    ),
    Reroute(
        "Dimension",
        "TensorFlow 1 takes a float with a whole value, such as 6 / 2.",
        leniency.take_whole_floats_as_dimensions,
    ),
    Reroute("StatsAggregator", "tf.data has lost its statistics.", dataset_statistics.put_back),
)
