"""Run `distbp solve --problem` on a grid that no one process holds, and measure its memory.

The target is at most 200 bytes an unknown over all processes, with the driver under 1 GB.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from measuring import PeakMemory, print_table, timed


def measure(problem: str, size: str, workers: int) -> list[object]:
    program = str(Path(sys.executable).with_name("distbp"))
    command = [program, "solve", "--problem", problem, "--size", size, "--workers", str(workers), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, PeakMemory(process.pid, 0.2) as memory:
        seconds, (output, _) = timed(process.communicate)
    if process.returncode:
        return [size, f"exit code {process.returncode}", seconds, *"-----"]
    result = json.loads(output)
    figures = result["iterations"], result["residual"], memory.total / 1e9, memory.total / result["unknowns"]
    return [size, result["reason"], seconds, *figures, memory.own / 1e9]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", default="membrane")
    parser.add_argument(
        "--sizes", nargs="+", default=["8000x8000", "40000x40000"], help="the last default is refused"
    )
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    # A small run first, so that no kernel is compiled during the measured ones.
    measure(arguments.problem, "x".join(["60"] * len(arguments.sizes[0].split("x"))), arguments.workers)
    rows = [measure(arguments.problem, size, arguments.workers) for size in arguments.sizes]
    header = (
        "size",
        "outcome",
        "seconds",
        "iterations",
        "residual",
        "GB in all",
        "bytes an unknown",
        "driver GB",
    )
    print_table(header, rows)


if __name__ == "__main__":
    main()
