"""Whether a job can reduce with NCCL. Where NCCL would abort, the job reduces in host memory instead."""

from collections.abc import Sequence
from typing import NamedTuple

SHARED_MEMORY_PER_RANK = 128 * 2**20  # a cautious figure; Docker's default is 64 MB in all


class Member(NamedTuple):
    """What one rank brings."""

    nccl_built: bool
    gpu: str | None
    local_ranks: int
    free_shared_memory: int


def lacks_shared_memory(local_ranks: int, free: int) -> bool:
    return local_ranks > 1 and free < local_ranks * SHARED_MEMORY_PER_RANK


def nccl_obstacle(members: Sequence[Member]) -> str | None:
    """The first thing in NCCL's way, with its cure."""
    gpus = [member.gpu for member in members]
    if None in gpus:
        return f"rank {gpus.index(None)} has no GPU"
    for rank, gpu in enumerate(gpus):
        if gpus.index(gpu) != rank:
            return (
                f"ranks {gpus.index(gpu)} and {rank} both use GPU {gpu}. For NCCL, start one rank per GPU, "
                "and let each see all GPUs of its host"
            )
    if not all(member.nccl_built for member in members):
        return "Horovod is built without NCCL. Run: hvd-rl install-horovod --nccl"
    for rank, member in enumerate(members):
        if lacks_shared_memory(member.local_ranks, member.free_shared_memory):
            return (
                f"/dev/shm has only {member.free_shared_memory // 2**20} MB free on rank {rank}. "
                "For NCCL, give Docker --shm-size=2g"
            )
    return None
