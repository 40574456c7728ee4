"""A job that solves until it has lost a node. The file `running` tells the test when to take one."""

import json
import sys
from pathlib import Path

from scipy.sparse.linalg import spsolve

import distbp

if __name__ == "__main__":
    A, b = distbp.gallery.membrane((30, 30))
    options = {"method": "min-sum", "callback": lambda _: Path("running").touch()}
    slow = distbp.Delays(stall_probability=1, stall_sweeps=20)
    with distbp.Cluster(address=sys.argv[2]) as cluster:
        actors = [len(cluster.pool().members)]
        while len(cluster.pool().members) == actors[0]:
            result = distbp.solve(A, b, cluster=cluster, delays=slow, **options)
        actors.append(len(cluster.pool().members))
    exact = spsolve(A.tocsc(), b)
    print(json.dumps({"actors": actors, "error": abs(result.x - exact).max() / abs(exact).max()}))
    sys.exit(7)
