#!/bin/sh
#SBATCH --job-name=distbp
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120
#
# With an environment that has distbp, on a file system that the nodes share:
#
#   DISTBP_PYTHON=$HOME/env/bin/python \
#       sbatch slurm.sbatch solve --problem membrane --size 8000x8000 --checkpoint run.ckpt
#
# Or submit from the checkout with DISTBP_SOURCE=dist/distbp-0.1.0-py3-none-any.whl, to install it first.
# Nodes without a package index then need PIP_NO_INDEX=1 and PIP_FIND_LINKS, a folder from `pip download`.
#
# The run outlives any node but the first. Two minutes before the time is up it is asked to end, which saves
# its checkpoint. Set DISTBP_HEAD_IP to use another network than the one that the nodes' names lead to.
# DISTBP_NO_COMPILE=1 spares a short job the compiling of kernels that it does not call.
set -eu
python=${DISTBP_PYTHON:-python3}
set -- --head-ip "${DISTBP_HEAD_IP:-}" ${DISTBP_NO_COMPILE:+--no-compile} -- "$@"
if [ -n "${DISTBP_SOURCE:-}" ]; then
    exec "$python" "$SLURM_SUBMIT_DIR/scripts/launch.py" --install "$DISTBP_SOURCE" "$@"
fi
exec "$python" -P -m distbp launch "$@"
