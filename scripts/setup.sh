#!/usr/bin/env bash
# Makes .venv and installs what is missing, Horovod included. Source it; its argument lists the extras.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

supported='import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11 python} ""; do
    [ -n "$python" ] || { echo "error: hvd_rl needs Python 3.11 to 3.13. Set PYTHON to one." >&2; exit 2; }
    "$python" -c "$supported" 2>/dev/null && break
  done
  "$python" -m venv --clear .venv
fi
export PATH="$PWD/.venv/bin:$PATH"

# The stamp changes with anything that could change what has to be installed.
stamp=".venv/installed-${1:-base}"
wanted=$({ pwd; cat setup.py hvd_rl/cluster/horovod/edits.py hvd_rl/cluster/horovod/{direct,launching}/*.*; } | cksum)
usable='from hvd_rl.cluster.horovod.version import horovod_problem as p; raise SystemExit(bool(p()))'
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || ! python -c "$usable" 2>/dev/null; then
  echo "Installing hvd_rl and TensorFlow into .venv" >&2
  python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
  if [ "${1:-}" != gpu ] || ! hvd-rl install-horovod --nccl; then
    [ "${1:-}" != gpu ] || echo "Going on without NCCL: the GPUs train, and sum their gradients in host memory." >&2
    hvd-rl install-horovod
  fi
  echo "$wanted" >"$stamp"
fi
# pip leaves an editable package uncompiled. Where Python may not cache bytecode, every command would compile it.
python -m compileall -q hvd_rl
