#!/usr/bin/env bash
# The half of tpu.sh that runs on each TPU host, from its home folder.
# gcloud repeats a command when the connection drops, so each of these is safe to repeat.

set +x # A trace would print tokens.
set -euo pipefail
mkdir -p ~/opd
cd ~/opd

# The run holds the lock, so neither a kill nor a reboot can leave a stale one.
running() { ! flock --shared --nonblock lock true; }

status() {
  local state=idle
  if running; then
    state=running
  elif [[ -f stopped ]]; then
    state=stopped
  elif [[ -f exit-code ]]; then
    state=$(<exit-code)
  elif [[ -f attempt ]]; then
    state=137 # It died without a word.
  fi
  echo "@opd $HOSTNAME $state $(cat job 2>/dev/null || echo 0)"
}

export_variables() { while IFS= read -r -d '' pair; do export "${pair?}"; done <~/opd-variables; }

# install EXTRAS
install() {
  rm -rf code
  mkdir code
  tar -xzf ~/opd-code.tgz -C code
  # Otherwise systemd removes the run's semaphores and shared memory when ssh disconnects.
  sudo -n loginctl enable-linger "$(id -un)" || echo "warning: could not enable lingering" >&2
  # TPU images have Python 3.10, and uv brings a newer one without touching the system's.
  [[ -x uv/bin/uv ]] || python3 -m pip install --quiet --target uv uv
  [[ -x venv/bin/python ]] || uv/bin/uv venv --quiet --python 3.11 venv
  if [[ $1 == *alfworld* ]] && ! { command -v make && command -v g++; } >/dev/null; then
    sudo -n sh -c 'apt-get update && apt-get install --yes build-essential' >/dev/null
  fi
  (
    export VIRTUAL_ENV=~/opd/venv PATH=~/opd/venv/bin:~/opd/uv/bin:$PATH
    cd code
    uv pip install --quiet --constraints constraints.txt --editable ".[$1]"
    export_variables
    bash -e ~/opd-setup.sh || { echo "error: the --setup command failed on $HOSTNAME." >&2 && exit 1; }
  )
}

start() {
  [[ ! -f attempt || $(<attempt) != "$1" ]] || return 0
  exec 9>lock
  flock --wait 5 9 || { echo "error: a run is active on $HOSTNAME. Stop it first." >&2 && exit 1; }
  rm -f exit-code stopped pid seen-*
  cksum <~/opd-arguments | cut -d ' ' -f 1 >job
  echo "$1" >attempt
  touch log
  stat --format=%s log >begins
  # In a session of its own, with nothing open to ssh, it outlives the connection.
  # setsid returns before that session exists, so nohup covers the gap.
  nohup setsid --fork bash ~/opd-worker.sh train </dev/null >>log 2>&1
  exec 9>&-
}

train() {
  local arguments code=0
  mapfile -d '' arguments <~/opd-arguments
  (
    echo "$BASHPID" >pid
    cd code
    export_variables
    PYTHONUNBUFFERED=1 exec ../venv/bin/python "${arguments[@]}"
  ) &
  trap '' TERM # Stay to record the exit code when the machine shuts down.
  wait $! || code=$?
  echo "$code" >exit-code
  kill -KILL 0 # Children that were left behind would hold the TPU.
}

# Gives the run two minutes to save.
halt() {
  local signalled=false deadline=$((SECONDS + 120))
  while running; do
    if [[ -s pid ]]; then
      $signalled || kill -TERM "$(<pid)" 2>/dev/null || true
      signalled=true
      ((SECONDS < deadline)) || kill -KILL "$(<pid)" 2>/dev/null || true
    fi
    ((SECONDS < deadline + 30)) || { echo "error: the run on $HOSTNAME will not die." >&2 && exit 1; }
    sleep 0.2
  done
}

# Prints the part of this attempt's output that the viewer has not seen.
unseen() {
  local from to
  [[ -f begins ]] || return 0
  from=$(cat "seen-$1" 2>/dev/null || cat begins)
  to=$(stat --format=%s log)
  head -c "$to" log | tail -c "+$((from + 1))" | awk -v host="${HOSTNAME##*-w-}" '{ print "[" host "] " $0 }'
  echo "$to" >"seen-$1"
}

case $1 in
  status) ;;
  install) install "$2" ;;
  start) start "$2" ;;
  train) train ;;
  halt) halt ;;
  stop) touch stopped; halt ;;
  follow)
    reply=$(status) # Read first, so that the last words of a run come with its exit code.
    unseen "$2"
    echo "$reply"
    exit
    ;;
esac
status
