#!/usr/bin/env bash
# Runs a command in a virtual environment: ./run_in_venv.sh python -m templates.rl.rlvr.grpo.launch
#   RLVR_VENV  the environment (default: .venv beside this script)
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 COMMAND [ARGUMENT...]" >&2; exit 2; }

venv=${RLVR_VENV:-$(cd "$(dirname "$0")" && pwd)/.venv}
if [ ! -x "$venv/bin/python3" ]; then
  echo "error: $venv has no bin/python3. Run \`uv sync --extra vllm\`, or set RLVR_VENV." >&2
  exit 127
fi
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
exec "$@" # Without exec, SLURM's signals would end this shell and never reach the command.
