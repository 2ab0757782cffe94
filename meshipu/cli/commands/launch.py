"""Runs a command with its mesh spread over worker processes.

    meshipu launch --processes=2 -- train --model=gpt --mesh_shape=replica:2 --layout=batch:replica

--processes starts the workers on this machine, in a network of their own. --workers or TF_CONFIG
names workers that `meshipu worker` runs on other hosts. COMMAND is `run`, or one that takes a mesh.
"""

import os
from collections.abc import Sequence

from absl import flags

from meshipu.cli import options
from meshipu.cluster import addresses
from meshipu.cluster.addresses import EXPOSURE, Address, TfConfig, parse_workers
from meshipu.cluster.supervisor import Launch
from meshipu.errors import UserError

USAGE = "launch [--flag=value ...] -- COMMAND"
FLAGS = ("processes", "workers", "controller", "open_port", "max_restarts", "worker_timeout")

_MOST_PROCESSES = 256
# Another command would print its first results twice.
_RESUMING = ("train", "run")


def define_flags(values: flags.FlagValues) -> None:
    text = "Start this many workers on this machine, each on its own cores and GPUs."
    flags.DEFINE_integer("processes", None, text, 1, _MOST_PROCESSES, flag_values=values)
    text = "Workers that are running, as HOST:PORT,HOST:PORT. Default: those of TF_CONFIG."
    flags.DEFINE_list("workers", None, text, flag_values=values)
    text = (
        "The HOST:PORT at which those workers reach this process. Default: the chief of TF_CONFIG, "
        "or a free port."
    )
    flags.DEFINE_string("controller", None, text, flag_values=values)
    text = f"Listen on this machine's own network. Required with other hosts. {EXPOSURE}"
    flags.DEFINE_bool("open_port", False, text, flag_values=values)
    text = "How often to resume from the last checkpoint after losing a worker. Default: 0."
    flags.DEFINE_integer("max_restarts", 0, text, lower_bound=0, flag_values=values)
    text = "The seconds of silence after which a worker counts as lost."
    flags.DEFINE_integer("worker_timeout", 30, text, lower_bound=1, flag_values=values)


def plan(values: flags.FlagValues, command: Sequence[str], required: bool) -> Launch | None:
    """Returns the launch that the flags or TF_CONFIG ask for, if they ask for one."""
    if command[0] in _RESUMING:
        addresses.require_controller()
    elif addresses.is_evaluator():
        del os.environ["TF_CONFIG"]  # It works alone: using the workers would end their training.
    workers: Sequence[Address] = ()
    controller = None
    if values.processes:
        if others := options.given(values, "workers", "controller"):
            raise UserError(f"--processes starts its own workers, so drop it or --{others[0]}.")
    else:
        workers, controller = _remote(values)
        if not workers:
            given = options.given(values, *FLAGS)
            if not (given or required):
                return None
            subject = "`meshipu launch`" if required else f"--{given[0]}"
            raise UserError(f"{subject} needs workers. Give --processes, --workers or TF_CONFIG.")
        if not values.open_port:
            raise UserError(
                f"Workers on other hosts fetch their input from a port of this process, so it "
                f"needs --open_port. {EXPOSURE}"
            )
    if values.max_restarts and command[0] not in _RESUMING:
        raise UserError(f"`meshipu {command[0]}` has nothing to resume, so drop --max_restarts.")
    return Launch(
        command=command,
        processes=values.processes,
        workers=[str(worker) for worker in workers],
        controller=str(controller) if controller else None,
        open_port=values.open_port,
        max_restarts=values.max_restarts,
        timeout=values.worker_timeout,
    )


def _remote(values: flags.FlagValues) -> tuple[Sequence[Address], Address | None]:
    """The workers and the controller. Flags come before TF_CONFIG."""
    if values.workers is not None:
        config = TfConfig(parse_workers(values.workers, "--workers"))
    else:
        config = TfConfig.read()
        addresses.require_controller()
    controller = config.chief
    if values.controller is not None:
        controller = Address.parse(values.controller, "--controller")
    if controller in config.workers:
        raise UserError(f"{controller} is a worker's address. Give the controller another port.")
    return config.workers, controller
