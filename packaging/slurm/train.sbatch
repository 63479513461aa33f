#!/bin/bash
# A job that mounts its own dataset, with no help from an administrator:
#
#     sbatch train.sbatch s3://bucket/dataset python train.py
#
# The tasks on each node share one mount, which goes when the last of them ends. The command finds
# it in $DATA. Set SCRATCH_DISK to the node's local NVMe; the cache there serves the next job too.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=4

set -euo pipefail
source=$1
shift

# Another user could take a name that can be foreseen.
DATA=$(mktemp --dry-run "/tmp/aicache-job-$SLURM_JOB_ID-XXXXXXXX")
export DATA
cache=${SCRATCH_DISK:-/var/tmp}/aicache-$UID-cache

# As XDG_CACHE_HOME, unlike --cache-dir, it gives each dataset and each job that runs at the same
# time a directory of its own. The command gets its usual value back.
srun env XDG_CACHE_HOME="$cache" aicache mount "$source" "$DATA" -- \
    env XDG_CACHE_HOME="${XDG_CACHE_HOME:-$HOME/.cache}" aicache run -- "$@"
