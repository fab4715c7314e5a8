#!/usr/bin/env bash
# Set up an environment, and run tests. Further arguments go to pytest.
#
#   scripts/test.sh        the quick tests
#   scripts/test.sh all    also vLLM, several ranks, Slurm, Chromium, a wheel and SmolLM2 (Linux)
#   scripts/test.sh long   kill each long command 20 times
set -euo pipefail
cd "$(dirname "$0")/.."

unset PYTHONDONTWRITEBYTECODE # Tests start many processes, and each would compile the libraries.
case ${1:-} in
all | long)
    scripts/setup.sh --cpu-backends
    marks=$([[ $1 == all ]] && echo 'not long' || echo long)
    shift
    exec .venv-vllm/bin/pytest -n 2 --dist worksteal -m "$marks" "$@"
    ;;
*)
    scripts/setup.sh
    exec .venv/bin/pytest -n 2 --dist worksteal "$@"
    ;;
esac
