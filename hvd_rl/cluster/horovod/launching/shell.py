"""Starts a job's processes without putting their environment on a command line, which every user can read.

The command line is always `RUN_SCRIPT`. The script holds the environment, and travels on standard input.
"""

import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

# A script ends by replacing its shell, so the rest only runs if none came, or a part of one.
_READ_SCRIPT = (
    'eval "$(command -p cat)"; '
    'echo "error: horovodrun sends its command on standard input, and none came. '
    'Let ssh pass that on: no -n, and no StdinNull." >&2; '
    "exit 1"
)
RUN_SCRIPT = shlex.join(["/bin/sh", "-c", _READ_SCRIPT])


def script(command: str, environment: Mapping[str, str]) -> str:
    """Returns a script that runs `command` in this process's folder. The command may begin with NAME=value words."""
    variables = {}
    renamings: list[str] = []
    for name, value in environment.items():
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            variables[name] = value
        elif re.fullmatch(r"\w[\w.:-]*", name):
            # A shell cannot hold such a name. `env -S` gives the value its name back, and expands it by itself.
            stand_in = f"HOROVOD_VARIABLE_{len(renamings)}"
            variables[stand_in] = value
            renamings.append(f"{name}=${{{stand_in}}}")
    options = ["-S", " ".join(renamings)] if renamings else []
    lines = [
        f"cd {shlex.quote(str(Path.cwd()))} 2>/dev/null",
        # With `command`, the shell goes on after a name that it keeps for itself, such as bash's UID.
        *(f"command export {name}={shlex.quote(value)} 2>/dev/null" for name, value in variables.items()),
        f"exec {shlex.join(['/usr/bin/env', *options])} {command}",
    ]
    return "\n".join(["{", *lines, "}"])  # a shell runs nothing of a group that lacks its end


def host_key_option(host: str) -> str:
    """Returns the option with which ssh refuses a changed host key, and a new one only if its config says so."""
    config = subprocess.run(["ssh", "-G", host], stdin=subprocess.DEVNULL, capture_output=True).stdout
    is_strict = b"stricthostkeychecking true" in config.splitlines()
    return f"-o StrictHostKeyChecking={'yes' if is_strict else 'accept-new'}"
