"""Which accelerators this machine has, and whether JAX can drive them. It loads no framework."""

import functools
import importlib.util
import logging
import os
from pathlib import Path

from meshipu import cores

_INSTALL = {"gpu": "pip install 'meshipu[cuda]'", "tpu": "pip install 'meshipu[tpu]'"}
_DRIVERS = {"gpu": "jax_plugins", "tpu": "libtpu"}
_PCI = Path("/sys/bus/pci/devices")
# Google's vendor number, and the device numbers of its TPUs.
_GOOGLE, _TPUS = 0x1AE0, {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76}


def attached() -> str | None:
    """Either "gpu" or "tpu", if this process can reach one."""
    if cores.gpus():
        return "gpu"
    ours = (x.parent for x in _PCI.glob("*/vendor") if int(x.read_text(), 16) == _GOOGLE)
    return "tpu" if any(int((x / "device").read_text(), 16) in _TPUS for x in ours) else None


def usable() -> str | None:
    """The same, if JAX and its driver for that kind are installed, and JAX may use it."""
    kind = _allowed()
    return kind if kind and all(map(importlib.util.find_spec, ("jax", _DRIVERS[kind]))) else None


@functools.cache
def report_idle() -> None:
    """Call it if work goes to the CPUs for want of anything else. It warns once."""
    if kind := _allowed():
        text = "This machine has a %s that cannot be used, so its CPUs do the work. Run: %s"
        logging.getLogger("meshipu").warning(text, kind.upper(), _INSTALL[kind])


def _allowed() -> str | None:
    return None if os.environ.get("JAX_PLATFORMS") == "cpu" else attached()
