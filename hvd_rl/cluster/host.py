"""The cores, memory and cache folder that this job really has on this host."""

import contextlib
import math
import os
import re
import resource
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
SHARED_MEMORY = Path("/dev/shm")
_ACTING_RANK_MARK = "hvd_rl-acting-rank"


def host_identity() -> str:
    """Returns a text that is equal for processes that can open each other's files in /proc.

    Two containers on one machine count as two hosts.
    """
    boot_id = _read_or_empty(Path("/proc/sys/kernel/random/boot_id")).strip()
    pid_namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{socket.gethostname()} {boot_id} {pid_namespace} {os.getuid()}"


def usable_cores() -> int:
    """Returns the number of cores within this process's affinity and its container's quota."""
    cores = min(len(os.sched_getaffinity(0)), _cpu_quota())
    return max(1, math.ceil(cores))


def has_avx512() -> bool:
    return "avx512f" in _read_or_empty(Path("/proc/cpuinfo")).split()


def cores_per_rank(local_ranks: int) -> int:
    """Returns `core_share` in whole cores, and at least one."""
    return max(1, int(core_share(local_ranks)))


def core_share(local_ranks: int) -> float:
    """Returns this rank's share of the cores, given how many ranks run on this host."""
    rank_cores = os.sched_getaffinity(0)
    try:
        # A launcher may bind each rank to cores of its own, or several ranks to one socket.
        job_cores = rank_cores | os.sched_getaffinity(os.getppid())
    except OSError:
        job_cores = rank_cores
    share = min(len(rank_cores), min(len(job_cores), _cpu_quota()) / local_ranks)
    if cores_per_task := re.match(r"\d+", os.environ.get("SLURM_CPUS_PER_TASK", "")):
        # One Slurm task may hold a whole horovodrun job, or just this rank.
        ranks_per_task = local_ranks if "HOROVOD_RANK" in os.environ else 1
        share = min(share, int(cores_per_task.group()) / ranks_per_task)
    return share


def free_memory_bytes() -> int:
    """Returns how much memory this process can still allocate."""
    return min(free_host_memory_bytes(), free_address_bytes())


def free_address_bytes() -> int:
    """Returns what `ulimit -v` leaves. That limit holds for each process, and the others for all of a job's."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return max(limit - psutil.Process().memory_info().vms, 0)


def free_host_memory_bytes() -> int:
    """Returns the host's free memory, within the limit of the container or the Slurm job."""
    free = psutil.virtual_memory().available
    for cgroup in _cgroup_folders("memory"):
        limits = _read_limits(cgroup / "memory.max") or _read_limits(cgroup / "memory.limit_in_bytes")
        if limits:
            free = min(free, limits[0] - _unreclaimable_bytes(cgroup))
    return max(free, 0)


def _unreclaimable_bytes(cgroup: Path) -> int:
    """Returns the memory that a cgroup's processes use, without the cache of files."""
    line = re.search(
        r"^(?:anon|total_rss) (?P<bytes>\d+)", _read_or_empty(cgroup / "memory.stat"), re.MULTILINE
    )
    return int(line["bytes"]) if line else 0


def free_shared_memory_bytes() -> int:
    try:
        return shutil.disk_usage(SHARED_MEMORY).free
    except OSError:
        return 0


def _cpu_quota() -> float:
    """Returns how many cores' worth of time the cgroups allow, which is infinite without a limit."""
    cores = math.inf
    for cgroup in _cgroup_folders("cpu"):
        quota_and_period = _read_limits(cgroup / "cpu.max")
        if not quota_and_period:  # cgroup version 1 has a file for each
            quota_and_period = _read_limits(cgroup / "cpu.cfs_quota_us") + _read_limits(
                cgroup / "cpu.cfs_period_us"
            )
        if len(quota_and_period) == 2:
            quota, period = quota_and_period
            cores = min(cores, quota / period)
    return cores


def _cgroup_folders(controller: str) -> list[Path]:
    """Returns this process's cgroup and its ancestors, in both cgroup versions. Any of them may hold a limit."""
    folders = []
    for line in _read_or_empty(_PROCESS_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [_CGROUP_ROOT / controllers / part for part in (group, *group.parents)]
    return folders


def _read_limits(file: Path) -> list[int]:
    """Returns the numbers in a cgroup's file. It returns none for "max" and -1, which mean that there is no limit."""
    words = _read_or_empty(file).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read_or_empty(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


@contextlib.contextmanager
def marked_as_acting_rank() -> Iterator[None]:
    """Lets `is_acting_rank` know this process while the block runs. The mark is a file in memory, which has no path."""
    with os.fdopen(os.memfd_create(_ACTING_RANK_MARK)):
        yield


def is_acting_rank(pid: int) -> bool:
    with contextlib.suppress(OSError):
        descriptors = Path(f"/proc/{pid}/fd").iterdir()
        return any(f"memfd:{_ACTING_RANK_MARK}" in os.path.realpath(link) for link in descriptors)
    return False
