#!/usr/bin/env bash
# Usage: launch/tpu.sh COMMAND --name=NAME --zone=ZONE [OPTIONS] [-- ARGUMENTS of opd_jax.main]
#
#   run      create, setup, start and follow; restarts after a preemption or a crash
#   create   request the TPU as a queued resource, and wait for it
#   setup    ship this checkout to every host, and install it
#   follow   print every host's output until the run ends
#   stop     make the run save and exit; keep the TPU
#   delete   give the TPU back
#
#   --accelerator=TYPE    such as v6e-16, v5e-32 or v5p-16; for create and run
#   --slices=N            slices of that type (1)
#   --spot                use Spot VMs
#   --project=ID          (gcloud's default)
#   --runtime=VERSION     (chosen from the accelerator)
#   --extras=NAMES        install these beside tpu, such as wandb,alfworld; for setup and run
#   --setup=COMMAND       run this on every host after each installation; for setup and run
#   --env=NAME            pass this variable to the hosts, as HF_TOKEN always is; repeatable
#   --restarts=N          after crashes (3); preemptions are not counted
#   --delete              give the TPU back when run ends, whether it finished or failed
#   --poll=SECONDS        time between looks at the hosts (30)
#   --create-flag=FLAG    for gcloud's create, such as --reserved; repeatable
#   --connect-flag=FLAG   for gcloud's ssh and scp, such as --tunnel-through-iap; repeatable
#   --dry-run             print the commands, and run none

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
refuse_tokens "$@"

action='' name='' zone='' accelerator='' runtime='' slices=1 poll=30 delete_after=false
setup_command=''
where=(--quiet) create_flags=() connect_flags=(--node=all --worker=all)
while (($#)); do
  case $1 in
    run | create | setup | follow | stop | delete) action=$1 ;;
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) where+=("$1") ;;
    --accelerator=*) accelerator=${1#*=} ;;
    --runtime=*) runtime=${1#*=} ;;
    --slices=*) slices=$(whole "$1" 1) ;;
    --spot) create_flags+=(--spot) ;;
    --extras=*) add_extras "${1#*=}" ;;
    --setup=*) setup_command=${1#*=} ;;
    --env=*) forward "${1#*=}" ;;
    --delete) delete_after=true ;;
    --poll=*) poll=$(whole "$1" 1) ;;
    --create-flag=*) create_flags+=("${1#*=}") ;;
    --connect-flag=*) connect_flags+=("${1#*=}") ;;
    --) shift && break ;;
    *) common_option "$1" ;;
  esac
  shift
done
[[ -n $action ]] || die "give a command: run, create, setup, follow, stop or delete. See $0 --help."
need_name "$name"
[[ -n $zone ]] || die "give --zone=ZONE, such as us-east5-b."
where+=("--zone=$zone")
need gcloud "Install the Google Cloud CLI, then run: gcloud auth login"
viewer=$$-$RANDOM
ssh_advice="Run ssh-add ~/.ssh/google_compute_engine; without external IPs, see --connect-flag."

queued() { call gcloud compute tpus queued-resources "$@" "${where[@]}"; }

choose_hardware() {
  local default
  accelerator=${accelerator/#v5e-/v5litepod-} # The API's name for it.
  case $accelerator in
    '') die "give --accelerator=TYPE, such as v6e-16." ;;
    v6e-*) default=v2-alpha-tpuv6e ;;
    v5p-*) default=v2-alpha-tpuv5 ;;
    v5litepod-*) default=v2-alpha-tpuv5-lite ;;
    v4-*) default=tpu-ubuntu2204-base ;;
    *) [[ -n $runtime ]] || die "no runtime is known for $accelerator. Check it, or give --runtime." ;;
  esac
  create_flags+=("--accelerator-type=$accelerator" "--runtime-version=${runtime:-$default}")
  if ((slices > 1)); then create_flags+=("--node-count=$slices"); else create_flags+=("--node-id=$name"); fi
}

# Prints the API's state, or ABSENT, PREEMPTED or RELEASED (by a user).
# Unlike describe, list fails only when it has no answer, so being offline is not taken for absence.
state() {
  local rows
  rows=$(queued list '--format=value(name.basename(),state.state,state.stateInitiator)') || return
  awk -v name="$name" '
    $1 == name { state = $2 !~ /^SUSPEND/ ? $2 : $3 == "USER" ? "RELEASED" : "PREEMPTED" }
    END { print (state ? state : "ABSENT") }' <<<"$rows"
}

# For when the user may be away, and the network may come back.
patient_state() { until state; do sleep "$poll"; done; }

delete() { queued delete "$name" --force; }

# create TRIES: waits until the TPU is active, and requests it at most TRIES times in a row.
create() {
  local tries=$1 now last='' awaited=false
  $dry_run && queued create "$name" "${create_flags[@]}" && return
  while now=$(patient_state) && [[ $now != ACTIVE ]]; do
    [[ $now == "$last" ]] || say "$name: $now"
    last=$now
    case $awaited-$now in
      true-ABSENT | true-RELEASED) die "$name was deleted while it was queued. Run again to request it." ;;
      *-ABSENT)
        tries=$((tries - 1))
        queued create "$name" "${create_flags[@]}" && awaited=true && continue
        ((tries > 0)) || die "gcloud refused the request. Correct what it says above, and run again."
        ;;
      *-FAILED | *-PREEMPTED | *-RELEASED) # These are never filled again, and still take up quota.
        if [[ $awaited-$now == true-FAILED ]]; then
          queued describe "$name" '--format=value(state.failedData.error.message)' >&2 || true
          ((tries > 0)) || die "the request failed. Correct what it says above, or try another zone."
        fi
        awaited=false
        delete && continue
        ;;
      *-DELETING) ;;
      *) awaited=true ;;
    esac
    sleep "$poll"
  done
}

check_login() {
  $dry_run || state >/dev/null ||
    die "gcloud cannot list queued resources. Check --zone and --project, and run: gcloud auth login"
}

count_hosts() {
  local found nodes node type each
  $dry_run && return
  found=$(queued describe "$name" \
    '--format=value(tpu.nodeSpec.len(),tpu.nodeSpec[0].nodeId,tpu.nodeSpec[0].node.acceleratorType)') ||
    return
  read -r nodes node type <<<"$found"
  if [[ $action == run && "$nodes $type" != "$slices $accelerator" ]]; then
    die "$name is $nodes x $type, not $slices x $accelerator. Delete it, or choose another --name."
  fi
  each=$(gcloud compute tpus tpu-vm describe "$node" '--format=value(networkEndpoints.len())' \
    "${where[@]}") || return
  hosts=$((nodes * each))
}

# Runs worker.sh on every host, and leaves their "@opd HOST STATE JOB" lines in $replies.
# Replies are counted, because gcloud only warns about a slice that it cannot reach.
ask() {
  local output status=0
  # Without these, ssh would wait for hours on a host that has been preempted.
  local flags=(--ssh-flag=-oConnectTimeout=30 --ssh-flag=-oServerAliveInterval=30 "${connect_flags[@]}")
  local remote="if [ -f opd-worker.sh ]; then bash opd-worker.sh $*; else echo @opd \$HOSTNAME idle 0; fi"
  $dry_run && queued ssh "$name" "--command=$remote" "${flags[@]}" && return
  output=$(queued ssh "$name" "--command=$remote" "${flags[@]}" </dev/null 2>"$scratch/errors") || status=1
  grep -v -e '^@opd ' -e '^$' <<<"$output" || true
  replies=$(grep -Eo '@opd [^ ]+ [a-z0-9]+ [0-9]+' <<<"$output" | sort -u -k2,2) || true
  if ((status || $(count '.*') != hosts)); then
    tail -n 20 "$scratch/errors" >&2
    say "$(count '.*') of $hosts hosts answered '$1'."
    return 1
  fi
}

count() { grep -Ec "^@opd [^ ]+ ($1) " <<<"$replies" || true; }

connect() {
  if ! { count_hosts && ask status; }; then
    die "cannot reach $name. Create it if need be. $ssh_advice"
  fi
}

# Packed once, so that a restart days later runs the same code. Arguments and variables travel
# NUL-separated in private files: no shell parses them, and no process list shows a token.
prepare() {
  local variable config
  pack "$scratch/opd-code.tgz"
  config=$(value_of --config "$@")
  config=${config%:*}
  if [[ -n $config ]] && ! tar -tzf "$scratch/opd-code.tgz" "./${config#./}" >/dev/null 2>&1; then
    die "$config would not reach the hosts. Give a path relative to $root that git does not ignore."
  fi
  cp "$root/launch/worker.sh" "$scratch/opd-worker.sh"
  printf '%s\n' "$setup_command" >"$scratch/opd-setup.sh"
  printf '%s\0' -m opd_jax.main "$@" >"$scratch/opd-arguments"
  job=$(cksum <"$scratch/opd-arguments" | cut -d ' ' -f 1)
  (umask 077 && : >"$scratch/opd-variables")
  for variable in "${forwarded[@]}"; do
    if [[ -n ${!variable-} ]]; then printf '%s=%s\0' "$variable" "${!variable}"; fi
  done >>"$scratch/opd-variables"
}

setup() {
  $dry_run || say "Installing on every host. The first time takes a few minutes."
  queued scp "$scratch"/opd-* "$name:" --scp-flag=-oServerAliveInterval=30 "${connect_flags[@]}" &&
    ask install "$extras"
}

# Prints the hosts' output until the run ends, and sets $outcome.
follow() {
  local failing=false
  $dry_run && ask follow "$viewer" && outcome=finished && return
  while true; do
    ask follow "$viewer" || true
    if (($(count 0) == hosts)); then outcome=finished && return; fi
    if (($(count stopped))); then outcome=stopped && return; fi
    if lost_tpu; then return; fi
    if (($(count '[1-9][0-9]*|idle'))); then
      # One more round lets the other hosts finish saving, and the cause show itself.
      $failing && break
      failing=true
    fi
    sleep "$poll"
  done
  outcome=crashed
  if (($(count 143))); then
    outcome=interrupted
  elif (($(count '.*') == hosts)); then # No host is lost, so no preemption explains it.
    own_crashes=$((own_crashes + 1))
  fi
  if (($(count 2))); then outcome=refused; fi
}

lost_tpu() {
  case $(patient_state) in
    PREEMPTED | FAILED) outcome=preempted ;;
    RELEASED | DELETING | ABSENT) outcome=deleted ;;
    *) return 1 ;;
  esac
}

attempt() {
  if ! { count_hosts && ask status; }; then
    outcome=unreachable
  elif (($(count running))); then
    grep -q " running $job\$" <<<"$replies" ||
      die "$name is running with other arguments. Use follow or stop, or choose another --name."
    say "$name is already running this; following it."
    ours=true
    follow
    return
  else
    ours=true outcome=crashed
    if setup && ask start "$viewer-$RANDOM"; then follow && return; fi
  fi
  sleep "$poll" # The API is slow to report a preemption.
  lost_tpu || true
}

run() {
  local failures=0 tries=1 ours=false
  while true; do
    create "$tries"
    tries=10 # The request is known to be valid, so a later refusal may well pass.
    attempt
    case $outcome in interrupted | crashed | refused) ask halt || true ;; esac
    case $outcome in
      preempted) failures=$own_crashes ;; # The other failures may have been its first signs.
      interrupted) ;;
      crashed | unreachable) ((++failures <= restarts)) || break ;;
      *) break ;;
    esac
    say "Starting again from the last checkpoint ($outcome)."
  done
  [[ $outcome != deleted ]] || return 0
  # Hosts that never answered may be busy with another run.
  if $delete_after && $ours && [[ $outcome != stopped ]]; then
    delete
  else
    $dry_run || say "$name is billed until you run: $(show "$0" delete "--name=$name" "${where[@]:1}")"
  fi
}

conclude() {
  $dry_run && exit
  case $outcome in
    finished) say "The run finished." ;;
    refused) die "the run refused its settings, as it says above. Correct them and run again." ;;
    crashed) say "The run failed, or never started. Each host's output is in its ~/opd/log." && exit 1 ;;
    unreachable) say "Some hosts do not answer. $ssh_advice" && exit 1 ;;
    *) say "The run ended early ($outcome). The run command resumes it." && exit 143 ;;
  esac
}

make_scratch
replies='' hosts=0 own_crashes=0
trap 'say "Left $name as it is: a run goes on, and so does the bill."; exit 130' INT
case $action in
  create) choose_hardware; check_login; create 1 ;;
  setup)
    prepare "$@"
    connect
    (($(count running) == 0)) || die "$name is running, and this would replace its code. Stop it first."
    setup
    ;;
  run)
    choose_hardware
    need_bucket "$@"
    prepare "$@"
    if $dry_run && [[ -n $setup_command ]]; then printf '# On every host: ' && show bash -ec "$setup_command"; fi
    if $dry_run; then printf '# On every host: ' && show python -m opd_jax.main "$@"; fi
    check_login
    run
    conclude
    ;;
  follow) connect; follow; conclude ;;
  stop) connect; ask stop ;;
  delete) delete ;;
esac
