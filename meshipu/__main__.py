"""`python -m meshipu` is the `meshipu` command."""

import sys

from meshipu.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
