# shellcheck shell=bash disable=SC2034 # The launchers read what this sets.
# Shared by the launchers. They run on laptops, so they keep to macOS's bash 3.2.

set +x # A trace would print tokens.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dry_run=false
restarts=3
forwarded=(HF_TOKEN)
extras=tpu

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 2
}

# Prints the comment at the top of the script.
usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; }

# Prints a command so that it can be pasted into a shell.
show() {
  local word line='' apostrophe="'\"'\"'" plain='^[A-Za-z0-9_@%+=:,./-]+$'
  for word in "$@"; do
    [[ $word =~ $plain ]] || word=\'${word//\'/$apostrophe}\'
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

call() { if $dry_run; then show "$@"; else "$@"; fi; }

need() {
  $dry_run || command -v "$1" >/dev/null || die "$1 was not found. $2"
}

# whole --OPTION=VALUE LEAST: prints the value if it is a whole number.
whole() {
  local digits='^(0|[1-9][0-9]*)$'
  if ! [[ ${1#*=} =~ $digits ]] || ((${1#*=} < $2)); then
    die "$1 is not valid. Give a whole number, $2 or more."
  fi
  echo "${1#*=}"
}

common_option() {
  case $1 in
    --dry-run) dry_run=true ;;
    --restarts=*) restarts=$(whole "$1" 0) ;;
    -h | --help) usage && exit ;;
    --config* | --workdir*) die "${1%%=*} is an argument of opd_jax.main. Put it after a lone --." ;;
    *) die "unknown option ${1%%=*}. Options are written --name=VALUE; see $0 --help." ;;
  esac
}

# Takes a name and never a value, so that no value is on a command line.
forward() {
  local identifier='^[A-Za-z_][A-Za-z0-9_]*$'
  [[ $1 =~ $identifier ]] || die "--env takes only a name. Write: export NAME=VALUE, then --env=NAME."
  printenv "$1" >/dev/null || die "--env names a variable that is not set. Export it first."
  forwarded+=("$1")
}

add_extras() {
  local names='^[a-z0-9_-]+(,[a-z0-9_-]+)*$' extra
  [[ $1 =~ $names ]] || die "--extras takes names with commas between, such as --extras=wandb,alfworld."
  for extra in ${1//,/ }; do # pip would only warn.
    grep -Eq "^ +\"$extra\": " "$root/setup.py" || die "setup.py has no extra $extra. Correct --extras."
  done
  extras=$extras,$1
}

# Arguments end up in process lists, logs and config.json.
refuse_tokens() {
  local names variable value hub_token='hf_[A-Za-z0-9]{30}'
  local secret='^[A-Za-z_][A-Za-z0-9_]*_(TOKEN|SECRET|PASSWORD|KEY)$'
  names=$(awk -v secret="$secret" 'BEGIN { for (name in ENVIRON) if (name ~ secret) print name }')
  for variable in $names; do
    value=${!variable}
    if ((${#value} >= 12)) && [[ $* == *"$value"* ]]; then
      die "an argument contains the value of $variable. Remove it: tokens travel in the environment."
    fi
  done
  if [[ $* =~ $hub_token ]]; then
    die "an argument contains a Hugging Face token. Remove it, and export HF_TOKEN instead."
  fi
}

# value_of --OPTION ARGUMENTS...: its last value, in either spelling that opd_jax.main accepts.
value_of() {
  local option=$1 value=''
  shift
  while (($#)); do
    case $1 in "$option"=*) value=${1#*=} ;; "$option") value=${2-} ;; esac
    shift
  done
  printf '%s' "$value"
}

need_name() {
  local valid='^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$'
  [[ $1 =~ $valid ]] ||
    die "give --name=NAME: at most 40 lower-case letters, digits and hyphens, starting with a letter."
}

need_bucket() {
  [[ $(value_of --workdir "$@") == gs://?* ]] ||
    die "hosts share no disk, and lose theirs when preempted. After --, give --workdir=gs://BUCKET/RUN."
}

# Sets $python to PYTHON, or else the checkout's environment, or else the active one.
find_python() {
  python=${PYTHON:-$root/.venv/bin/python}
  [[ -n ${PYTHON-} || -x $python ]] || python=python3
  need "$python" "Set PYTHON to an interpreter that has opd_jax installed."
}

make_scratch() {
  scratch=$(mktemp -d "${TMPDIR:-/tmp}/opd.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
}

# Archives the checkout as it is on disk, edits and new files included, without what git ignores.
pack() {
  git -C "$root" rev-parse --git-dir >/dev/null 2>&1 ||
    die "git chooses the files to ship, and $root is not a repository. Run: git init $(show "$root")"
  (
    cd "$root"
    git ls-files -z --cached --others --exclude-standard --exclude='.env' --exclude='.env.*' |
      while IFS= read -r -d '' file; do
        if [[ -e $file ]]; then printf './%s\0' "$file"; fi
      done |
      COPYFILE_DISABLE=1 tar -czf "$1" --null -T - # macOS would add ._ files.
  )
}
