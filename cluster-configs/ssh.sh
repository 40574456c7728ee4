#!/bin/sh
# Runs a command on machines of your own, reached by SSH with a key. Each needs Python 3.11+ with venv.
#
#   DISTBP_HOSTS=@hosts.txt DISTBP_SOURCE=dist/distbp-0.1.0-py3-none-any.whl \
#       cluster-configs/ssh.sh solve --problem membrane --size 8000x8000
#
# Without DISTBP_SOURCE nothing is installed, and DISTBP_PYTHON names the hosts' Python that has distbp.
# The hosts must reach each other on any TCP port. Messages between blocks are encrypted; Ray's own traffic,
# with the problem and the result, only carries a token, so keep the hosts on a private network.
# Set DISTBP_HEAD_IP if the head's name does not lead to its address there.
# DISTBP_NO_COMPILE=1 spares a short job the compiling of kernels that it does not call.
set -eu
exec python3 "$(dirname "$0")/../scripts/launch.py" \
    --hosts "${DISTBP_HOSTS:?set DISTBP_HOSTS to HOST,HOST,... or @FILE}" --head-ip "${DISTBP_HEAD_IP:-}" \
    --python "${DISTBP_PYTHON:-python3}" --install "${DISTBP_SOURCE:-}" ${DISTBP_NO_COMPILE:+--no-compile} \
    -- "$@"
