"""`python -m pl_train`."""

import sys

from pl_train.cli import main

if __name__ == "__main__":
    sys.exit(main())
