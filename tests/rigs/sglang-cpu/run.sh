#!/bin/bash
# Runs a command in which `engine=sglang` uses the environment from build.sh:
#   run.sh uv run pytest -m sglang
set -euo pipefail
OUT=${SGLANG_CPU_RIG:-${XDG_CACHE_HOME:-$HOME/.cache}/sglang-cpu-rig}
[ -e "$OUT/version" ] || { echo "run build.sh first" >&2; exit 1; }
export RLVR_SGLANG_VENV=$OUT/venv OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # Without bytecode, each of its processes compiles torch's source anew.
exec "$@"
