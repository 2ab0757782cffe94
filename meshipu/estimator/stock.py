"""Our hooks, as instances of the stock classes whose place they take."""

from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.estimator.hooks import RestoreHook, SaverListener
from meshipu.named.lowering import Lowering


class StockRestoreHook(RestoreHook, mtf.MtfRestoreHook):
    pass


class StockSaverListener(SaverListener, mtf.MtfCheckpointSaverListener):
    pass


_OURS = {mtf.MtfRestoreHook: StockRestoreHook, mtf.MtfCheckpointSaverListener: StockSaverListener}


def hook(cls: type, /, lowering: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A stock lowering has masters to copy, so it keeps the stock hooks."""
    return object.__new__(_OURS[cls]) if cls in _OURS and isinstance(lowering, Lowering) else None
