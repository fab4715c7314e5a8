#!/usr/bin/env bash
# Set up .venv, and run the demo into runs/demo. Arguments go to `secot demo`.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
exec "$root/.venv/bin/secot" demo --out runs/demo "$@"
