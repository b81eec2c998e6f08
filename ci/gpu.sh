#!/usr/bin/env bash
# Test and benchmark on a CUDA machine. `ci/gpu.sh --help` says how.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu.py" "$@"
