"""Serves the devices of this host to one controller after another, until it is stopped.

It takes its port from --port, or from its task in TF_CONFIG. It needs no model and no data, but
has to see the model directory under the same path as the controller.
"""

import signal
import sys
from typing import NoReturn

from absl import flags

from meshipu.cli.console import log
from meshipu.cluster.addresses import EXPOSURE, TfConfig, require_free
from meshipu.compat.process import load_tensorflow, prepare_process
from meshipu.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    text = "The port to listen on. Default: that of this task in TF_CONFIG."
    flags.DEFINE_integer("port", None, text, 1, 2**16 - 1, flag_values=values)
    text = f"Required, to accept what the port exposes. {EXPOSURE}"
    flags.DEFINE_bool("open_port", False, text, flag_values=values)


def run(values: flags.FlagValues) -> int:
    port = values.port
    if port is None:
        own = TfConfig.read().own
        if own is None:
            raise UserError("Give --port, or a TF_CONFIG whose task is a worker.")
        port = own.port
    if not values.open_port:
        raise UserError(
            f"A worker opens port {port}, so it needs --open_port. {EXPOSURE} For workers on "
            "this machine alone, `meshipu launch --processes=N` opens none."
        )
    require_free(port)
    _serve(port)


def _serve(port: int) -> NoReturn:
    # A worker holds nothing to save, and Python cannot shut a running server down.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    load_tensorflow()
    from meshipu.backends.bridge import hosts
    from meshipu.runtime import servers

    hosts.serve()
    servers.serve(port)
    log.info("Serving on port %d of every interface.", port)
    while True:
        signal.pause()


if __name__ == "__main__":  # As a launch starts it, once it has seen to the network.
    prepare_process()
    _serve(int(sys.argv[1]))
