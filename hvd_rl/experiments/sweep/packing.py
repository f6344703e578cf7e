"""Shares the runs of a sweep among Slurm's array tasks, and a host's cores and GPUs among the runs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvd_rl.errors import InputError

_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
_ARRAY_VARIABLES = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "COUNT", "MIN", "MAX", "STEP"))


class Packing(NamedTuple):
    """How a host is divided into slots, each of which holds one run at a time."""

    threads: int  # of each rank
    slot_gpus: list[list[str]]  # the GPUs of each slot; an empty list for each if the host has none


class ArrayTask(NamedTuple):
    """This process's place in a Slurm array."""

    position: int  # from 0
    total: int


def pack(
    runs: int,
    ranks: int,
    threads: int | None,
    parallel: int | None,
    cores: int,
    gpus: Sequence[str],
    replicas: int = 1,
) -> Packing:
    """Returns as many slots as fit without sharing a core or a GPU, and at least one.

    `threads` and `parallel` are the user's, if given. With more slots than fit, the GPUs are dealt out in turn.
    """
    devices_per_run = ranks * replicas
    slots_that_fit = cores // (ranks * (threads or 1))
    if gpus:
        slots_that_fit = min(slots_that_fit, len(gpus) // devices_per_run)
    slots = max(1, min(runs, parallel or slots_that_fit))

    gpus_per_slot = min(devices_per_run, len(gpus))
    slot_gpus = [
        [gpus[(slot * devices_per_run + index) % len(gpus)] for index in range(gpus_per_slot)]
        for slot in range(slots)
    ]
    return Packing(threads or max(1, cores // (slots * ranks)), slot_gpus)


def visible_gpus() -> list[str]:
    """Returns the GPUs that TensorFlow can use, as CUDA_VISIBLE_DEVICES names them.

    Another process counts them, so that the sweep itself holds none.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed == "" or (listed is None and not shutil.which("nvidia-smi")):
        return []
    counting = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True)
    count = int(counting.stdout.split()[-1]) if counting.returncode == 0 else 0
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def array_task(environment: Mapping[str, str]) -> ArrayTask:
    """Returns this task's place in its Slurm array, which is 0 of 1 outside an array.

    Raises InputError unless the ids are evenly spaced, since only then does an id give a place.
    """
    if "SLURM_ARRAY_TASK_ID" not in environment:
        return ArrayTask(position=0, total=1)
    try:
        task_id = int(environment["SLURM_ARRAY_TASK_ID"])
        total = int(environment["SLURM_ARRAY_TASK_COUNT"])
        first_id = int(environment.get("SLURM_ARRAY_TASK_MIN", 0))
        step = int(environment.get("SLURM_ARRAY_TASK_STEP", 1))
        ids = range(first_id, first_id + total * step, step)
        last_id = int(environment.get("SLURM_ARRAY_TASK_MAX", ids[-1]))
        if last_id == ids[-1]:
            return ArrayTask(ids.index(task_id), total)
    except (KeyError, ValueError, IndexError):
        pass
    variables = " ".join(f"{name}={environment[name]}" for name in _ARRAY_VARIABLES if name in environment)
    raise InputError(f"{variables}: a sweep needs an array of evenly spaced ids, such as --array=0-7.")
