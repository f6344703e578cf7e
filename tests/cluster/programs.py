"""Runs the system's programs, and writes scripts that stand in for them."""

import os
import shutil
import subprocess

import pytest

SYSTEM_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def require(*programs, root=False):
    if missing := [name for name in programs if not shutil.which(name, path=SYSTEM_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if root and os.geteuid() != 0:
        pytest.skip("needs root")


def call(*command, seconds=120, env=None, cwd=None):
    """Returns the output of a command that has to succeed."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {"PATH": SYSTEM_PATH} | (env or {}),
        cwd=cwd,
        timeout=seconds,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def has_cuda_12():
    return bool(shutil.which("nvcc")) and "release 12." in call("nvcc", "--version")


def write_program(file, script=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)
