#!/bin/sh
#SBATCH --job-name=distbp
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
#SBATCH --signal=B:TERM@120
#
# Submit from the checkout:
#
#   DISTBP_SOURCE=dist/distbp-0.1.0-py3-none-any.whl \
#       sbatch cluster-configs/slurm.sbatch solve --problem membrane --size 8000x8000 --checkpoint run.ckpt
#
# Two minutes before the time is up the job is asked to end, which saves its checkpoint.
# Set DISTBP_HEAD_IP if the first node's name does not lead to its address on the cluster's network.
set -eu
exec python3 "$SLURM_SUBMIT_DIR/scripts/launch.py" \
    --hosts "$(scontrol show hostnames "$SLURM_JOB_NODELIST")" --head-ip "${DISTBP_HEAD_IP:-}" \
    --shell "srun --nodes=1 --ntasks=1 --cpus-per-task=$SLURM_CPUS_PER_TASK --nodelist={host} sh -c" \
    --cpus "$SLURM_CPUS_PER_TASK" \
    --install "${DISTBP_SOURCE:?set DISTBP_SOURCE to a wheel or a git URL of distbp}" \
    -- "$@"
