#!/usr/bin/env bash
# Test and benchmark on a CUDA machine with the packages already there; no network.
# Pure-Python wheels that it lacks can be put in wheels/:
#   pip download --no-deps -d wheels array-api-compat
set -euo pipefail
cd "$(dirname "$0")/.."

export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
for wheel in wheels/*-none-any.whl; do
  if [ -f "$wheel" ]; then PYTHONPATH+=":$PWD/$wheel"; fi
done

# Fail at once if either backend is missing.
python3 -c "import cupy, torch; cupy.ones(1); torch.ones(1, device='cuda')"

# The limits add up to under eight minutes.
parallel=()
if python3 -c "import xdist" 2>/dev/null; then parallel=(-n 8); fi
status=0
OMP_NUM_THREADS=2 timeout -s INT -k 10 300 python3 -m pytest -q -rfE tests \
  "${parallel[@]}" --backends cupy,torch-cuda -k "cupy or cuda" || status=$?
timeout 140 python3 ci/benchmarks gpu --rounds 3
exit "$status"
