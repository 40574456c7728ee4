"""``python -m distbp``."""

import sys

from distbp.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
