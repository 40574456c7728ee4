"""The job of the multi-node test. It asks the test, on standard output, to kill a node."""

import argparse
import json
import sys

import numpy as np
from scipy.sparse.linalg import spsolve

import distbp
from distbp import gallery


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--address")
    A, b = gallery.membrane((30, 30))
    x = spsolve(A.tocsc(), b)
    rng = np.random.default_rng(0)
    cells = np.arange(36).reshape(6, 6)
    pairs = np.vstack([np.column_stack([c[:-1].ravel(), c[1:].ravel()]) for c in (cells, cells.T)])
    model = distbp.Model.from_arrays([2] * 36, [(pairs, rng.uniform(0.5, 1.5, (len(pairs), 2, 2)))])
    local = distbp.marginals(model, method="ijgp", ibound=3, workers=0)
    report = {}

    def error_of(result):
        return float(np.linalg.norm(result.x - x) / np.linalg.norm(x))

    def ask_for_a_kill(_):
        if "asked" not in report:
            report["asked"] = True
            print("kill a node", flush=True)

    with distbp.Cluster(address=parser.parse_args().address) as cluster:
        report["nodes"] = len({member.node for member in cluster.pool().members})
        for schedule in ("sync", "async"):
            solved = distbp.solve(A, b, method="min-sum", schedule=schedule, cluster=cluster)
            found = distbp.marginals(model, method="ijgp", ibound=3, schedule=schedule, cluster=cluster)
            report[f"linear {schedule}"] = error_of(solved)
            report[f"ijgp {schedule}"] = max(float(np.abs(found[v] - local[v]).max()) for v in range(36))
        slow = distbp.Delays(stall_probability=1, stall_sweeps=20)
        solved = distbp.solve(A, b, method="min-sum", cluster=cluster, callback=ask_for_a_kill, delays=slow)
        report |= {"after the kill": error_of(solved), "recoveries": solved.recoveries}
        report["survivors"] = len(cluster.pool().members)
    print(json.dumps(report))
    sys.exit(7)


if __name__ == "__main__":
    main()
