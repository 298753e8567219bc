"""`python -m shardwright`, which is also how torchrun starts a command."""

import sys

from shardwright.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
