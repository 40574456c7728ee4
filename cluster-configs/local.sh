#!/bin/sh
# Rehearses a multi-node launch on this machine: two Ray nodes, both on loopback.
#
#   DISTBP_SOURCE=dist/distbp-0.1.0-py3-none-any.whl cluster-configs/local.sh solve --problem membrane --size 500
#
# A single machine needs none of this: `distbp solve ... --workers 2` starts its own Ray.
set -eu
exec python3 "$(dirname "$0")/../scripts/launch.py" \
    --hosts localhost,localhost --head-ip 127.0.0.1 --shell "sh -c" --cpus "${DISTBP_CPUS:-1}" --no-compile \
    --install "${DISTBP_SOURCE:?set DISTBP_SOURCE to a wheel or a git URL of distbp}" \
    -- "$@"
