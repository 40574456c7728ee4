"""A job on three nodes, of which the second cannot reach the third."""

import sys

import distbp
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session


def relay(block, _):
    sys.modules["distbp.runtime.ray.transport"].CONNECT_SECONDS = 3
    if block.index:
        yield from block.receive(block.index - 1)
    if block.index < 2:
        block.send(block.index + 1, None)


if __name__ == "__main__":
    with distbp.Cluster(address=sys.argv[2]) as cluster:
        options = RunOptions(cluster=cluster)
        try:
            Session(options, options.placement()).run(relay, None, Run(options))
        except distbp.ClusterError as error:
            print(error)
