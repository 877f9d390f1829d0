#!/bin/bash
# Makes an environment for SGLang as docs/engines.md does, but without its GPU kernels. It is for tests only.
# It takes the torch of the project's .venv, whose files uv then links from its cache.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")")
ROOT=$(realpath "$HERE/../../..")
OUT=${SGLANG_CPU_RIG:-${XDG_CACHE_HOME:-$HOME/.cache}/sglang-cpu-rig}
PYTHON=$ROOT/.venv/bin/python
cd "$ROOT"
SGLANG=$("$PYTHON" -c 'from rlvr.cluster.wrappers import SGLANG_VERSION; print(SGLANG_VERSION)')
TORCH=$("$PYTHON" -c 'from importlib.metadata import version; print(version("torch"))')
STAMP="$SGLANG $TORCH $(md5sum <"$HERE/build.sh")"
mkdir -p "$OUT"
cd "$OUT"

if [ "$(cat version 2>/dev/null)" != "$STAMP" ] || [ ! -x venv/bin/python3 ]; then
  printf '%s\n' cuda-python flash-attn-4 flashinfer-python humming-kernels modelscope nvidia-cutlass-dsl \
    nvidia-mathdx nvshmem4py-cu13 py-spy quack-kernels sgl-deep-ep sgl-deep-gemm sgl-flash-mla sglang-kernel \
    tilelang torch-memory-saver torchaudio torchcodec >excludes.txt
  echo "torch==$TORCH" >overrides.txt
  uv venv --quiet --clear --python "$PYTHON" venv
  uv pip install --quiet --python venv/bin/python --exclude-newer 2026-12-24 \
    --excludes excludes.txt --overrides overrides.txt "sglang==$SGLANG" submitit
  echo "$STAMP" >version
fi

# The checkout may have moved since. Python runs the last line at each start: the tests compile nothing.
printf '%s\n' "$ROOT" "$HERE" "import os; os.environ['TORCH_COMPILE_DISABLE'] = '1'" \
  >"$(echo venv/lib/python*/site-packages)/rig.pth"
