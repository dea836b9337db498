#!/usr/bin/env bash
# SageMaker starts an image as `IMAGE train`. Anything else is a command.
set -euo pipefail

if [ "${1:-}" != train ]; then exec "$@"; fi
exec python -m din_parallel.sagemaker
