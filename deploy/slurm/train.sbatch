#!/usr/bin/env bash
# Runs a torchrun job with a daemon on each node. It needs no root, only gradwatch and torchrun on
# PATH. The arguments are torchrun's:
#   sbatch --nodes 4 --gpus-per-node 8 train.sbatch --nproc-per-node 8 train.py
# Export GRADWATCH_ALERTMANAGER or GRADWATCH_WEBHOOK to be told of incidents. Incidents also go to
# the job's log, and the nodes' stores end up in gradwatch-JOBID/.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
set -u

# One on each node. The trainer is not the daemon's child, so it goes on whatever the daemon does.
# shellcheck disable=SC2329 # srun calls it.
node() {
  local scratch daemon status
  trap : TERM # At scancel or the time limit, Slurm signals all. This stays to save the store.
  scratch=$(mktemp -d /tmp/gradwatch-XXXXXX) # A local disk, and short enough for a socket.
  export GRADWATCH_ADDRESS=unix:$scratch/socket
  # shellcheck disable=SC2086 # The flags are several words.
  gradwatch serve --data "$scratch/data" ${GRADWATCH_FLAGS:---http 127.0.0.1:0} &
  daemon=$!

  torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@" &
  await $!
  status=$?

  kill "$daemon" 2>/dev/null
  await "$daemon"
  cp -r "$scratch/data" "$RESULTS/$SLURMD_NODENAME-${SLURM_RESTART_COUNT:-0}" && rm -r "$scratch"
  return "$status"
}

# Like wait, which a signal would interrupt.
# shellcheck disable=SC2329
await() {
  local status
  while wait "$1"; status=$?; kill -0 "$1" 2>/dev/null; do :; done
  return "$status"
}
export -f node await

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=${MASTER_ADDR:-$first} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export RESULTS=$PWD/gradwatch-$SLURM_JOB_ID
mkdir -p "$RESULTS"

trap : TERM
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} bash -c 'node "$@"' node "$@"
status=$?
gradwatch explain --data "$RESULTS"
exit "$status"
