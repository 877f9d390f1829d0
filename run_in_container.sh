#!/usr/bin/env bash
# Runs a command in Apptainer or Singularity: ./run_in_container.sh python -m templates.rl.rlvr.grpo.launch
#   RLVR_IMAGE            the image, built from containers/rlvr.def or containers/rlvr-rocm.def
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
# Beside NVIDIA's driver, AMD's often serves only a processor's graphics.
if [ -e /dev/nvidiactl ]; then
  flags+=(--nv)
elif [ -e /dev/kfd ]; then
  flags+=(--rocm)
fi
[ "$(id -u)" != 0 ] || flags+=(--no-privs)
bind() { for path in "$@"; do [ ! -e "${path%%:*}" ] || flags+=(--bind "$path"); done; }
IFS=, read -ra folders <<<"${RLVR_BINDS:-}"
bind "$PWD" "${SLURM_TMPDIR:-}" "${SCRATCH:-}" /scratch /model-weights ${folders[@]+"${folders[@]}"}
# These variables come along, so their files must too.
bind "${SSL_CERT_FILE:-}" "${REQUESTS_CA_BUNDLE:-}" "${XDG_CONFIG_HOME:-}" "${HF_HOME:-}" "${HF_HUB_CACHE:-}"

# The host's LD_LIBRARY_PATH does not reach the container. The runtime puts the driver's libraries after this.
if [ -n "${RLVR_CUDA_COMPAT:-}" ]; then
  [ -e "$RLVR_CUDA_COMPAT/libcuda.so.1" ] ||
    fail "RLVR_CUDA_COMPAT=$RLVR_CUDA_COMPAT has no libcuda.so.1. Give the folder of cuda-compat's libraries."
  RLVR_CUDA_COMPAT=$(realpath "$RLVR_CUDA_COMPAT")
  bind "$RLVR_CUDA_COMPAT"
  flags+=(--env "LD_LIBRARY_PATH=$RLVR_CUDA_COMPAT")
fi

# The host's SLURM commands, with their libraries, config and munge socket, so that jobs can be submitted.
# A site may have built SLURM and munge into folders of their own, such as /opt/slurm and /opt/munge.
linked() { ldd "$1" 2>/dev/null | awk -v name="$2" 'index($1, name) == 1 && $3 ~ /^\// { print $3 }' || true; }
if sbatch=$(command -v sbatch); then
  for name in sbatch srun scontrol sacct sacctmgr squeue scancel sinfo; do
    path=$(command -v "$name") && bind "$path:/usr/local/bin/$name"
  done

  # SLURM's commands know where their config is. We do not, so every usual place is bound.
  prefix=$(dirname "$(dirname "$(realpath "$sbatch")")")
  own_conf=$prefix/etc/slurm.conf
  if [ -z "${SLURM_CONF:-}" ] && [ ! -e /etc/slurm/slurm.conf ] && [ -e "$own_conf" ]; then
    export SLURM_CONF=$own_conf
  fi
  for conf in "${SLURM_CONF:-}" "$own_conf" /etc/slurm{,-llnl}/slurm.conf /run/slurm/conf/slurm.conf; do
    [ -e "$conf" ] || continue
    for file in "$conf" "$(realpath "$conf")"; do
      folder=$(dirname "$file") # It has the files that the config includes.
      if [ "$folder" = /etc ]; then bind "$file"; else bind "$folder"; fi
    done
    socket=$(sed -n 's/^AuthInfo=.*socket=\([^, ]*\).*/\1/Ip' "$conf" 2>/dev/null) || true
    [ -z "$socket" ] || bind "$(dirname "$socket")"
  done
  bind /run/munge /run/slurm

  munge=
  for library in $(linked "$sbatch" libslurm); do
    flags+=(--containlibs "$library") # The host may find it through a path that the image lacks.
    folder=$(dirname "$library")
    case $folder in *slurm*) ;; *) folder=$folder/slurm ;; esac
    bind "$folder" # the plugins
    for plugin in "$folder"{,/slurm}/auth_munge.so; do
      munge=${munge:-$(linked "$plugin" libmunge)}
    done
  done
  munge=${munge:-$(PATH=$PATH:/sbin ldconfig -p | awk '$1 ~ /^libmunge\.so\./ { print $NF; exit }')} || true
  if [ -n "$munge" ]; then
    flags+=(--containlibs "$munge")
    bind "$(dirname "$(dirname "$munge")")/var/run/munge" # the socket of a munge in a folder of its own
  fi
fi

RLVR_IMAGE=$(realpath "$RLVR_IMAGE")
export RLVR_IMAGE RLVR_HOST_PATH=$PATH RLVR_HOST_LIBRARIES=${LD_LIBRARY_PATH:-}
exec "$runtime" --silent exec "${flags[@]}" "$RLVR_IMAGE" "$@"
