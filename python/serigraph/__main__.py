"""The `serigraph` command, as `python -m serigraph`."""

import sys

from ._command import main

if __name__ == "__main__":
    sys.exit(main())
