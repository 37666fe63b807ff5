#!/usr/bin/env bash
# From this folder: sbatch slurm_job.sh /data/photos
# The first job on a kind of node tunes. Later ones, and requeued ones, find the result in the store.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -euo pipefail
cd "$SLURM_SUBMIT_DIR"

# For a team's store, set STORAGE=postgresql://me@db/speedtune, with the password in ~/.pgpass.
# Converted copies go to the user's cache folder; point XDG_CACHE_HOME at the node's own disk if home is on a network.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} RANKS=${RANKS:-${SLURM_GPUS_ON_NODE:-1}}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# The quotes leave SLURM_NODEID to each node.
# shellcheck disable=SC2016
srun bash -c 'exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node "$RANKS" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"' torchrun \
    train_ddp.py "$1" --trials "${TRIALS:-30}" --cutoff "${CUTOFF:-2}" ${STORAGE:+--storage "$STORAGE"}
