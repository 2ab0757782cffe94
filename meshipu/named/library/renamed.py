"""The library's arguments as release 0.1.18 named them, in calls and in gin bindings."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.compat.patching import replace

Function = Callable[..., Any]

_ROUTING = ("policy_train", "policy_eval", "dropout", "temperature", "jitter")
_EXPERT_OPTIONS = {f"rand_1_{x}": f"switch_{x}" for x in _ROUTING} | {"switch_top_k": "ntlb_top_k"}
_GATINGS = {"rand_1": "switch", "switch": "ntlb"}
_FILES = ("input_filename", "output_filename")
# Gin cannot spell this default, so the configs that it writes stay readable by stock.
_ABSENT = object()


def update_hparams(hparams: Any) -> None:
    """The gating "switch" has changed its meaning. Beside an old option, it has the old one."""
    old = [name for name in _EXPERT_OPTIONS if hasattr(hparams, f"moe_{name}")]
    for name in old:
        setattr(hparams, f"moe_{_EXPERT_OPTIONS[name]}", getattr(hparams, f"moe_{name}"))
    gating = getattr(hparams, "moe_gating", None)
    if gating == "rand_1" or (old and gating == "switch"):
        hparams.moe_gating = _GATINGS[gating]
        hparams.moe_gate_name = f"{gating}_gating"  # The variable's name in old checkpoints.


def experts(stock: Function) -> Function:
    import gin

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        old = {f"moe_{name}": kwargs.pop(name) for name in _EXPERT_OPTIONS if name in kwargs}
        inspect.unwrap(stock)(self, *args, **kwargs)
        vars(self._hparams).update(old)

    # Gin checks bindings against the function that it was given, so it has to be given this one.
    layer = sys.modules[stock.__module__].MoE1D
    undo = replace(layer, "__init__", like(stock, __init__, _EXPERT_OPTIONS))
    with gin.config.interactive_mode():
        configured = gin.configurable(layer).__init__
    undo()
    return configured


def infer_model(stock: Function) -> Function:
    import gin

    current = inspect.unwrap(stock)
    shared = list(inspect.signature(current).parameters).index("checkpoint_paths")

    def infer(*args: Any, **kwargs: Any) -> Any:
        # A file's name cannot be the list of checkpoints that now stands in its place.
        later = args[shared:]
        if len(later) > 2 or any(isinstance(x, str) for x in later):
            args = args[:shared]
            kwargs.update(zip((*_FILES, "checkpoint_paths", "decode_from_file_fn"), later))
        decode = kwargs.pop("decode_from_file_fn", None) or kwargs.get("decode_fn")
        files = {name: kwargs.pop(name) for name in _FILES if name in kwargs}
        if decode or files:
            decode = decode or mtf.transformer.utils.decode_from_file
            kwargs["decode_fn"] = functools.partial(decode, **files)
        return current(*args, **kwargs)

    with gin.config.interactive_mode():
        return gin.configurable(like(stock, infer, (*_FILES, "decode_from_file_fn")))


def like(stock: Function, function: Any, keywords: Iterable[str]) -> Function:
    """Gives `function` the name and parameters of `stock`, and some more."""
    signature, kind = inspect.signature(stock), inspect.Parameter.KEYWORD_ONLY
    more = [inspect.Parameter(name, kind, default=_ABSENT) for name in keywords]
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(function, name, getattr(stock, name))
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *more])
    return function
