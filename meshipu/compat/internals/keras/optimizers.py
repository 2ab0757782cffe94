"""Gives `keras.optimizers` the classes that it had up to Keras 2.10."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from meshipu.compat.keras import is_keras_2_chosen
from meshipu.compat.patching import Undo, divert_construction, replace, together

_NAMES = "Adadelta Adagrad Adam Adamax Ftrl Nadam Optimizer RMSprop SGD".split()
_LATER_OPTIONS = frozenset(
    {"weight_decay", "use_ema", "ema_momentum", "ema_overwrite_frequency", "jit_compile"}
)
_PACKAGES = ("tf_keras.optimizers", "tf_keras.api._v2.keras.optimizers")
# Where a `.keras` or `.weights.h5` file has their state. Keras itself never looks there.
_STATE = "legacy_optimizer"


def use_earlier_optimizers() -> Undo:
    """A call with an option that only the later class has still gets that."""
    if not is_keras_2_chosen():
        return together()
    packages = [importlib.import_module(name) for name in _PACKAGES]
    packages += filter(None, [sys.modules.get("tensorflow.keras.optimizers")])
    undos = []
    for name in _NAMES:
        earlier, later = getattr(packages[0].legacy, name), getattr(packages[0], name)
        undos += [replace(package, name, earlier) for package in packages]
        undos.append(divert_construction(earlier, functools.partial(_choose, earlier, later)))
    keep_state_in_archives()
    return together(*undos)


def _choose(earlier: type, later: type, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return later(*args, **kwargs) if cls is earlier and _LATER_OPTIONS & set(kwargs) else None


@functools.cache
def keep_state_in_archives() -> None:
    """Keras's newest formats leave out these optimizers' slots and step. This lasts for good."""
    from tf_keras.src.optimizers.legacy.optimizer_v2 import OptimizerV2
    from tf_keras.src.saving import saving_lib

    def at_root(stock: Callable[..., None], then: Callable[[Any, Any, Any], None]) -> Any:
        @functools.wraps(stock)
        def walk(trackable: Any, weights_store: Any, *args: Any, **kwargs: Any) -> None:
            stock(trackable, weights_store, *args, **kwargs)
            optimizer = getattr(trackable, "optimizer", None)
            if kwargs.get("inner_path") == "" and isinstance(optimizer, OptimizerV2):
                then(trackable, optimizer, weights_store)

        return walk

    replace(saving_lib, "_save_state", at_root(saving_lib._save_state, _save))
    replace(saving_lib, "_load_state", at_root(saving_lib._load_state, _load))


def _state(model: Any, optimizer: Any) -> dict[str, Any]:
    from tf_keras.src.optimizers.legacy.optimizer_v2 import _var_key

    inner = getattr(optimizer, "inner_optimizer", optimizer)
    own = {"iterations": optimizer.iterations}
    if getattr(optimizer, "dynamic", False):
        scale = optimizer._loss_scale
        own |= {"loss_scale": scale.current_loss_scale, "good_steps": scale.counter}
    return own | {
        f"{number}.{name}": slot
        for number, weight in enumerate(model.weights)
        for name, slot in inner._slots.get(_var_key(weight), {}).items()
    }


def _save(model: Any, optimizer: Any, store: Any) -> None:
    entries = store.make(_STATE)
    for key, variable in _state(model, optimizer).items():
        entries[key] = variable.numpy()


def _load(model: Any, optimizer: Any, store: Any) -> None:
    entries = store.get(_STATE)
    if keys := set(entries.keys()):
        with model.distribute_strategy.scope():
            optimizer._create_all_weights(model.trainable_variables)
        state = _state(model, optimizer)
        # The state of another kind of optimizer, or of other weights, is of no use.
        if keys == set(state) and all(entries[k].shape == v.shape for k, v in state.items()):
            for key, variable in state.items():
                variable.assign(entries[key][()])
