"""Shares the runs of a sweep among Slurm's array tasks, and a host's cores and GPUs among the runs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvd_rl.errors import InputError

_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


class Packing(NamedTuple):
    threads: int  # of each rank
    slots: list[list[str]]  # one for each run at a time, holding its GPUs


def pack(
    runs: int,
    ranks: int,
    threads: int | None,
    parallel: int | None,
    cores: int,
    gpus: Sequence[str],
    replicas: int = 1,
) -> Packing:
    """`threads` and `parallel` are the user's, if given. By default no core and no GPU is shared."""
    fitting, devices = cores // (ranks * (threads or 1)), ranks * replicas
    count = min(runs, parallel or (min(fitting, len(gpus) // devices) if gpus else fitting))
    count = max(1, count)
    slots = [
        [gpus[(slot * devices + index) % len(gpus)] for index in range(min(devices, len(gpus)))]
        for slot in range(count)
    ]
    return Packing(threads or max(1, cores // (count * ranks)), slots)


def visible_gpus() -> list[str]:
    """Those that TensorFlow can use, as CUDA_VISIBLE_DEVICES names them. Asking leaves none of them held."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed == "" or not (listed or shutil.which("nvidia-smi")):
        return []
    asked = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True)
    count = int(asked.stdout.split()[-1]) if asked.returncode == 0 else 0
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def array_share(environment: Mapping[str, str]) -> tuple[int, int]:
    """This task's place in its Slurm array, and the number of tasks. Outside an array, 0 of 1."""
    if "SLURM_ARRAY_TASK_ID" not in environment:
        return 0, 1
    names = [f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "COUNT", "MIN", "MAX", "STEP")]
    try:
        own, count = (int(environment[name]) for name in names[:2])
        first, step = int(environment.get(names[2], 0)), int(environment.get(names[4], 1))
        ids = range(first, first + count * step, step)
        if int(environment.get(names[3], ids[-1])) == ids[-1]:
            return ids.index(own), count
    except (KeyError, ValueError, IndexError):
        pass
    found = " ".join(f"{name}={environment[name]}" for name in names if name in environment)
    raise InputError(f"{found}: a sweep needs an array of evenly spaced ids, such as --array=0-7.")
