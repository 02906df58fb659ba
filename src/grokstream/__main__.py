"""`python -m grokstream`, which is the same program as the `grokstream` script."""

import sys

from ._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
