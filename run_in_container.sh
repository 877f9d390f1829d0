#!/usr/bin/env bash
# Runs a command in Apptainer or Singularity: ./run_in_container.sh python -m templates.rl.rlvr.grpo.launch
#   RLVR_IMAGE            the image, built from containers/rlvr.def
#   RLVR_BINDS            more folders to see, with commas between them (FOLDER or FOLDER:PLACE_INSIDE)
#   RLVR_CONTAINER_FLAGS  more flags for `exec`, such as --unsquash
#   RLVR_CUDA_COMPAT      a folder of NVIDIA's cuda-compat libraries, for a driver that is too old for torch
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 COMMAND [ARGUMENT...]" >&2; exit 2; }
fail() { echo "error: $1" >&2; exit 127; }

[ ! -d /.singularity.d ] || exec "$@" # Containers do not nest, and this is one already.
[ -e "${RLVR_IMAGE:-}" ] || fail "RLVR_IMAGE=${RLVR_IMAGE:-} is no image. Build containers/rlvr.def, and set it."
runtime=$(command -v apptainer || command -v singularity) ||
  fail "neither apptainer nor singularity is on the PATH. Load its module, in a job through compute.setup."

read -ra flags <<<"${RLVR_CONTAINER_FLAGS:-}"
flags+=(--pwd "$PWD")
[ ! -e /dev/nvidiactl ] || flags+=(--nv)
[ "$(id -u)" != 0 ] || flags+=(--no-privs)
bind() { for path in "$@"; do [ ! -e "${path%%:*}" ] || flags+=(--bind "$path"); done; }
IFS=, read -ra folders <<<"${RLVR_BINDS:-}"
bind "$PWD" "${SLURM_TMPDIR:-}" /scratch /model-weights ${folders[@]+"${folders[@]}"}
bind "${SSL_CERT_FILE:-}" "${REQUESTS_CA_BUNDLE:-}" # The variables come along, so their files must too.

# The host's LD_LIBRARY_PATH does not reach the container. The runtime puts the driver's libraries after this.
if [ -n "${RLVR_CUDA_COMPAT:-}" ]; then
  [ -e "$RLVR_CUDA_COMPAT/libcuda.so.1" ] ||
    fail "RLVR_CUDA_COMPAT=$RLVR_CUDA_COMPAT has no libcuda.so.1. Give the folder of cuda-compat's libraries."
  RLVR_CUDA_COMPAT=$(realpath "$RLVR_CUDA_COMPAT")
  bind "$RLVR_CUDA_COMPAT"
  flags+=(--env "LD_LIBRARY_PATH=$RLVR_CUDA_COMPAT")
fi

# The host's SLURM commands, with their libraries, config and munge socket, so that jobs can be submitted.
if sbatch=$(command -v sbatch); then
  for name in sbatch srun scontrol sacct squeue scancel sinfo; do
    path=$(command -v "$name") && bind "$path:/usr/local/bin/$name"
  done
  conf=${SLURM_CONF:-/etc/slurm/slurm.conf}
  bind "$(dirname "$conf")" /run/munge /run/slurm
  libraries=$(ldd "$sbatch" 2>/dev/null | awk '$1 ~ /^libslurm/ { print $3 }') || true
  for library in $libraries; do
    folder=$(dirname "$library")
    case $folder in *slurm*) bind "$folder" ;; *) bind "$library" "$folder/slurm" ;; esac
  done
  munge=$(PATH=$PATH:/sbin ldconfig -p | awk '$1 ~ /^libmunge\.so\./ { print $NF; exit }') || true
  [ -z "$munge" ] || bind "$munge:/.singularity.d/libs/$(basename "$munge")"
fi

RLVR_IMAGE=$(realpath "$RLVR_IMAGE")
export RLVR_IMAGE RLVR_HOST_PATH=$PATH
exec "$runtime" --silent exec "${flags[@]}" "$RLVR_IMAGE" "$@"
