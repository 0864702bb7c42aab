#!/usr/bin/env bash
# Usage: launch/local.sh [OPTIONS] -- ARGUMENTS of opd_jax.main
#
# Runs several processes on this machine as one job, as on a pod. The interpreter is $PYTHON, or
# else the checkout's .venv, or else python3.
#
#   --processes=N   (2)
#   --devices=N     CPU devices a process (1)
#   --gpus          one GPU a process, instead of CPU devices
#   --logs=DIR      for each process's output (a new temporary folder); the first's is also printed
#   --restarts=N    after crashes (3)
#   --dry-run       print the commands, and run none

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
refuse_tokens "$@"

processes=2 devices=1 gpus=false logs=''
while (($#)); do
  case $1 in
    --processes=*) processes=$(whole "$1" 1) ;;
    --devices=*) devices=$(whole "$1" 1) ;;
    --gpus) gpus=true ;;
    --logs=*) logs=${1#*=} ;;
    --) shift && break ;;
    *) common_option "$1" ;;
  esac
  shift
done
find_python
program=("$python" -m opd_jax.main "$@")

# command_for ID PORT: sets $command.
command_for() {
  command=(env PYTHONUNBUFFERED=1 "JAX_COORDINATOR_ADDRESS=127.0.0.1:$2"
    "JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:$2" "JAX_NUM_PROCESSES=$processes" "JAX_PROCESS_ID=$1")
  if $gpus; then
    command+=("JAX_LOCAL_DEVICE_IDS=$1")
  else
    command+=(JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=$devices")
  fi
  command+=("${program[@]}")
}

# Only tells, and never fails: the terminal may be gone.
tell() { say "$@" || true; }

terminate() {
  [[ -z $deadline ]] || return 0
  deadline=$((SECONDS + 120)) # Time to save.
  kill -TERM ${pids[@]+"${pids[@]}"} 2>/dev/null || true
}

# Sets $code to 2 if any process refused its settings, and otherwise to the first failure.
attempt() {
  local id port status
  port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  code=0 deadline=''
  for ((id = 0; id < processes; id++)); do
    command_for "$id" "$port"
    "${command[@]}" </dev/null >>"$logs/$id.log" 2>&1 3<&- &
    pids[id]=$!
  done
  while ((${#pids[@]})); do
    sleep 0.2 || true
    for id in "${!pids[@]}"; do
      kill -0 "${pids[id]}" 2>/dev/null && continue
      wait "${pids[id]}" && status=0 || status=$?
      unset 'pids[id]'
      if ((status && (code == 0 || status == 2 && code != 2))); then code=$status culprit=$id; fi
    done
    cat <&3 2>/dev/null || true
    if $stopping || ((code)); then terminate; fi
    if [[ -n $deadline ]] && ((SECONDS > deadline && ${#pids[@]})); then
      kill -KILL "${pids[@]}" 2>/dev/null || true
    fi
  done
  if ((code && code != 143)); then
    ((culprit == 0)) || tail -n 20 "$logs/$culprit.log" >&2 || true
    tell "Process $culprit exited with code $code. Its output is in $logs/$culprit.log."
  fi
}

if $dry_run; then
  for ((id = 0; id < processes; id++)); do command_for "$id" PORT && show "${command[@]}"; done
  exit
fi

logs=${logs:-$(mktemp -d "${TMPDIR:-/tmp}/opd.XXXXXX")}
mkdir -p "$logs"
touch "$logs/0.log"
exec 3<"$logs/0.log"
cat <&3 >/dev/null # Skips the output of earlier runs.
say "Starting $processes processes; their output is in $logs."

pids=() stopping=false
trap '' HUP PIPE # The run outlives an ssh connection.
trap 'stopping=true' INT TERM
for ((crashes = 0; ; crashes++)); do
  attempt
  if $stopping || ((code == 0 || code == 2 || code == 143 || crashes >= restarts)); then exit "$code"; fi
  tell "Restarting from the last checkpoint."
done
