"""``distbp scale``, by default on the study in scaling.toml."""

import argparse
import sys
from pathlib import Path

import measuring  # noqa: F401  (one BLAS thread)

from distbp.cli.main import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("description", nargs="?", default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--output")
    parser.add_argument("--address")
    arguments = vars(parser.parse_args())
    description = arguments.pop("description")
    flags = [f"--{name}={value}" for name, value in arguments.items() if value is not None]
    sys.exit(main(["scale", *flags, "--", str(description)]))
