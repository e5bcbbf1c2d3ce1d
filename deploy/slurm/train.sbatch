#!/usr/bin/env bash
# Runs a torchrun job under gradwatch. The arguments are torchrun's:
#   sbatch --job-name llama --nodes 4 --gpus-per-node 8 train.sbatch --nproc-per-node 8 train.py
# The trainer finds the newest safe checkpoint in $RESUME_FROM, which is empty at the first start.
# A job of the same name goes on with the same run. A critical incident ends it, with status 93.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
# With sbatch --export=NONE, load your modules or activate your environment here.

export GRADWATCH_JOB=${GRADWATCH_JOB:-$SLURM_JOB_NAME${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}}
export GRADWATCH_ARCHIVE=${GRADWATCH_ARCHIVE:-$PWD/gradwatch-archive}
export PET_MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export PET_MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# shellcheck disable=SC2016,SC2086 # Each node has its own number, and the flags are several words.
srun --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  gradwatch run --attach --resume --stop-on critical ${GRADWATCH_FLAGS:-} -- \
  sh -c 'exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" "$@"' torchrun "$@" &
step=$!

# Slurm may signal this shell alone. srun passes USR1 on, but answers TERM by killing its tasks.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID} stopped=
trap 'stopped=yes; scancel --signal=TERM "${job:-$SLURM_JOB_ID}" 2>/dev/null' TERM
trap 'kill -USR1 "$step"' USR1
trap 'kill -USR2 "$step"' USR2
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
gradwatch explain --job "$GRADWATCH_JOB"

# A crash is tried again. An incident, or a failure in the first minute, would only be repeated.
if ((status != 0 && status != 93 && SECONDS >= 60 && ${SLURM_RESTART_COUNT:-0} < 3)) && [ -z "$stopped" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
