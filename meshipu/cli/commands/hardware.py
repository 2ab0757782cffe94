"""Measures this machine's CPU, and prints a hardware profile for --hardware.

It takes a few seconds, during which nothing else should run. To plan for several hosts, add
devices_per_host and a [between_hosts] section to the profile. With --like it measures nothing, and
prints an accelerator's profile for you to edit.
"""

from absl import flags

from meshipu.cli import options
from meshipu.cli.outputs import check_output, write_output
from meshipu.compat.process import load_tensorflow
from meshipu.cost.makers import PROFILES
from meshipu.report import profiles


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "Write the profile to this file too.", flag_values=values)
    text = "Print this accelerator's profile, which comes from its maker's figures."
    flags.DEFINE_enum("like", None, list(PROFILES), text, values, case_sensitive=False)


def run(values: flags.FlagValues) -> int:
    output = check_output(options.path(values, "output"))
    if values.like:
        hardware = PROFILES[values.like]
    else:
        load_tensorflow()
        from meshipu.report.measuring import measure_hardware

        hardware = measure_hardware()
    text = profiles.to_text(hardware)
    print(text, end="")
    write_output(output, text)
    return 0
