"""Decides whether a job can reduce with NCCL. Where NCCL would abort, the job reduces in host memory instead."""

from collections.abc import Sequence
from typing import NamedTuple

SHARED_MEMORY_PER_RANK = 128 * 2**20  # a cautious figure; Docker's default is 64 MB in all


class RankResources(NamedTuple):
    """What one rank has of the things that NCCL needs."""

    nccl_built: bool
    gpu: str | None
    local_ranks: int
    free_shared_memory: int


def lacks_shared_memory(local_ranks: int, free: int) -> bool:
    """Returns whether `free` bytes of shared memory are too few for a host's ranks. A lone rank needs none."""
    return local_ranks > 1 and free < local_ranks * SHARED_MEMORY_PER_RANK


def nccl_obstacle(resources_by_rank: Sequence[RankResources]) -> str | None:
    """Returns the first thing in NCCL's way with its cure, or None if the ranks can use NCCL."""
    gpus = [resources.gpu for resources in resources_by_rank]
    if None in gpus:
        return f"rank {gpus.index(None)} has no GPU"
    for rank, gpu in enumerate(gpus):
        first_user = gpus.index(gpu)
        if first_user != rank:
            return (
                f"ranks {first_user} and {rank} both use GPU {gpu}. For NCCL, start one rank per GPU, "
                "and let each see all GPUs of its host"
            )
    if not all(resources.nccl_built for resources in resources_by_rank):
        return "Horovod is built without NCCL. Run: hvd-rl install-horovod --nccl"
    for rank, resources in enumerate(resources_by_rank):
        if lacks_shared_memory(resources.local_ranks, resources.free_shared_memory):
            return (
                f"/dev/shm has only {resources.free_shared_memory // 2**20} MB free on rank {rank}. "
                "For NCCL, give Docker --shm-size=2g"
            )
    return None
