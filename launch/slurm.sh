#!/usr/bin/env bash
# Train as a Slurm job, with one torchrun on each node. Submit it from the checkout:
#
#   sbatch --nodes 2 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh \
#       gpt-1b data.tokenizer=NAME out=runs/1b --fsdp hybrid_shard
#
# Ten minutes before the time limit the ranks save and stop. Submitting the same command again,
# or a requeue, resumes. Without out=FOLDER the run is in runs/slurm-JOBID.
#
#SBATCH --job-name=fsdp-trainer
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?Submit this script with sbatch.}"
# Slurm runs a copy of this file, so its own path does not lead to the other scripts.
torchrun=${LAUNCH_DIR:-$SLURM_SUBMIT_DIR/launch}/torchrun.sh
if [[ ! -x $torchrun ]]; then
    echo "error: $torchrun is missing. Submit from the checkout, or set LAUNCH_DIR." >&2
    exit 2
fi

export NODES=$SLURM_JOB_NUM_NODES
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export DEFAULT_OUT=runs/slurm-$SLURM_JOB_ID
unset NODE_RANK # each task has its own, in SLURM_NODEID

srun --ntasks "$NODES" --ntasks-per-node 1 --cpu-bind none "$torchrun" "$@"
