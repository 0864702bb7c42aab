#!/usr/bin/env bash
# The batch script that slurm.sh submits. Its arguments: RESTARTS COMMAND...
#SBATCH --job-name=opd
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --output=opd-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
# Before the time limit, this reaches the run, which saves, and not this shell, which requeues it.
#SBATCH --signal=TERM@180

set -euo pipefail
restarts=$1
shift
export PYTHONUNBUFFERED=1

# A requeued job keeps its number, and with it the count of its crashes.
tally=opd-$SLURM_JOB_ID.crashes
crashes=$(cat "$tally" 2>/dev/null || echo 0)
rm -f "$tally"

for (( ; ; crashes++)); do
  code=0
  # When one process exits, the others may still be saving: they get ten minutes.
  # Some versions of srun do not inherit the CPU count.
  srun --label --kill-on-bad-exit=0 --wait=600 "--cpus-per-task=$SLURM_CPUS_PER_TASK" "$@" || code=$?
  case $code in
    0 | 2) exit "$code" ;;
    143)
      ((crashes == 0)) || echo "$crashes" >"$tally" || true
      scontrol requeue "$SLURM_JOB_ID" || echo "Could not requeue. Submit the same command to resume." >&2
      exit "$code"
      ;;
  esac
  ((crashes < restarts)) || exit "$code"
  echo "The run crashed with exit code $code. Restarting from its last checkpoint." >&2
done
