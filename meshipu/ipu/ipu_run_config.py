"""The configuration of the IPU estimators."""

import os
from typing import Any, NamedTuple, Self

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu.config import system_of

__all__ = ["IPURunConfig", "RunConfig"]

_CURRENT_ORDER = ("num_replicas", "num_shards", "ordinal", "prefetch_depth")
_OLD_ORDER = ("compile_summary", "num_replicas", "num_shards", "autosharding", "ordinal")


class _Fields(NamedTuple):
    iterations_per_loop: int = 1
    ipu_options: Any = None
    num_replicas: int = 1
    num_shards: int = 1
    ordinal: int = 0
    prefetch_depth: int | None = None
    compile_summary: bool = False
    autosharding: bool = False


class IPURunConfig(_Fields):
    """How an IPU estimator runs its model.

    After the first two, positional arguments come in the order below. If the third is a bool,
    they come in the old order: `compile_summary, num_replicas, num_shards, autosharding, ordinal`.

    Attributes:
        iterations_per_loop: The steps in one host call.
        ipu_options: An `IPUConfig`, or the result of `utils.create_ipu_config`. The estimator
            applies it. It may be left out for a single IPU.
        num_replicas: The copies of the model, each with batches of its own.
        num_shards: The IPUs that one copy takes.
        ordinal: The n of the `/device:IPU:n` to run on.
        prefetch_depth: The batches that the infeed reads ahead.
        compile_summary: For the hardware's compiler; it has no effect.
        autosharding: Whether to cut the model into `num_shards` balanced parts.
    """

    __slots__ = ()

    def __new__(
        cls, iterations_per_loop: int = 1, ipu_options: Any = None, *others: Any, **named: Any
    ) -> Self:
        order = _OLD_ORDER if others and isinstance(others[0], bool) else _CURRENT_ORDER
        if len(others) > len(order):
            raise TypeError(f"IPURunConfig takes at most {len(order) + 2} positional arguments.")
        self = super().__new__(
            cls, iterations_per_loop, ipu_options, **dict(zip(order, others)), **named
        )
        for name in ("iterations_per_loop", "num_replicas", "num_shards", "ordinal"):
            if check_count(name, getattr(self, name), 0 if name == "ordinal" else 1) is None:
                raise UserError(f"{name} is None; it must be a whole number.")
        self._check_devices()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (tuple(self),)

    def _check_devices(self) -> None:
        needed = self.num_replicas * self.num_shards
        if self.ipu_options is None:
            if needed > 1 or self.ordinal:
                raise UserError(
                    "IPU configuration requires more than one device, but `ipu_options` is None. "
                    f"Pass an IPUConfig with auto_select_ipus = {_selection(needed, self.ordinal)}."
                )
            return
        present = len(system_of(self.ipu_options).span(self.ordinal))
        if needed != present:
            raise UserError(
                f"`IPURunConfig` configured with {needed} devices ({self.num_replicas} "
                f"num_replicas times {self.num_shards} num_shards), but `ipu_options` gives "
                f"/device:IPU:{self.ordinal} {present}. Make the two agree."
            )


class RunConfig(tf.estimator.RunConfig):
    """Estimator's RunConfig, with an `IPURunConfig`.

    Args:
        ipu_run_config: By default one IPU, and one step in each host call.
        master: The address of the session's master.
        **kwargs: Those of `tf.estimator.RunConfig`.
    """

    def __init__(
        self, ipu_run_config: IPURunConfig | None = None, master: str | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(ipu_run_config, IPURunConfig | None):
            raise UserError(
                f"ipu_run_config is {ipu_run_config!r}, not an IPURunConfig. Give the other "
                "arguments by name, such as model_dir=..."
            )
        if kwargs.get("model_dir") is not None:
            kwargs["model_dir"] = os.fsdecode(kwargs["model_dir"])
        # A placed program's graph is large, and nothing reads it back.
        kwargs.setdefault("checkpoint_save_graph_def", False)
        super().__init__(**kwargs)
        self._ipu_run_config = ipu_run_config or IPURunConfig()
        self._given_master = master

    @property
    def ipu_run_config(self) -> IPURunConfig:
        return self._ipu_run_config

    @property
    def master(self) -> str:
        return super().master if self._given_master is None else self._given_master

    def replace(self, **kwargs: Any) -> Self:
        """Returns a copy with other values, `ipu_run_config` among them."""
        options = kwargs.pop("ipu_run_config", self._ipu_run_config)
        copy = super().replace(**kwargs)
        copy._ipu_run_config = options
        return copy


def _selection(ipus: int, ordinal: int) -> int | list[int]:
    return [*[1] * ordinal, ipus] if ordinal else ipus
