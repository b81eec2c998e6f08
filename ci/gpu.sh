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

# The limits add up to under eight minutes. A missing backend fails at once.
parallel=()
if python3 -c "import xdist" 2>/dev/null; then parallel=(-n 8); fi
OMP_NUM_THREADS=2 timeout 320 python3 -m pytest -q tests "${parallel[@]}" \
  --backends cupy,torch-cuda
timeout 140 python3 ci/benchmarks gpu --rounds 3
