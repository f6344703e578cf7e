"""Decides which ranks of a job learn, and which only act."""

from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    """What a rank brings to the job."""

    gpu: str | None  # equal for ranks that share one
    checkpoint: int  # the number of the newest one in the run folder as this rank sees it, or 0


def choose_learners(offers: Sequence[Offer], wanted: int | None) -> list[int]:
    """Returns the ranks that learn, in order. `wanted` is `cluster.learners`.

    One rank of each GPU comes first, and then those that have the run. So a new host does not take the place of
    one that holds the replay buffer.
    """
    gpus = [offer.gpu for offer in offers]
    firsts_on_gpus = {gpus.index(gpu) for gpu in gpus if gpu}
    if wanted is None:
        wanted = len(firsts_on_gpus) if firsts_on_gpus and None in gpus else len(offers)

    def place_in_line(rank: int) -> tuple[bool, bool, int]:
        return rank not in firsts_on_gpus, gpus[rank] is None, -offers[rank].checkpoint

    return sorted(sorted(range(len(offers)), key=place_in_line)[:wanted])
