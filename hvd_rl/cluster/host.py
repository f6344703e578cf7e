"""The cores, memory and cache folder that this job really has on this host."""

import math
import os
import re
import resource
import shutil
import socket
import sys
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUP_TREE = Path("/sys/fs/cgroup")
SHARED_MEMORY = Path("/dev/shm")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvd_rl"


def host_identity() -> str:
    """Processes with the same one can open each other's files in /proc. Two containers count as two hosts."""
    boot = _text(Path("/proc/sys/kernel/random/boot_id")).strip()
    processes = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{socket.gethostname()} {boot} {processes} {os.getuid()}"


def usable_cores() -> int:
    """Cores within this process's affinity and its container's quota."""
    return max(1, min(len(os.sched_getaffinity(0)), math.ceil(min(_cpu_quota(), 1 << 20))))


def has_avx512() -> bool:
    return "avx512f" in _text(Path("/proc/cpuinfo")).split()


def cores_per_rank(local_ranks: int) -> int:
    return max(1, int(core_share(local_ranks)))


def core_share(local_ranks: int) -> float:
    """This rank's share of the cores, given how many ranks run on this host."""
    own = os.sched_getaffinity(0)
    try:
        # A launcher may bind each rank to cores of its own, or several ranks to one socket.
        common = own | os.sched_getaffinity(os.getppid())
    except OSError:
        common = own
    share = min(len(own), min(len(common), _cpu_quota()) / local_ranks)
    if per_task := re.match(r"\d+", os.environ.get("SLURM_CPUS_PER_TASK", "")):
        # One Slurm task may hold a whole horovodrun job, or just this rank.
        in_one_task = local_ranks if "HOROVOD_RANK" in os.environ else 1
        share = min(share, int(per_task[0]) / in_one_task)
    return share


def free_memory_bytes() -> int:
    """Memory that this process can still allocate."""
    return min(free_host_memory_bytes(), free_address_bytes())


def free_address_bytes() -> int:
    """What `ulimit -v` leaves. It holds for each process, where the other limits hold for all of a job's."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return (
        sys.maxsize if limit == resource.RLIM_INFINITY else max(limit - psutil.Process().memory_info().vms, 0)
    )


def free_host_memory_bytes() -> int:
    """Within the container's or Slurm job's limit."""
    free = psutil.virtual_memory().available
    for folder in _control_groups("memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if limit:
            anonymous = re.search(r"^(?:anon|total_rss) (\d+)", _text(folder / "memory.stat"), re.MULTILINE)
            free = min(free, limit[0] - (int(anonymous[1]) if anonymous else 0))
    return max(free, 0)


def free_shared_memory_bytes() -> int:
    try:
        return shutil.disk_usage(SHARED_MEMORY).free
    except OSError:
        return 0


def _cpu_quota() -> float:
    quota = math.inf
    for folder in _control_groups("cpu"):
        pair = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(pair) == 2:
            quota = min(quota, pair[0] / pair[1])
    return quota


def _control_groups(controller: str) -> list[Path]:
    """This process's cgroup and its ancestors, in both cgroup versions. Any of them may hold a limit."""
    folders = []
    for line in _text(_OWN_GROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [_GROUP_TREE / controllers / part for part in (group, *group.parents)]
    return folders


def _numbers(file: Path) -> list[int]:
    """The file's words if all are counts; "max" and -1 mean that there is no limit."""
    words = _text(file).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
