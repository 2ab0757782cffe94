"""What the layers and the optimizers share."""

from typing import Any

import tensorflow.compat.v1 as tf

# Otherwise a saved or cloned model would get the stock classes of the same names, or none.
registered = tf.keras.utils.register_keras_serializable("meshipu")


def refused(name: str, advice: str) -> type:
    """A class that can be imported and derived from, and that says why it cannot be used."""

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"meshipu has no {name}. {advice}")

    return type(name, (), {"__init__": refuse, "__doc__": f"Is refused. {advice}"})


def dtype_name(dtype: Any) -> str | None:
    """An optional type, in a form that a config can hold."""
    return None if dtype is None else str(tf.as_dtype(dtype).name)
