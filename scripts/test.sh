#!/usr/bin/env bash
# The linter, the type checker, the import rules and the tests. Arguments go to pytest; `-m slow` runs the long ones.
source "$(dirname "$0")/setup.sh" dev
ruff check .
ruff format --check .
mypy
lint-imports
exec pytest --numprocesses 2 --dist worksteal "$@"
