"""Graphcore's IPU programming model, on logical devices.

Importing this package restores `tf.estimator` and chooses Keras 2. Each module loads on first use.
"""

import importlib
from typing import Any

from meshipu.compat.aliases import alias_modules
from meshipu.compat.keras import prefer_keras_2

prefer_keras_2()
importlib.import_module("meshipu.compat.imports").mend_imports()

# The modules of each package. Those of the subpackages are also reached as `ipu.NAME`.
_MODULES = {
    "meshipu.ipu": """autoshard config dataset_benchmark gen_ipu_ops gradient_accumulation
        ipu_compiler ipu_estimator ipu_infeed_queue ipu_outfeed_queue ipu_pipeline_estimator
        ipu_run_config ipu_session_run_hooks keras loops ops optimizers scopes sharding sparse
        utils""",
    "meshipu.ipu.eager": "ipu_strategy",
    "meshipu.ipu.ops": """all_to_all_op application_compile_op cross_replica_ops custom_ops
        embedded_runtime embedding_ops functional_ops image_ops internal_ops math_ops nn_ops
        normalization_ops pipelining_ops rand_ops reduce_scatter_op replication_ops rnn_ops
        statistics_ops summary_ops""",
    "meshipu.ipu.distributed": "ipu_multi_worker_strategy",
    "meshipu.ipu.optimizers": """cross_replica_optimizer gradient_accumulation_optimizer
        ipu_optimizer map_gradient_optimizer sharded_optimizer""",
}
_HOMES = {
    name: f"{package}.{name}" for package, names in _MODULES.items() for name in names.split()
}
_HOMES |= {name: f"{__name__}.{name}" for name in ("distributed", "serving")}
_HOMES["horovod"] = _HOMES["distributed"]  # Its name up to SDK 3.0.

__all__ = sorted([*_HOMES, "outlined_function"])

alias_modules(
    {f"{__name__}.{name}": home for name, home in _HOMES.items() if home != f"{__name__}.{name}"}
)


def __getattr__(name: str) -> Any:
    if name == "outlined_function":
        return importlib.import_module(_HOMES["functional_ops"]).outlined_function
    if name not in _HOMES:
        raise AttributeError(f"module 'meshipu.ipu' has no attribute {name!r}")
    return importlib.import_module(_HOMES[name])


def __dir__() -> list[str]:
    return __all__
