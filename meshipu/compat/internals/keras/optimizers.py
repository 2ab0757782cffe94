"""Gives `keras.optimizers` its classes of up to Keras 2.10, in programs that mean those."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from meshipu.compat.keras import is_keras_2_chosen
from meshipu.compat.patching import Undo, replace, together

_NAMES = "Adadelta Adagrad Adam Adamax Ftrl Nadam Optimizer RMSprop SGD".split()
# The options and the methods that only one generation has.
_EARLIER = frozenset(
    """lr decay gradient_aggregator gradient_transformers _create_slots _prepare_local
    _resource_apply_dense _resource_apply_sparse get_updates""".split()
)
_LATER = frozenset(
    "weight_decay use_ema ema_momentum ema_overwrite_frequency jit_compile update_step".split()
)
_PACKAGES = ("tf_keras.optimizers", "tf_keras.api._v2.keras.optimizers")
# Where a `.keras` or `.weights.h5` file has their state. Keras itself never looks there.
_STATE = "legacy_optimizer"


def use_earlier_optimizers(is_wanted: Callable[[], bool]) -> Undo:
    """Each name gives either class, since a program may import it before it shows what it is.

    Args:
        is_wanted: Whether the earlier class is meant, where no option and no method tells.
    """
    if not is_keras_2_chosen():
        return together()
    packages = [importlib.import_module(name) for name in _PACKAGES]
    packages += filter(None, [sys.modules.get("tensorflow.keras.optimizers")])
    undos = []
    for name in _NAMES:
        earlier, later = getattr(packages[0].legacy, name), getattr(packages[0], name)
        fields = {"_classes": (earlier, later), "_is_wanted": is_wanted, "__doc__": later.__doc__}
        either = type.__new__(_Either, name, (later,), fields | {"__module__": _PACKAGES[0]})
        undos += [replace(package, name, either) for package in packages]
    keep_state_in_archives()
    return together(*undos)


class _Either(type):
    """Stands for two classes. Its instances and its subclasses are those of one of them."""

    _classes: tuple[type, type]
    _is_wanted: Callable[[], bool]

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        names = {*body, *(x for base in bases if not isinstance(base, cls) for x in dir(base))}
        real = (x._choose(names, True) if isinstance(x, cls) else x for x in bases)
        return type(name, tuple(real), body)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._choose(set(kwargs))(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls._classes)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls._classes)

    def _choose(cls, names: set[str], is_base: bool = False) -> type:
        earlier, later = cls._classes
        if names & _LATER:
            return later
        # The later base class is of no use without `update_step`.
        is_abstract = is_base and cls.__name__ == "Optimizer"
        return earlier if names & _EARLIER or is_abstract or cls._is_wanted() else later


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
