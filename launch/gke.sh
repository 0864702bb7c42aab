#!/usr/bin/env bash
# Usage: launch/gke.sh COMMAND [OPTIONS] [-- ARGUMENTS of opd_jax.main]
#
#   image    build an image of this checkout, and push it
#   run      create the JobSet, in kubectl's current context and namespace
#   follow   print every pod's output
#   delete   remove the JobSet and its secret; the run gets SIGTERM
#
#   --name=NAME           the JobSet's; for all but image
#   --image=URL           for image and run
#   --accelerator=TYPE    such as v6e-16, v5e-32 or v5p-16; for run
#   --topology=AxB[xC]    (the usual one for the accelerator)
#   --chips-per-host=N    (4); 8 for the single-host 2x4 machines
#   --slices=N            (1)
#   --spot                use Spot nodes
#   --extras=NAMES        install these beside tpu, such as wandb,alfworld; for image
#   --setup=COMMAND       run this in every pod each time that it starts; for run
#   --env=NAME            pass this variable to the pods, as HF_TOKEN always is; repeatable
#   --restarts=N          after crashes (3); preemptions are not counted
#   --dry-run             print the manifest or the commands, and run nothing

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
refuse_tokens "$@"

action='' name='' image='' accelerator='' topology='' per_host=4 slices=1 spot=false
setup_command=''
while (($#)); do
  case $1 in
    image | run | follow | delete) action=$1 ;;
    --name=*) name=${1#*=} ;;
    --image=*) image=${1#*=} ;;
    --accelerator=*) accelerator=${1#*=} ;;
    --topology=*) topology=${1#*=} ;;
    --chips-per-host=*) per_host=$(whole "$1" 1) ;;
    --slices=*) slices=$(whole "$1" 1) ;;
    --spot) spot=true ;;
    --extras=*) add_extras "${1#*=}" ;;
    --setup=*) setup_command=${1#*=} ;;
    --env=*) forward "${1#*=}" ;;
    --) shift && break ;;
    *) common_option "$1" ;;
  esac
  shift
done

choose_hardware() {
  local shape shapes cores chips valid='^[1-9][0-9]*(x[1-9][0-9]*){1,2}$'
  local flat='1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16'
  local solid='2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8'
  case $accelerator in # The number counts cores, and some chips have two.
    v6e-*) label=tpu-v6e-slice cores=1 shapes=$flat ;;
    v5e-* | v5litepod-*) label=tpu-v5-lite-podslice cores=1 shapes=$flat ;;
    v5p-*) label=tpu-v5p-slice cores=2 shapes=$solid ;;
    v4-*) label=tpu-v4-podslice cores=2 shapes=$solid ;;
    *) die "give --accelerator=TYPE: a v4, v5e, v5p or v6e slice, such as v6e-16." ;;
  esac
  for shape in ${topology:-$shapes}; do
    [[ $shape =~ $valid ]] || break
    chips=$((${shape//x/*}))
    if [[ $((chips * cores)) == "${accelerator#*-}" ]]; then
      ((per_host <= chips)) || per_host=$chips
      ((chips % per_host == 0)) || die "$chips chips do not divide into hosts of $per_host. Try --chips-per-host=4."
      topology=$shape hosts=$((chips / per_host))
      return
    fi
  done
  die "$accelerator has none of the topologies ${topology:-$shapes}. Check it, or give a --topology of its size."
}

# A YAML string that reaches the container unchanged. Kubernetes expands $(NAME), and reads $$ as $.
literal() {
  local i character text=''
  for ((i = 0; i < ${#1}; i++)); do
    character=${1:i:1}
    case $character in
      \\ | \") character=\\$character ;;
      \$) character=\$\$ ;;
      [[:cntrl:]]) character=$(printf '\\u%04x' "'$character") ;;
    esac
    text=$text$character
  done
  printf '"%s"' "$text"
}

manifest() {
  local argument arguments='' line command='python, -m, opd_jax.main'
  # shellcheck disable=SC2016 # The pod's shell expands these.
  local after_setup='bash -ec "$0" || exit 1; exec python -m opd_jax.main "$@"'
  [[ -z $setup_command ]] || command="bash, -c, $(literal "$after_setup"), $(literal "$setup_command")"
  for argument in "$@"; do arguments="$arguments, $(literal "$argument")"; done
  while IFS= read -r line; do
    case $line in *'# spot') $spot || continue ;; esac
    # One field a line, so that what is filled in is never searched again.
    case $line in
      *'<name>'*) fill name "$name" ;;
      *'<restarts>'*) fill restarts "$restarts" ;;
      *'<slices>'*) fill slices "$slices" ;;
      *'<hosts>'*) fill hosts "$hosts" ;;
      *'<label>'*) fill label "$label" ;;
      *'<topology>'*) fill topology "$topology" ;;
      *'<chips>'*) fill chips "$per_host" ;;
      *'<image>'*) fill image "$(literal "$image")" ;;
      *'<command>'*) fill command "$command" ;;
      *'<arguments>'*) fill arguments "${arguments#, }" ;;
      *) printf '%s\n' "$line" ;;
    esac
  done <"$root/launch/jobset.yaml"
}

fill() { printf '%s%s%s\n' "${line%%<"$1">*}" "$2" "${line#*<"$1">}"; }

run() {
  local variable existing
  existing=$(kubectl get jobset "$name" --ignore-not-found --output=name) ||
    die "kubectl cannot list JobSets. Check its context, and that JobSet 0.10 or later is installed."
  [[ -z $existing ]] || die "the JobSet $name exists. Delete it first, or choose another --name."
  # Values go through private files into a Secret, never into the manifest or a command line.
  mkdir "$scratch/variables"
  for variable in "${forwarded[@]}"; do
    if [[ -n ${!variable-} ]]; then printf '%s' "${!variable}" >"$scratch/variables/$variable"; fi
  done
  kubectl delete secret "$name-env" --ignore-not-found
  if [[ -n $(ls "$scratch/variables") ]]; then
    kubectl create secret generic "$name-env" "--from-file=$scratch/variables"
  fi
  manifest "$@" | kubectl create --filename=-
}

[[ -n $action ]] || die "give a command: image, run, follow or delete. See $0 --help."
if [[ $action == image || $action == run ]]; then
  [[ -n $image ]] || die "give --image=URL, such as REGION-docker.pkg.dev/PROJECT/REPOSITORY/opd:1."
fi
[[ $action == image || $extras == tpu ]] || die "--extras are installed in the image. Give them to: $0 image"
[[ $action == run || -z $setup_command ]] || die "--setup runs in the pods. Give it to: $0 run"
if [[ $action != image ]]; then
  need_name "$name"
  need kubectl "Install it, then run: gcloud container clusters get-credentials CLUSTER"
fi
make_scratch
case $action in
  image)
    need docker "Install Docker, then run: gcloud auth configure-docker REGISTRY"
    pack "$scratch/code.tgz"
    call docker build --platform=linux/amd64 --file=launch/Dockerfile "--build-arg=EXTRAS=$extras" \
      "--tag=$image" - <"$scratch/code.tgz"
    call docker push "$image"
    ;;
  run)
    choose_hardware
    need_bucket "$@"
    if $dry_run; then manifest "$@"; else run "$@"; fi
    ;;
  follow)
    call kubectl logs "--selector=jobset.sigs.k8s.io/jobset-name=$name" \
      --follow --prefix --tail=-1 --max-log-requests=1024
    ;;
  delete) call kubectl delete "jobset/$name" "secret/$name-env" --ignore-not-found ;;
esac
