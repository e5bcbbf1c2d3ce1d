#!/usr/bin/env bash
# Like train.sbatch, for a job that resumes by itself. It requeues after a failure. It ends the job
# at a critical incident and does not requeue, since the same data would fail in the same way.
#   sbatch --job-name llama --nodes 4 --gpus-per-node 8 requeue.sbatch --nproc-per-node 8 train.py
# The trainer finds the newest safe checkpoint in $RESUME_FROM, which is empty at the first start.
# A job of the same name, submitted from the same folder, goes on with the same run.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --open-mode=append
# shellcheck disable=SC2317,SC2329 # srun and the traps call the functions.
set -u

node() {
  # How many seconds a trainer gets to stop before its store is first copied. Slurm kills
  # everything after its KillWait, which is 30 s by default.
  local patience=15
  local scratch runner status stopping=
  scratch=$(mktemp -d /tmp/gradwatch-XXXXXX) # The store needs a local disk.
  find "$RESULTS" -mindepth 1 -maxdepth 1 -type d ! -name "*-$START" -exec ln -st "$scratch" {} +
  gradwatch run --data "$scratch" --http 127.0.0.1:0 --resume --stop-on critical -- \
    torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@" &
  runner=$!
  trap 'trap : TERM; stopping=yes; touch "$RESULTS/final"; kill -TERM "$runner"' TERM
  trap 'tell_ranks USR1 "$(pgrep -o -P "$runner")"' USR1
  trap 'tell_ranks USR2 "$(pgrep -o -P "$runner")"' USR2
  while [ -z "$stopping" ] && runs "$runner"; do wait "$runner"; done
  SECONDS=0
  while ((SECONDS < patience)) && runs "$runner"; do sleep 0.1; done
  # A paused daemon's files are as a power cut would leave them, which the store is made for.
  if kill -STOP "$runner" 2>/dev/null; then
    keep "$scratch"
    kill -CONT "$runner"
  fi
  await "$runner"
  status=$?

  # srun gives only the highest status of all nodes, which may be another's.
  if ((status == 93)); then touch "$RESULTS/stopped" "$RESULTS/final"; fi
  if [ -e "$scratch/gradwatch.db" ]; then
    keep "$scratch" && rm -r "$scratch"
  else # It has refused to start.
    touch "$RESULTS/final"
    rm -rf "$scratch" "$RESULTS/unsaved"
  fi
  return "$status"
}

# Readers must never find half of a copy.
keep() {
  local store=$RESULTS/$SLURMD_NODENAME-$START part=$RESULTS/parts-$START/$SLURMD_NODENAME
  mkdir -p "$part" && find "$1" -maxdepth 1 -type f -exec cp -t "$part" {} + || return
  if [ -e "$store" ]; then mv "$store" "$part.old"; fi
  mv "$part" "$store" && rm -rf "$part.old" "$RESULTS/unsaved"
}

# torchrun would die of USR1 or USR2, unless --signals-to-handle has told it to catch them.
tell_ranks() {
  local caught
  caught=$(sed -n 's/^SigCgt:\s*/0x/p' "/proc/$2/status" 2>/dev/null)
  if ((${caught:-0} >> ($(kill -l "$1") - 1) & 1)); then kill "-$1" "$2"; else pkill "-$1" -P "$2"; fi
}

runs() { kill -0 "$1" 2>/dev/null; }

# Like wait, which a signal would interrupt.
await() {
  while runs "$1"; do wait "$1"; done
  wait "$1"
}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=${MASTER_ADDR:-$first} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export GRADWATCH_JOB=${GRADWATCH_JOB:-$SLURM_JOB_NAME${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}}
export RESULTS=$PWD/gradwatch-${GRADWATCH_JOB//\//-} START=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
mkdir -p "$RESULTS"
if [ -e "$RESULTS/unsaved" ]; then
  echo "Not starting: job $(cat "$RESULTS/unsaved") is still running, or has left no store, so its" \
    "checkpoints are not known. To resume from before it, delete $RESULTS/unsaved." >&2
  exit 3
fi
echo "$SLURM_JOB_ID" >"$RESULTS/unsaved" || exit
rm -f "$RESULTS/stopped" "$RESULTS/final"

srun --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$(declare -f node keep tell_ranks runs await); node \"\$@\"" node "$@" &
step=$!
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
trap 'scancel --signal=TERM "${job:-$SLURM_JOB_ID}" 2>/dev/null' TERM
trap 'kill -USR1 "$step"' USR1
trap 'kill -USR2 "$step"' USR2
await "$step"
status=$?
rm -rf "$RESULTS/parts-$START"
gradwatch explain --data "$RESULTS"
if [ -e "$RESULTS/stopped" ]; then exit 93; fi
if ((status != 0 && ${SLURM_RESTART_COUNT:-0} < 3)) && [ ! -e "$RESULTS/final" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
