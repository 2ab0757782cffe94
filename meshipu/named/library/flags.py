"""The flags that the library defines, read without taking over the program's command line."""

import copy
import sys
from typing import Any

from absl import flags


class OwnFlags:
    """Stands for `FLAGS`. Until the program parses its flags, each is looked up on its own."""

    def __init__(self, stock: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name not in flags.FLAGS or flags.FLAGS.is_parsed():
            return getattr(flags.FLAGS, name)
        alone = flags.FlagValues()
        alone[name] = copy.deepcopy(flags.FLAGS[name])
        alone(sys.argv, known_only=True)
        return alone[name].value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(flags.FLAGS, name, value)
