"""Has configs and saved models keep more than Keras does."""

import contextvars
from collections.abc import Callable
from typing import Any

from tf_keras.src.saving import saving_lib
from tf_keras.src.saving.legacy.saved_model import load, model_serialization, utils

from meshipu.compat.internals.keras.models import Functional, Model, Sequential, around, overrides
from meshipu.compat.patching import Undo, together

Stock = Callable[..., Any]
_archiving = contextvars.ContextVar("archiving", default=False)


def keep(key: str, write: Callable[[Any], Any], read: Callable[[Any, Any], None]) -> Undo:
    """Adds an entry to a model's config and to each kind of file. Keras alone skips it.

    Args:
        key: The entry's name.
        write: Gives a model's entry as plain data, or None.
        read: Takes a loaded model, and its entry.
    """

    def add(model: Any, fields: Any) -> Any:
        entry = write(model)
        return fields if entry is None else {**fields, key: entry}

    def take(model: Any, fields: Any) -> None:
        if isinstance(fields, dict) and key in fields:
            read(model, fields[key])

    def get_config(stock: Stock, model: Any) -> Any:
        config = stock(model)
        is_graph = isinstance(model, Sequential) or "layers" in config
        # Any other config becomes the constructor's keywords, unless we take the entry out first.
        is_saving = _archiving.get() or utils.in_tf_saved_model_scope()
        is_safe = is_graph or not (is_saving or overrides(model, "from_config"))
        return add(model, config) if is_safe else config

    def from_config(stock: Stock, cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        rest = {k: v for k, v in config.items() if k != key} if key in config else config
        model = stock(cls, rest, *args, **kwargs)
        take(model, config)
        return model

    def get_build_config(stock: Stock, model: Any) -> Any:
        config = stock(model)
        return config if write(model) is None else add(model, config or {"input_shape": None})

    def build_from_config(stock: Stock, model: Any, config: Any) -> None:
        stock(model, config)
        take(model, config)

    def archive(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        token = _archiving.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _archiving.reset(token)

    def finalize(stock: Stock, loader: Any) -> None:
        stock(loader)
        for loaded, _ in loader.loaded_nodes.values():
            if isinstance(loaded, Model):
                take(loaded, getattr(loaded, "_serialized_attributes", {}).get("metadata"))

    return together(
        *(around(cls, "get_config", get_config) for cls in (Model, Functional)),
        *(around(cls, "from_config", from_config) for cls in (Model, Sequential)),
        around(saving_lib, "save_model", archive),
        around(Model, "get_build_config", get_build_config),
        around(Model, "build_from_config", build_from_config),
        around(
            model_serialization.ModelSavedModelSaver,
            "_python_properties_internal",
            lambda stock, saver: add(saver.obj, stock(saver)),
        ),
        around(load.KerasObjectLoader, "finalize_objects", finalize),
    )


def restore_optimizers(is_wanted: Callable[[Any], bool]) -> Undo:
    """A SavedModel holds its optimizer's state, but Keras compiles with a new optimizer."""

    def load_model(stock: Stock, path: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock(path, *args, **kwargs)
        if is_wanted(model) and model._is_compiled:
            build = getattr(model.optimizer, "_create_all_weights", None) or model.optimizer.build
            build(model.trainable_variables)
            model.load_weights(path).expect_partial()
        return model

    return around(load, "load", load_model)
