#!/usr/bin/env python3
"""``distbp launch``, from a checkout on a machine where nothing is installed."""

import os
import runpy
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.stderr.write(
            "launch: this script needs Python 3.8 or later, and the hosts need 3.11. Load a newer one, or "
            "name it, as in: python3.11 scripts/launch.py --python python3.11 ...\n"
        )
        sys.exit(2)
    root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    sys.exit(runpy.run_path(os.path.join(root, "distbp", "cli", "launcher.py"))["main"](sys.argv[1:]))
