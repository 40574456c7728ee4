"""Check that min-sum, with nothing set, diverges on no public matrix, at any blocks and in either schedule.

    python scripts/check_min_sum_stability.py --data DIR [--seconds 0]

DIR holds matrices/spd. Each b is A times a random vector. A cell shows the iterations and the residual, with
the damping if there is any; "DIVERGED" marks a run that said so, or whose residual ended far above its best.
"""

import argparse
import sys
import time
from pathlib import Path

from measuring import print_table  # isort: skip

import numpy as np
import scipy.sparse as sp

import distbp

CASES = [(1, "sync"), *((blocks, schedule) for blocks in (2, 8, 64) for schedule in ("sync", "async"))]


def outcome(A: sp.csr_array, b: np.ndarray, blocks: int, schedule: str, seconds: float) -> str:
    # With no delays, the in-process engine would run async blocks in step.
    delays = distbp.Delays(0.1, 3, 1) if schedule == "async" else None
    # Processor time, so that a busy machine does not weaken the check.
    end = time.process_time() + (seconds or np.inf)
    options = {"blocks": blocks, "schedule": schedule, "delays": delays}
    try:
        result = distbp.solve(
            A, b, method="min-sum", workers=0, callback=lambda _: time.process_time() > end, **options
        )
    except distbp.NotConvergedError as error:
        result = error.result
    residual = np.linalg.norm(b - A @ result.x) / np.linalg.norm(b)
    if not np.isclose(residual, result.residual, rtol=1e-3, atol=1e-14):
        return "UNTRUE"
    if result.reason == "diverged" or not result.history[-1].residual < 1000 * max(residual, 1e-15):
        return "DIVERGED"
    damping = f" d={result.damping:.2f}" if result.damping else ""
    return f"{result.iterations} {'ok' if result.converged else f'{residual:.0e}'}{damping}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the public data folder")
    parser.add_argument(
        "--seconds", type=float, default=0.7, help="limit of a run; 0 lets each end by itself"
    )
    parser.add_argument("names", nargs="*", help="matrices to take (default: all)")
    arguments = parser.parse_args()
    rows = []
    for path in sorted((arguments.data / "matrices/spd").iterdir()):
        name = path.name.split(".")[0]
        if name in (arguments.names or [name]):
            A = distbp.read_matrix(path)
            b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
            rows.append([name, *(outcome(A, b, *case, arguments.seconds) for case in CASES)])
    print_table(["matrix", *(f"{blocks} {schedule}" for blocks, schedule in CASES)], rows)
    cells = [cell for row in rows for cell in row[1:]]
    failures = sum(cell in ("DIVERGED", "UNTRUE") for cell in cells)
    print(
        f"{len(cells)} runs: {sum(' ok' in cell for cell in cells)} converged, {failures} diverged or untrue."
    )
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
