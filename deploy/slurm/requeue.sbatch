#!/usr/bin/env bash
# Like train.sbatch, for a job that requeues itself after a failure. It ends the job at a critical
# incident, and then does not requeue, since the same data and weights would fail in the same way.
#   sbatch --nodes 4 --gpus-per-node 8 requeue.sbatch --nproc-per-node 8 train.py
# The trainer finds the newest safe checkpoint in $RESUME_FROM, which is empty at the first start.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --open-mode=append
# shellcheck disable=SC2317,SC2329 # srun calls the function.
set -u

node() {
  local scratch runner status
  scratch=$(mktemp -d /tmp/gradwatch-XXXXXX)
  gradwatch run --data "$scratch" --http 127.0.0.1:0 --stop-on critical -- \
    torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@" &
  runner=$!
  trap 'touch "$RESULTS/cancelled"; kill -TERM "$runner"' TERM
  while kill -0 "$runner" 2>/dev/null; do wait "$runner"; done
  wait "$runner"
  status=$?
  cp -r "$scratch" "$RESULTS/$SLURMD_NODENAME-${SLURM_RESTART_COUNT:-0}" && rm -r "$scratch"
  # srun gives only the highest status of all nodes, which may be another's.
  if ((status == 93)); then touch "$RESULTS/stopped"; fi
  return "$status"
}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=${MASTER_ADDR:-$first} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export RESULTS=$PWD/gradwatch-$SLURM_JOB_ID
mkdir -p "$RESULTS"
rm -f "$RESULTS/stopped" "$RESULTS/cancelled"
RESUME_FROM=$(gradwatch checkpoint --data "$RESULTS" 2>/dev/null)
export RESUME_FROM

srun --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$(declare -f node); node \"\$@\"" node "$@"
status=$?
gradwatch explain --data "$RESULTS"
if [ -e "$RESULTS/stopped" ]; then exit 93; fi
if ((status != 0 && ${SLURM_RESTART_COUNT:-0} < 3)) && [ ! -e "$RESULTS/cancelled" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
